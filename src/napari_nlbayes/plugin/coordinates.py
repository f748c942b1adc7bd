"""Between a Points layer's coordinates and an image's rows and columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from napari.layers import Image, Points
from numpy.typing import ArrayLike, NDArray

_Floats = NDArray[np.float64]


def centres_on(image: Image, axes: str, points: Points) -> _Floats:
    """Return the row and column of the image that each point is drawn over."""
    world = _apply(points.data_to_world, np.asarray(points.data, np.float64))
    shared = min(points.ndim, image.ndim)
    placed = np.zeros((len(world), image.ndim))
    for axis in range(-shared, 0):
        own, target = 1.0 * points.units[axis], image.units[axis]
        factor = own.to(target).magnitude if own.is_compatible_with(target) else 1.0
        placed[:, axis] = world[:, axis] * factor
    return _apply(image.world_to_data, placed)[:, plane_axes(axes)]


def data_coordinates(
    image: Image, axes: str, time_axis: int | None, frames: ArrayLike, centres: ArrayLike
) -> _Floats:
    """Return the image's data coordinates of these rows and columns in these frames."""
    coordinates = np.zeros((len(np.asarray(centres)), image.ndim))
    coordinates[:, plane_axes(axes)] = centres
    if time_axis is not None:
        coordinates[:, time_axis] = frames
    return coordinates


def plane_axes(axes: str) -> list[int]:
    return [number for number, axis in enumerate(axes) if axis in "YX"]


def _apply(transform: Callable[[Any], Any], points: _Floats) -> _Floats:
    # napari's transforms take one point at a time, but they are affine.
    dimensions = points.shape[1]
    origin = np.asarray(transform(np.zeros(dimensions)))
    moved: _Floats = points @ (np.array([transform(e) for e in np.eye(dimensions)]) - origin)
    moved += origin
    return moved
