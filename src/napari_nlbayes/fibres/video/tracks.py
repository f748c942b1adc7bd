"""Following objects through the frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from napari_nlbayes.core.jobs import Job, Progress
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.sampler.posterior import DRAWS, Objects
from napari_nlbayes.fibres.settings import MIN_PROBABILITY
from napari_nlbayes.fibres.video.changes import MIN_CHANGE
from napari_nlbayes.fibres.video.evidence import (
    MIN_ERROR,
    MIN_MOVING_FRAMES,
    OTHER_PLACE,
    Evidence,
    scatter,
)
from napari_nlbayes.fibres.video.linking import MAX_STEP, linked
from napari_nlbayes.fibres.video.motion import Motion

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

STAGE = "Linking tracks"
# An object that is counted in its frame alone.
UNTRACKED = -1
# In core spacings: what a link between a sure object and a faint one costs.
_STRENGTH_COST = 3.0
# How many times the usual step a fast object may take, and by how many spacings its steps differ.
_FASTER, _MAX_SWERVE = 4, 1.5
# With more sure objects than this in each frame that no track explains, they are no flickers.
_MAX_FLICKERS = 2.0


@dataclass(frozen=True, eq=False)
class Sightings:
    """One frame's possible objects.

    Attributes
    ----------
    places
        Each one's row and column among the bundle's centres.
    changes
        By how many SDs it differs from the same place in other frames.
    """

    objects: Objects
    places: _Floats
    changes: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Links:
    """By frame, for each object: its track's number, and its probability in that frame alone."""

    tracks: list[_Indices]
    frame_probabilities: list[_Floats]

    @property
    def counts_lone(self) -> bool:
        return any((own == UNTRACKED).any() for own in self.tracks)


def link(
    bundle: Bundle,
    seen: Sequence[Sightings],
    motion: Motion,
    is_defect: NDArray[np.bool_],
    is_blank: NDArray[np.bool_],
    originals: _Indices,
    counts_lone: bool | None,
) -> Job[tuple[list[Objects], Links]]:
    """Return the objects with their tracks' probabilities, and the links.

    Blank frames are skipped, and a repeated frame gets the objects of its entry in `originals`.
    `counts_lone` says whether an object that no track bears out keeps its own probability. By
    default it does if there are many, as when objects dart about too fast to be followed.
    """
    lit = np.flatnonzero(~is_blank & (originals == np.arange(len(seen)))).tolist()
    while_lit = Motion(*(column[lit] for column in vars(motion).values()))
    job = _link(bundle, [seen[frame] for frame in lit], while_lit, is_defect, counts_lone)
    found = [Objects.none()] * len(seen)
    links = Links([np.zeros(0, np.intp)] * len(seen), [np.zeros(0)] * len(seen))
    for frame, own in zip(lit, (yield from job), strict=True):
        found[frame], links.tracks[frame], links.frame_probabilities[frame] = own
    for column in (found, links.tracks, links.frame_probabilities):
        column[:] = [column[frame] for frame in originals]
    return found, links


def _link(
    bundle: Bundle,
    seen: Sequence[Sightings],
    motion: Motion,
    is_defect: NDArray[np.bool_],
    counts_lone: bool | None,
) -> Job[list[tuple[Objects, _Indices, _Floats]]]:
    sizes = [len(own.changes) for own in seen]
    frames, own = (
        np.repeat(np.arange(len(seen)), sizes),
        np.concatenate([s.objects.chances for s in seen]),
    )
    changes = np.concatenate([s.changes for s in seen])
    is_bright = np.concatenate([s.objects.is_bright for s in seen])
    is_linked = (own > MIN_PROBABILITY) | (changes > MIN_CHANGE)
    is_linked &= ~np.concatenate([_is_on(s.objects, is_defect) for s in seen])
    on_bundle = np.concatenate([s.places for s in seen])
    ranks = np.concatenate([_ranks(s.changes, s.objects.is_bright) for s in seen])
    evidence = Evidence(
        bundle, motion, frames, on_bundle, own, np.where(changes > MIN_CHANGE, ranks, np.inf)
    )

    tracks, errors = np.arange(len(own)), np.full(len(own), np.inf)
    strength = _STRENGTH_COST * np.maximum(own, (changes / (2 * MIN_CHANGE)).clip(max=1))
    # Bright and dark objects lie out of each other's reach.
    points = np.column_stack([evidence.on_tissue, strength + 3 * MAX_STEP * is_bright])
    groups = _by_frame(np.flatnonzero(is_linked), frames, len(seen))
    for frame, (firsts, misses) in enumerate(linked(points, groups)):
        tracks[groups[frame]], errors[groups[frame]] = firsts, misses
        yield Progress(STAGE, frame / len(seen))

    final, is_refuted = own.copy(), np.zeros(len(own), bool)
    for number, rows in enumerate(_by_track(np.flatnonzero(is_linked), tracks[is_linked])):
        if len(rows) and len(seen) > 1:
            final[rows] = evidence.probabilities(rows, errors[rows])
            is_refuted[rows] = final[rows].max() <= 0.5
        if number % 200 == 0:
            yield Progress(STAGE, 1)
    for rows in _fast_tracks(points, frames, np.flatnonzero(is_refuted & (own > 0.5)), len(seen)):
        final[rows], is_refuted[rows] = np.median(own[rows]), False
        tracks[rows] = len(own) + rows[0]
    is_counted = np.flatnonzero(is_linked & ~is_refuted)
    # Other stretches lie out of reach too.
    apart = 3 * MAX_STEP * (is_bright + 2 * motion.stretches[frames])
    places = np.column_stack([evidence.on_tissue, apart])
    for rows in _rejoined(_by_track(is_counted, tracks[is_counted]), places, frames):
        tracks[rows] = tracks[rows[0]]
    if counts_lone is None:
        counts_lone = bool((is_refuted & (own > 0.9)).sum() > _MAX_FLICKERS * len(seen))
    if counts_lone:
        final[is_refuted], tracks[is_refuted] = own[is_refuted], UNTRACKED
    # What the sampler found stays within reach of the threshold.
    final = np.where(own > MIN_PROBABILITY, np.maximum(final, 1.01 * MIN_PROBABILITY), final)
    is_kept = (own > 0) | (final > MIN_PROBABILITY)
    by_frame = [np.split(column, np.cumsum(sizes)[:-1]) for column in (final, is_kept, tracks, own)]
    rng = np.random.default_rng(0)
    return [
        (_with_chances(sightings.objects, chances, rng).take(kept), numbers[kept], alone[kept])
        for sightings, chances, kept, numbers, alone in zip(seen, *by_frame, strict=True)
    ]


