"""Following objects through the frames, and weighing each track as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from napari_nlbayes.fibres.calibration.bundle import Bundle
from napari_nlbayes.fibres.mcmc.posterior import DRAWS, Objects
from napari_nlbayes.fibres.settings import MIN_PROBABILITY
from napari_nlbayes.fibres.video.changes import MIN_CHANGE
from napari_nlbayes.fibres.video.defects import MIN_TRAVEL
from napari_nlbayes.fibres.video.linking import MAX_STEP, linked
from napari_nlbayes.fibres.video.motion import Motion
from napari_nlbayes.jobs import Job, Progress

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

STAGE = "Linking tracks"
# An object that is counted in its frame alone.
UNTRACKED = -1
# In core spacings: what a link between a sure object and a faint one costs.
_STRENGTH_COST = 3.0
# The log odds of a frame in which it should have shown but did not, and the most that one gives.
_MISSED, _MAX_LOG_ODDS = -3.0, 5.0
# The frames beyond a track's ends, and the cores within the rim, in which it should have shown.
_MARGIN_FRAMES, _MARGIN_CORES = 2, 2.0
# In core spacings: how far other tissue lies, and how well an object's place is known.
_OTHER_PLACE, _MIN_ERROR = 1.5, 0.7
# Allows for the choices that linking had.
_TRIALS_PER_LINK, _TRIALS_PER_TRACK = 3.0, 10.0
_MIN_MOVING_FRAMES = 3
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
    counts_lone: bool | None,
) -> Job[tuple[list[Objects], Links]]:
    """Return the objects with their tracks' probabilities, and the links, past any blank frames.

    `counts_lone` says whether an object that no track bears out keeps its own probability. By
    default it does if there are many, as when objects dart about too fast to be followed.
    """
    lit = np.flatnonzero(~is_blank).tolist()
    while_lit = Motion(*(column[lit] for column in vars(motion).values()))
    job = _link(bundle, [seen[frame] for frame in lit], while_lit, is_defect, counts_lone)
    found = [Objects.none()] * len(seen)
    links = Links([np.zeros(0, np.intp)] * len(seen), [np.zeros(0)] * len(seen))
    for frame, own in zip(lit, (yield from job), strict=True):
        found[frame], links.tracks[frame], links.frame_probabilities[frame] = own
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
    evidence = _Evidence(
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
        final[rows], tracks[rows], is_refuted[rows] = (
            np.median(own[rows]),
            len(own) + rows[0],
            False,
        )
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
    return [
        rows for rows in tracks if len(rows) >= _MIN_MOVING_FRAMES and keeps_a_fast_course(rows)
    ]


class _Evidence:
    """Weighs tracks, whose objects are rows of these arrays.

    `rivals` counts the changes in each one's frame that are at least as clear.
    """

    def __init__(
        self,
        bundle: Bundle,
        motion: Motion,
        frames: _Indices,
        places: _Floats,
        own: _Floats,
        rivals: _Floats,
    ) -> None:
        self._bundle, self._motion = bundle, motion
        self._frames, self._own, self._rivals = frames, own, rivals
        self._spacing = bundle.graph.spacing
        self._on_bundle = places / self._spacing
        self.on_tissue = (places + motion.positions[frames]) / self._spacing

    def probabilities(self, rows: _Indices, errors: _Floats) -> _Floats:
        if self._rides_with_the_probe(rows):
            return np.zeros(len(rows))
        lasting = expit(self._lasting(rows))
        if lasting > 0.5:
            lasting = max(lasting, np.median(self._own[rows]))
        chance = max(lasting, expit(self._moving(rows, errors)))
        # A faint feature beside a track's end is no part of it.
        (clear,) = np.nonzero((self._own[rows] > 0.5) | np.isfinite(self._rivals[rows]))
        chances = np.full(len(rows), chance)
        if len(clear):
            nearest = np.arange(len(rows)).clip(clear[0], clear[-1])
            distances = np.hypot(*(self.on_tissue[rows] - self.on_tissue[rows[nearest]]).T)
            is_apart = distances > (_OTHER_PLACE if lasting > 0.5 else 0)
            chances[is_apart] = np.minimum(self._own[rows][is_apart], chance)
        return chances

    def _rides_with_the_probe(self, rows: _Indices) -> bool:
        """Recognise a defect that stands out in too few frames to be known as one."""
        places, frames = self._on_bundle[rows], self._frames[rows]
        travel = np.hypot(*np.ptp(self._motion.positions[frames], axis=0)) / self._spacing
        if travel < MIN_TRAVEL or len(rows) < _MIN_MOVING_FRAMES:
            return False
        return bool(np.median(np.hypot(*(places - np.median(places, axis=0)).T)) < _MIN_ERROR / 2)

    def _lasting(self, rows: _Indices) -> float:
        """Average the log odds: the same tissue, seen again, is no new evidence."""
        frames = self._frames[rows]
        missed = frames[-1] - frames[0] + 1 - len(rows)
        missed += self._frames_in_view(rows[0], -1) + self._frames_in_view(rows[-1], 1)
        odds = logit(self._own[rows]).clip(_MISSED, _MAX_LOG_ODDS)
        if len(rows) == 1 and not missed:
            return float(logit(self._own[rows[0]]))
        return float((odds.sum() + missed * _MISSED) / (len(rows) + missed))

    def _frames_in_view(self, row: int, direction: int) -> int:
        frame, motion = self._frames[row], self._motion
        others = frame + direction * np.arange(1, _MARGIN_FRAMES + 1)
        others = others[(others >= 0) & (others < len(motion.stretches))]
        others = others[motion.stretches[others] == motion.stretches[frame]]
        places = self.on_tissue[row] * self._spacing - motion.positions[others]
        around = _MARGIN_CORES * self._spacing * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
        is_seen = self._bundle.interpolator.covers((places[:, None] + around).reshape(-1, 2))
        # At the rim it may have left the field, but not if it and the probe stay where they are.
        is_still = (
            np.hypot(*(motion.positions[others] - motion.positions[frame]).T) < self._spacing / 2
        )
        return int((is_seen.reshape(-1, 4).all(axis=1) | is_still).sum())

    def _moving(self, rows: _Indices, errors: _Floats) -> float:
        """Return minus the log of how many such tracks the video's changes would form by chance.

        Each change at a new place, both on the tissue and on the bundle, is new evidence.
        """
        is_change = np.isfinite(self._rivals[rows])
        if is_change.sum() < _MIN_MOVING_FRAMES:
            return -np.inf
        (first, *later), errors = rows[is_change], errors[is_change][1:]
        visited = [first]
        expected = np.log(_TRIALS_PER_TRACK * len(self._motion.stretches) * self._rivals[first])
        for row, error in zip(later, errors, strict=True):
            tries = self._frames[row] - self._frames[visited[-1]]
            gaps = (own[visited[-20:]] - own[row] for own in (self.on_tissue, self._on_bundle))
            if min(np.hypot(*own.T).min() for own in gaps) > _OTHER_PLACE:
                cores = _TRIALS_PER_LINK * tries * np.pi * max(error, _MIN_ERROR) ** 2
                expected += min(np.log(cores * self._rivals[row] / len(self._bundle.graph)), 1)
                visited.append(row)
        return float(-expected) if len(visited) > 1 else -np.inf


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
