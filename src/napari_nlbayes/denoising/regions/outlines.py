"""The pixels of a plane whose centres lie within a shape."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Points = NDArray[np.float64]
# A box, and a mask of the box's size.
Pixels = tuple[tuple[slice, ...], NDArray[np.bool_]]


# A round trip through napari's coordinates must not move a rim across a pixel's centre.
_DECIMALS = 3


class Outline(NamedTuple):
    """As napari stores a shape. An ellipse's vertices are the corners of its bounding box."""

    kind: str
    vertices: _Points


def fill(kind: str, vertices: _Points, shape: tuple[int, int]) -> Pixels:
    """A line or a path is one pixel wide."""
    from skimage.measure import points_in_poly

    vertices = vertices.round(_DECIMALS)
    box, centres = _pixels_between(vertices.min(0) - 1, vertices.max(0) + 1, shape)
    if kind == "ellipse":
        half_axes = (vertices[[1, 3]] - vertices[0]) / 2
        if not np.linalg.det(half_axes):
            return box, np.zeros(centres.shape[:2], bool)
        unit = (centres - vertices.mean(0)) @ np.linalg.inv(half_axes)
        return box, np.square(unit).sum(-1) <= 1
    if kind in ("line", "path"):
        near = (_distance(centres, start, end) <= 0.5 for start, end in pairwise(vertices))
        return box, sum(near, np.zeros(centres.shape[:2], bool))
    return box, points_in_poly(centres.reshape(-1, 2), vertices).reshape(centres.shape[:2])


def disc(centre: _Points, radius: float, shape: tuple[int, int]) -> Pixels:
    """It holds at least the pixel that its centre lies in."""
    centre = centre.round(_DECIMALS)
    box, centres = _pixels_between(centre - radius, centre + radius, shape)
    is_nearest = (centres == centre.round()).all(-1)
    return box, is_nearest | (np.linalg.norm(centres - centre, axis=-1) <= radius)


def _pixels_between(
    low: _Points, high: _Points, shape: tuple[int, int]
) -> tuple[tuple[slice, ...], _Points]:
    starts, stops = (own.clip(0, shape).astype(int) for own in (np.floor(low), np.ceil(high) + 1))
    centres = np.moveaxis(np.indices(stops - starts, np.float64), 0, -1) + starts
    return tuple(map(slice, starts.tolist(), stops.tolist())), centres


def _distance(points: _Points, start: _Points, end: _Points) -> _Points:
    step = end - start
    along = ((points - start) @ step / (step @ step or 1)).clip(0, 1)
    distance: _Points = np.linalg.norm(points - start - along[..., None] * step, axis=-1)
    return distance
