"""Carrying regions from the plane where they were drawn to the others that they apply to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from napari_nlbayes.core.jobs import Job, Progress, as_job
from napari_nlbayes.denoising.regions.marks import Marks, Position, Region
from napari_nlbayes.denoising.regions.settings import ALL_SLICES, OWN_SLICE, MeasureSettings
from napari_nlbayes.stack import PlaneIndex, Stack

# Of the axes of some marks, those along which a region applies to every plane.
_Free = tuple[bool, ...]


@dataclass(frozen=True)
class Regions:
    """The regions of every plane.

    Attributes
    ----------
    spread
        The parts of those that apply elsewhere too, by their position along their other axes.
    spans_depth
        Whether a region's parts in all slices are measured as one.
    follows_time
        Whether any region differs from frame to frame.
    homes
        Where each one that is spread was drawn, along the axes that it is spread over.
    """

    marks: Marks
    labels: frozenset[int]
    spread: dict[_Free, dict[Position, list[Region]]]
    spans_depth: bool
    follows_time: bool
    homes: dict[int, dict[str, int]]

    def in_plane(self, index: PlaneIndex) -> list[Region]:
        position = tuple(step for n in self.marks.axes if isinstance(step := index[n], int))
        own = self.marks.at(position) if len(self.labels) > len(self.homes) else ()
        found = [region for region in own if region.label not in self.homes]
        for free, parts in self.spread.items():
            found += parts.get(_fixed(position, free), ())
        return found


def spread_job(marks: Marks, stack: Stack, settings: MeasureSettings) -> Job[Regions]:
    letters = [stack.axes[n] for n in marks.axes]
    positions = list(np.ndindex(*(stack.shape[n] for n in marks.axes)))
    places = defaultdict[int, list[Position]](list)
    for done, position in enumerate(positions):
        progress = Progress("Reading the regions", done / len(positions))
        for region in (yield from as_job(partial(marks.at, position), progress)):
            places[region.label].append(position)

    steps = {label: [set(own) for own in zip(*at, strict=True)] for label, at in places.items()}
    may_spread = [
        _may_spread(letter, [own[n] for own in steps.values()], marks, stack, settings)
        for n, letter in enumerate(letters)
    ]
    free = {
        label: tuple(may and len(along) == 1 for may, along in zip(may_spread, own, strict=True))
        for label, own in steps.items()
    }
    labels = frozenset(label for label in free if any(free[label]) or not letters)
    spread: dict[_Free, dict[Position, list[Region]]] = {free[label]: {} for label in labels}
    for position in sorted({position for label in labels for position in places[label]}):
        for region in (yield from as_job(partial(marks.at, position), "Reading the regions")):
            if region.label in labels:
                own = free[region.label]
                spread[own].setdefault(_fixed(position, own), []).append(region)

    has_own_slices = "Z" in letters and not may_spread[letters.index("Z")]
    spans_depth = "Z" in stack.axes and (has_own_slices or settings.slices == ALL_SLICES)
    follows_time = "T" in letters and not all(own[letters.index("T")] for own in free.values())
    homes = {
        label: dict(compress(zip(letters, places[label][0], strict=True), free[label]))
        for label in labels
    }
    return Regions(marks, frozenset(places), spread, spans_depth, follows_time, homes)


def _may_spread(
    letter: str, steps: Sequence[set[int]], marks: Marks, stack: Stack, settings: MeasureSettings
) -> bool:
    """`steps` are each region's places along the axis."""
    if letter == "Z":
        # In a segmentation of volumes, a thin object is a volume too.
        return settings.slices != OWN_SLICE and all(len(own) == 1 for own in steps)
    # Labels or points in most frames were found in each by a program, and belong there.
    is_segmented = len(set().union(*steps)) > max(stack.length(letter) / 2, 2)
    return letter != "N" and settings.all_frames and (marks.are_shapes or not is_segmented)


def _fixed(position: Position, free: _Free) -> Position:
    return tuple(step for step, is_free in zip(position, free, strict=True) if not is_free)
