"""The cores of a video's objects, with the user's decisions applied."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.kinds import ACCEPTED, BRIGHT, CLUMP, DARK
from napari_nlbayes.fibres.measurements import Measurements, inside
from napari_nlbayes.fibres.sampler.posterior import Objects
from napari_nlbayes.fibres.video.tracks import UNTRACKED, Links

_Floats = NDArray[np.float32]
_Indices = NDArray[np.intp]
_Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Members:
    """The cores of all possible objects, with the user's decisions applied.

    Attributes
    ----------
    frame, core, label, probability
        One for each core of each object. Labels count through all the frames.
    is_bright, is_clump, review, track, frame_probability
        One for each object. Tracks have any numbers here.
    draws
        By frame: the label of its first object, and `Objects.draws`.
    """

    measured: Measurements
    frame: _Indices
    core: _Indices
    label: _Indices
    probability: _Floats
    is_bright: _Flags
    is_clump: _Flags
    review: NDArray[np.object_]
    draws: dict[int, tuple[int, _Flags]]
    track: _Indices
    frame_probability: _Floats

    @classmethod
    def of(
        cls,
        measured: Measurements,
        found: Mapping[int, Objects],
        decisions: Mapping[tuple[int, int], str],
        links: Links | None = None,
    ) -> "Members":
        found, decided = dict(found), {}
        for (frame, core), decision in decisions.items():
            if frame in found:
                is_new = core not in found[frame].cores and decision == ACCEPTED
                if is_new and np.isfinite(measured.values[frame, core]).all():
                    is_bright = not measured.looks_dark(frame, core)
                    found[frame] = found[frame].with_single_core(core, is_bright)
                for label in found[frame].labels[found[frame].cores == core]:
                    decided[frame, label] = decision
        parts = list(found.values())
        starts = np.cumsum([0, *(len(part.is_bright) for part in parts)])
        draws = {frame: (starts[n], parts[n].draws) for n, frame in enumerate(found)}
        review = np.full(starts[-1], "", object)
        for (frame, label), decision in decided.items():
            review[draws[frame][0] + label] = decision
        # An object that the user added is a track by itself.
        track, alone = (
            UNTRACKED - 1 - np.arange(starts[-1]),
            np.concatenate([p.chances for p in parts]),
        )
        for frame, (start, _) in draws.items() if links else ():
            assert links is not None
            own = slice(start, start + len(links.tracks[frame]))
            track[own], alone[own] = links.tracks[frame], links.frame_probabilities[frame]
        return cls(
            measured,
            np.repeat(list(found), [len(part.cores) for part in parts]),
            np.concatenate([part.cores for part in parts]),
            np.concatenate([part.labels + starts[n] for n, part in enumerate(parts)]),
            np.concatenate([part.probability for part in parts], dtype=np.float32),
            np.concatenate([part.is_bright for part in parts]),
            np.concatenate([part.is_clump for part in parts]),
            review,
            draws,
            track,
            alone.astype(np.float32),
        )

    def total(self, per_core: NDArray[Any]) -> NDArray[np.float64]:
        """Add up a number, or a row of them, over each object's cores."""
        totals = np.zeros((len(self.review), *per_core.shape[1:]))
        np.add.at(totals, self.label, per_core)
        return totals

    @cached_property
    def kinds(self) -> NDArray[np.str_]:
        return np.select([self.is_clump, self.is_bright], [CLUMP, BRIGHT], DARK)

    @cached_property
    def amplitudes(self) -> _Floats:
        return self.measured.amplitudes[self.frame, self.core]

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Each core's share of its object's light."""
        light = np.abs(self.amplitudes).sum(axis=1, dtype=np.float64) + 1e-30
        weights: NDArray[np.float64] = light / self.total(light)[self.label]
        return weights

    @cached_property
    def centroids(self) -> NDArray[np.float64]:
        return self.total(self.weights[:, None] * self.measured.places(self.frame, self.core))

    @cached_property
    def brightest(self) -> _Indices:
        """The row of each object's brightest core."""
        order = np.lexsort((-self.weights, self.label))
        return order[np.searchsorted(self.label[order], np.arange(len(self.review)))]

    @cached_property
    def chances(self) -> _Floats:
        """Each object's probability."""
        chances = np.zeros(len(self.review), np.float32)
        np.maximum.at(chances, self.label, self.probability)
        return chances

    @cached_property
    def is_defect(self) -> _Flags:
        on_defects = self.total(self.weights * self.measured.is_defect[self.core])
        is_defect: _Flags = (on_defects > 0.5) & (self.review != ACCEPTED)
        return is_defect

    def numbered_tracks(self, is_object: _Flags) -> _Indices:
        """Number the tracks of these objects from 1, as they appear. The others get 0."""
        is_tracked = is_object & (self.track != UNTRACKED)
        _, first, inverse = np.unique(
            self.track[is_tracked], return_index=True, return_inverse=True
        )
        numbers = np.zeros(len(self.track), np.intp)
        numbers[is_tracked] = np.argsort(np.argsort(first))[inverse] + 1
        return numbers

    def listed(self, threshold: np.float32, region: _Flags | None) -> tuple[_Flags, _Indices]:
        """Mark the objects and defects to list, and number the former from 1."""
        is_listed = ((self.chances > threshold) | (self.review != "")) & inside(
            region, self.centroids
        )
        is_object = is_listed & ~self.is_defect
        return is_listed, np.cumsum(is_object) * is_object
