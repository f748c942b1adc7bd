"""What was found in a video, and what the user has decided about it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres import tables
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.images import checked_mask
from napari_nlbayes.fibres.kinds import ACCEPTED, BRIGHT, DARK, REJECTED
from napari_nlbayes.fibres.measurements import Measurements
from napari_nlbayes.fibres.members import Members
from napari_nlbayes.fibres.sampler.posterior import Objects
from napari_nlbayes.fibres.settings import MIN_PROBABILITY, CountSettings, FrameSettings
from napari_nlbayes.fibres.video.motion import Motion
from napari_nlbayes.fibres.video.tracks import UNTRACKED, Links

_Floats = NDArray[np.float32]
# "accepted" or "rejected", by frame and core.
Decisions = dict[tuple[int, int], str]


@dataclass(frozen=True, eq=False)
class OutlierResults:
    """Each frame's cores and objects, as tables for any threshold.

    Attributes
    ----------
    threshold
        The probability above which an object is counted, unless another is given.
    control
        The probabilities of the objects in each frame of a negative control.
    region
        The pixels to which the tables are limited, or None.
    decisions
        "accepted" or "rejected" by (frame, core), for the object on that core. They hold at any
        threshold.
    last_stored
        The decisions as they were last read from, or written to, each folder of results.
    """

    measured: Measurements
    found: list[Objects]
    threshold: float = 0.5
    control: list[_Floats] = field(default_factory=list)
    region: NDArray[np.bool_] | None = None
    decisions: Decisions = field(default_factory=dict)
    links: Links | None = None
    last_stored: dict[Path, Decisions] = field(default_factory=dict, repr=False)

    @property
    def motion(self) -> Motion:
        return self.measured.motion or Motion.still(len(self.found))

    @property
    def bundle(self) -> Bundle:
        return self.measured.bundle

    @property
    def shifts(self) -> NDArray[np.float64]:
        """(frames, 2): where each frame's cores lie, against the bundle's centres."""
        return self.measured.shifts

    @cached_property
    def observed(self) -> _Floats:
        """(frames, cores): the values after the corrections, with colours averaged."""
        observed: _Floats = np.asarray(self.measured.values).mean(axis=2)
        return observed

    @cached_property
    def probability(self) -> _Floats:
        """(frames, cores): that an outlier covers the core."""
        return np.array([objects.per_core(len(self.bundle.graph)) for objects in self.found])

    def within(self, region: ArrayLike | None) -> "OutlierResults":
        """Limit the tables to the objects whose centres lie in a mask. Decisions stay shared."""
        mask = None if region is None else checked_mask(region, self.bundle.shape, "region")
        return replace(self, region=mask)

    def threshold_for(self, false_per_frame: float) -> float:
        """Return the threshold at which frames like the control's give this many objects each.

        Above the kth likeliest of the control's objects, as many new frames are expected to
        give k. It cannot promise fewer than one in all.
        """
        FrameSettings(false_per_frame=false_per_frame).check_control(self.control or None)
        chances = np.sort(np.concatenate(self.control))[::-1]
        rank = max(int(false_per_frame * len(self.control) + 1e-9), 1)
        return float(chances[rank - 1]) if rank <= len(chances) else MIN_PROBABILITY

    def objects(self, threshold: float | None = None) -> pd.DataFrame:
        """Return one row for each object of each frame."""
        return tables.object_table(
            self.measured, self.members(), self._chosen(threshold), self.region
        )

    def tracks(self, threshold: float | None = None) -> pd.DataFrame:
        """Return one row for each object that was followed through the frames, and not rejected."""
        table = self.tracks_of(self.objects(threshold))
        return table[table["review"] != REJECTED].reset_index(drop=True)

    def tracks_of(self, objects: pd.DataFrame) -> pd.DataFrame:
        """Return the tracks in a result of `objects`, with the rejected ones."""
        return tables.track_table(self.measured, self.motion, objects)

    def table(
        self, threshold: float | None = None, *, frames: range | None = None, dead: bool = True
    ) -> pd.DataFrame:
        """Return one row for each flagged core and each dead core of each frame, or of these."""
        frames = range(len(self.found)) if frames is None else frames
        if len(frames) and not 0 <= min(frames) <= max(frames) < len(self.found):
            raise InputError(f"The frames are numbered from 0 to {len(self.found) - 1}.")
        (table,) = self.tables(threshold, [frames], dead=dead)
        return table

    def tables(
        self, threshold: float | None, parts: Iterable[range], *, dead: bool = True
    ) -> Iterator[pd.DataFrame]:
        """Yield `table` in parts: a long video has a great many rows of dead cores."""
        chosen = self.measured, self.members(), self._chosen(threshold), self.region
        dead_cores = np.flatnonzero(self.bundle.is_dead & dead)
        return (tables.core_table(*chosen, frames, dead_cores) for frames in parts)

    def counts(self, table: pd.DataFrame | None = None) -> pd.DataFrame:
        """Count the objects and defects of each frame, in a result of `table`."""
        members = self.members()
        if table is None:
            chosen = self._chosen(None), self.region, range(len(self.found)), np.zeros(0, np.intp)
            table = tables.core_table(self.measured, members, *chosen)
        return tables.count_table(self.measured, members, table, self.region)

    def summary(self, counts: pd.DataFrame, tracks: pd.DataFrame | None = None) -> str:
        """Describe a result of `counts`, and of `tracks` at the same threshold, in a sentence."""
        bright, dark = tables.lit(counts)[["bright_objects", "dark_objects"]].mean()
        where = "" if self.region is None else " in the region"
        objects = f"{bright:,.0f} bright and {dark:,.0f} dark objects{where}"
        lone = ""
        if len(counts) > 1:
            tracks = self.tracks() if tracks is None else tracks
            kinds, lone = tracks["kind"], tables.lone_note(counts, tracks)
            objects = (
                f"{(kinds == BRIGHT).sum():,} bright and {(kinds == DARK).sum():,} dark tracks"
                f"{where}, with {bright:,.1f} bright and {dark:,.1f} dark objects per frame"
            )
        dead, defects = self.bundle.is_dead, self.measured.is_defect.sum()
        # An export's cores are only a grid, and the vendor has filled in the dead ones.
        cores = [] if self.bundle.is_export else [f"{dead.sum():,} of {len(dead):,} cores are dead"]
        if defects:
            cores.append(
                f"{defects:,}{'' if cores else ' cores'} stayed flagged while the scene moved"
            )
        return f"{'. '.join(filter(None, [objects, ', and '.join(cores)]))}. {lone}".strip()

    def decide_track(self, frame: int, core: int, decision: str) -> None:
        """Accept or reject the object on a core in every frame of its track."""
        self.decide(frame, core, decision)
        labels = self.found[frame].labels[self.found[frame].cores == core]
        tracks = self.links.tracks if self.links and len(labels) else []
        if tracks and (track := tracks[frame][labels[0]]) != UNTRACKED:
            frames = np.repeat(np.arange(len(tracks)), list(map(len, tracks)))
            for other in np.unique(frames[np.concatenate(tracks) == track]).tolist():
                objects = self.found[other]
                for label in np.flatnonzero(tracks[other] == track):
                    self.decide(other, int(objects.cores[objects.labels == label][0]), decision)

    def decide(self, frame: int, core: int, decision: str) -> None:
        """Accept or reject the object on a core, which is made one if it is in none."""
        if decision not in (ACCEPTED, REJECTED):
            raise InputError(f"A decision is {ACCEPTED!r} or {REJECTED!r}, not {decision!r}.")
        if not (0 <= frame < len(self.found) and 0 <= core < len(self.bundle.graph)):
            raise InputError(f"There is no core {core} in frame {frame}.")
        objects, originals = self.found[frame], self.measured.originals
        covered = objects.cores[np.isin(objects.labels, objects.labels[objects.cores == core])]
        # A frame and its repeats are one observation.
        for same in np.flatnonzero(originals == originals[frame]).tolist():
            for other in covered.tolist():
                self.decisions.pop((same, other), None)
            self.decisions[same, int(core)] = decision

    def accept_at(self, frame: int, place: NDArray[np.float64]) -> None:
        """Accept the object on the live core nearest to a row and column, if one is near."""
        if 0 <= frame < len(self.found):
            distances = np.hypot(*(self.measured.places(frame, slice(None)) - place).T)
            distances[self.bundle.is_dead] = np.inf
            if distances.min() < self.bundle.graph.spacing:
                self.decide(frame, int(distances.argmin()), ACCEPTED)

    def merge_decisions(self, stored: Decisions, folder: Path) -> None:
        """Take in what was decided in a folder since it was last seen, unless decided here too."""
        before = self.last_stored.get(folder, {})
        own = {place: x for place, x in self.decisions.items() if before.get(place) != x}
        dropped = before.items() - self.decisions.items()
        self.decisions.clear()
        self.decisions.update(item for item in stored.items() if item not in dropped)
        for place, decision in own.items():
            self.decide(*place, decision)
        self.last_stored[folder] = dict(stored)

    def inherit_decisions(self, earlier: "OutlierResults") -> None:
        """Take over the decisions on an earlier run of the same frames, matching cores by place."""
        for place, decision in self.matched(earlier.decisions, earlier.bundle).items():
            self.decide(*place, decision)

    def matched(self, decisions: Decisions, bundle: Bundle) -> Decisions:
        """Move decisions from another calibration's cores to ours, where we have one there."""
        distances, cores = KDTree(self.bundle.centres).query(bundle.centres)
        return {
            (frame, int(cores[core])): decision
            for (frame, core), decision in decisions.items()
            if frame < len(self.found) and distances[core] < self.bundle.graph.spacing / 2
        }

    def scene_values(self, frame: int) -> _Floats:
        """Return (cores, channels) as observed, with only the bundle's defects repaired."""
        measured, (cores, review, is_defect) = self.measured, self._reviewed(frame)
        is_repaired = measured.is_defect.copy()
        is_repaired[cores] = is_defect | (is_repaired[cores] & (review != ACCEPTED))
        values = measured.values[frame] - is_repaired[:, None] * measured.amplitudes[frame]
        is_missing = self.bundle.is_dead | ~np.isfinite(values).all(axis=1)
        scene: _Floats = np.where(is_missing[:, None], measured.intensities[frame], values)
        return scene

    def restored_values(self, frame: int) -> _Floats:
        """Return (cores, channels) with accepted objects taken out, and rejected ones put back."""
        cores, review, _ = self._reviewed(frame)
        values: _Floats = self.measured.intensities[frame].copy()
        own = self.measured.values[frame]
        accepted, rejected = cores[review == ACCEPTED], cores[review == REJECTED]
        if self.links:
            # The sampler left in what only its track shows to be an object.
            objects, alone = self.found[frame], self.links.frame_probabilities[frame]
            is_raised = (objects.probability > 0.5) & (alone[objects.labels] <= 0.5)
            accepted = np.append(accepted, objects.cores[is_raised])
        values[accepted] = own[accepted] - self.measured.amplitudes[frame, accepted]
        values[rejected] = own[rejected]
        return values

    def _reviewed(
        self, frame: int
    ) -> tuple[NDArray[np.intp], NDArray[np.object_], NDArray[np.bool_]]:
        """Return the cores of a frame's objects, with each one's review and being a defect."""
        members = Members.of(self.measured, {frame: self.found[frame]}, self.decisions)
        return members.core, members.review[members.label], members.is_defect[members.label]

    def members(self, frames: Iterable[int] | None = None) -> Members:
        """Return the cores of the objects in these frames, by default in all."""
        wanted = range(len(self.found)) if frames is None else frames
        found = {frame: self.found[frame] for frame in wanted}
        return Members.of(self.measured, found, self.decisions, self.links)

    def _chosen(self, threshold: float | None) -> np.float32:
        given = CountSettings(threshold=threshold).threshold
        return np.float32(self.threshold if given is None else given)
