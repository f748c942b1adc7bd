"""The regions that labels, shapes or points mark in the planes where they were drawn."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import find_objects

from napari_nlbayes.denoising.regions.outlines import Outline, Pixels, disc, fill
from napari_nlbayes.errors import InputError
from napari_nlbayes.stack import Stack

Position = tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """A region's part in one plane: a box, and the pixels in it that belong."""

    label: int
    box: tuple[slice, ...]
    mask: NDArray[np.bool_]


@dataclass(frozen=True)
class Marks:
    """`at` gives the regions at a position along `axes`, which are numbers of the image's axes.

    Along the image's other axes, every plane has the same regions. `count` is how many shapes or
    points were drawn, on the image or not.
    """

    axes: tuple[int, ...]
    at: Callable[[Position], Sequence[Region]]
    count: int = 0
    are_shapes: bool = False


def marks_of_labels(labels: Any, stack: Stack) -> Marks:
    labels = labels if hasattr(labels, "shape") else np.asarray(labels)
    spatial = [n for n, axis in enumerate(stack.axes) if axis not in "CS"]
    choices = [
        list(range(len(stack.axes))),
        *(spatial[n:] for n in range(len(spatial) - 1)),
        [n for n in spatial if stack.axes[n] != "Z"],
    ]
    fitting = [axes for axes in choices if [stack.shape[n] for n in axes] == list(labels.shape)]
    if not fitting or labels.dtype.kind not in "bui":
        raise InputError(
            f"Labels must be whole numbers in the image's shape {stack.shape}, or in that of "
            f"its last axes without channels, not {labels.dtype} of shape {labels.shape}."
        )
    own = Stack(np.broadcast_to(0, labels.shape), "".join(stack.axes[n] for n in fitting[0]))
    return Marks(
        across_planes(fitting[0], stack),
        lambda position: regions_of(np.asarray(labels[own.index_at(position)])),
    )


def marks_of_shapes(outlines: Sequence[Outline], axes: Sequence[int], stack: Stack) -> Marks:
    """The vertices are coordinates along `axes`. Shapes are numbered from 1, and may overlap."""
    in_plane = [n for n, axis in enumerate(axes) if stack.axes[axis] in "YX"]
    for outline in outlines:
        if np.ptp(np.delete(outline.vertices, in_plane, 1), axis=0).max(initial=0) > 0.5:
            raise InputError("A shape crosses several planes; draw each one within a plane.")
    pixels = (fill(own.kind, own.vertices[:, in_plane], stack.plane_shape) for own in outlines)
    marks = _numbered([own.vertices[0] for own in outlines], pixels, axes, stack)
    return replace(marks, are_shapes=True)


def marks_of_points(
    points: NDArray[np.float64], radius: float, axes: Sequence[int], stack: Stack
) -> Marks:
    """Each point is the centre of a disc, whose radius is in pixels."""
    if not 0 < radius <= max(stack.plane_shape):
        raise InputError("The radius must be above zero, and no larger than the image.")
    in_plane = [n for n, axis in enumerate(axes) if stack.axes[axis] in "YX"]
    pixels = (disc(point[in_plane], radius, stack.plane_shape) for point in points)
    return _numbered(list(points), pixels, axes, stack)


def regions_of(labels: NDArray[Any]) -> list[Region]:
    if not (marked := labels != 0).any():
        return []
    # Renumbered, since labels may be huge.
    values, inverse = np.unique(labels[marked], return_inverse=True)
    numbers = np.zeros(labels.shape, np.int32)
    numbers[marked] = inverse + 1
    boxes = enumerate(zip(values, find_objects(numbers), strict=True), 1)
    return [Region(int(value), box, numbers[box] == number) for number, (value, box) in boxes]


def across_planes(axes: Iterable[int], stack: Stack) -> tuple[int, ...]:
    return tuple(axis for axis in axes if stack.axes[axis] not in "YX")


def _numbered(
    places: Sequence[NDArray[np.float64]],
    pixels: Iterable[Pixels],
    axes: Sequence[int],
    stack: Stack,
) -> Marks:
    others = across_planes(axes, stack)

    @cache
    def by_position() -> dict[Position, list[Region]]:
        found = defaultdict[Position, list[Region]](list)
        for label, (place, (box, mask)) in enumerate(zip(places, pixels, strict=True), 1):
            if mask.any():
                position = tuple(round(place[axes.index(axis)]) for axis in others)
                found[position].append(Region(label, box, mask))
        return found

    return Marks(others, lambda position: by_position().get(position, ()), len(places))
