"""Between the coordinates of layers that are drawn over each other."""

from collections.abc import Callable
from typing import Any

import numpy as np
from napari.layers import Image, Layer, Points
from numpy.typing import ArrayLike, NDArray

_Floats = NDArray[np.float64]


def centres_on(image: Image, axes: str, points: Points) -> _Floats:
    """Return the row and column of the image that each point is drawn over."""
    return in_data_of(image, points, points.data)[:, plane_axes(axes)]


def in_data_of(layer: Layer, source: Layer, points: ArrayLike) -> _Floats:
    """Return a layer's data coordinates of the places that are `points` in another's."""
    world = _apply(source.data_to_world, np.asarray(points, np.float64))
    shared = min(source.ndim, layer.ndim)
    placed = np.zeros((len(world), layer.ndim))
    for axis in range(-shared, 0):
        own, target = 1.0 * source.units[axis], layer.units[axis]
        factor = own.to(target).magnitude if own.is_compatible_with(target) else 1.0
        placed[:, axis] = world[:, axis] * factor
    return _apply(layer.world_to_data, placed)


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