def _by_frame(rows: _Indices, frames: _Indices, count: int) -> list[_Indices]:
    return np.split(rows, np.searchsorted(frames[rows], range(1, count)))


def _by_track(rows: _Indices, tracks: _Indices) -> list[_Indices]:
    order = np.argsort(tracks, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(tracks[order])) + 1)


def _fast_tracks(points: _Floats, frames: _Indices, lone: _Indices, count: int) -> list[_Indices]:
    """Link lone objects over longer steps. Flickers would not keep their velocity."""
    steps = linked(points * (1 / _FASTER, 1 / _FASTER, 1), _by_frame(lone, frames, count))

    def keeps_a_fast_course(rows: _Indices) -> bool:
        velocities = np.diff(points[rows, :2], axis=0) / np.diff(frames[rows])[:, None]
        speed, swerve = (
            np.median(np.hypot(*v.T)) for v in (velocities, np.diff(velocities, axis=0))
        )
        return bool(speed > MAX_STEP / 2 and swerve < _MAX_SWERVE)

    tracks = _by_track(lone, np.concatenate([firsts for firsts, _ in steps]))
    return [rows for rows in tracks if len(rows) >= MIN_MOVING_FRAMES and keeps_a_fast_course(rows)]


def _rejoined(tracks: list[_Indices], places: _Floats, frames: _Indices) -> list[_Indices]:
    """Join the tracks of an object that lies still, and is seen again or at times as two."""
    still = [rows for rows in tracks if len(rows) and scatter(places[rows, :2]) < MIN_ERROR]
    middles = np.reshape([np.median(places[rows], axis=0) for rows in still], (-1, 3))
    owners, joined = list(range(len(still))), dict(enumerate(still))
    for pair in sorted(KDTree(middles).query_pairs(OTHER_PLACE)):
        first, second = (owners[number] for number in pair)
        one, other = frames[joined[first]], frames[joined[second]]
        # Two objects that lie side by side show together in most frames.
        if second == pair[1] and len(np.intersect1d(one, other)) < max(len(one), len(other)) / 2:
            joined[first], owners[second] = np.append(joined[first], joined.pop(second)), first
    return list(joined.values())


def _is_on(objects: Objects, is_defect: NDArray[np.bool_]) -> NDArray[np.bool_]:
    count = len(objects.is_bright)
    on_defects = np.bincount(objects.labels, is_defect[objects.cores], count)
    return on_defects > np.bincount(objects.labels, minlength=count) / 2


def _ranks(changes: NDArray[np.float32], is_bright: NDArray[np.bool_]) -> _Floats:
    ranks = np.empty(len(changes))
    for own in (is_bright, ~is_bright):
        ranks[own] = np.sort(-changes[own]).searchsorted(-changes[own], "right")
    return ranks


def _with_chances(objects: Objects, chances: _Floats, rng: np.random.Generator) -> Objects:
    """Give objects other probabilities, and draws that go with them."""
    is_changed = chances != objects.chances
    if not is_changed.any():
        return objects
    draws = objects.draws if objects.draws.shape[1] > 1 else objects.draws.repeat(DRAWS, axis=1)
    is_redrawn = np.abs(chances - objects.chances) > MIN_PROBABILITY
    fresh = rng.random(draws.shape, np.float32) < chances[:, None]
    # The cores of the published model's objects differ in probability.
    share = np.where(
        objects.probability > 0, objects.probability / objects.chances.clip(1e-9)[objects.labels], 1
    )
    probability = np.where(
        is_changed[objects.labels], share * chances[objects.labels], objects.probability
    )
    return replace(
        objects, probability=probability, draws=np.where(is_redrawn[:, None], fresh, draws)
    )
