"""The regions that a Labels, Shapes or Points layer marks on an image, wherever each is placed."""

from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Image, Labels, Points, Shapes
from numpy.typing import NDArray

from napari_nlbayes.denoising.regions.marks import (
    Marks,
    Position,
    Region,
    across_planes,
    marks_of_points,
    marks_of_shapes,
    regions_of,
)
from napari_nlbayes.denoising.regions.outlines import Outline
from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.layers.coordinates import in_data_of, plane_axes
from napari_nlbayes.stack import Stack

RegionLayer: TypeAlias = Labels | Shapes | Points
_PLACED: WeakKeyDictionary[RegionLayer, NDArray[Any]] = WeakKeyDictionary()


def put_over(layer: RegionLayer, image: Image) -> bool:
    """Place regions that come from a file without the image's calibration. Say if they moved.

    Those are labels of the image's shape, and shapes or points that were opened and not drawn.
    """
    count = layer.ndim
    # One that was placed here serves the next image too, unless the user has moved it since.
    is_ours = np.array_equal(_PLACED.get(layer, ()), _corners(layer))
    if count > image.ndim or not (is_ours or _is_only_scaled(layer)):
        return False
    own, scale = (
        np.ones(count) if is_ours else np.asarray(layer.scale),
        np.asarray(image.scale)[-count:],
    )
    if isinstance(layer, Labels):
        has_shape = tuple(layer.data.shape) == tuple(image.data.shape)[: image.ndim][-count:]
        fits = has_shape and (np.isclose(own, scale) | (own == 1) | (scale == 1)).all()
    else:
        fits = bool(layer.source.path) and (own == 1).all()
    if not fits or _shares_grid(layer, image):
        return False
    last = np.s_[-count:, -count:]
    layer.scale, layer.translate, layer.units = (
        scale,
        image.translate[-count:],
        image.units[-count:],
    )
    layer.rotate = np.asarray(image.rotate)[last]
    layer.affine = image.affine.affine_matrix[-count - 1 :, -count - 1 :]
    _PLACED[layer] = _corners(layer)
    return True


def marks_of(layer: RegionLayer, image: Image, stack: Stack, radius: float) -> Marks:
    first = max(image.ndim - layer.ndim, 0)
    if min(plane_axes(stack.axes)) < first:
        raise InputError(f"{layer.name} does not lie in the planes of {image.name}.")
    axes = list(range(first, image.ndim))
    if isinstance(layer, Labels):
        return _marks_of_labels(layer, image, stack, axes)
    if not len(layer.data):
        raise InputError(f"{layer.name} is empty; mark the regions in it first.")
    if isinstance(layer, Points):
        return marks_of_points(in_data_of(image, layer, layer.data)[:, axes], radius, axes, stack)
    outlines = [
        Outline(kind, in_data_of(image, layer, vertices)[:, axes])
        for kind, vertices in zip(layer.shape_type, layer.data, strict=True)
    ]
    return marks_of_shapes(outlines, axes, stack)


def _marks_of_labels(layer: Labels, image: Image, stack: Stack, axes: list[int]) -> Marks:
    if layer.ndim > image.ndim:
        raise InputError(f"{layer.name} has more dimensions than {image.name}.")
    labels, others = layer.data[0] if layer.multiscale else layer.data, across_planes(axes, stack)
    origin, rates = _mapping(layer, image)
    shape = tuple(stack.shape[n] for n in axes)
    is_aligned = tuple(labels.shape) == shape and _shares_grid(layer, image)

    def at(position: Position) -> list[Region]:
        places = dict(zip(others, position, strict=True))
        if is_aligned:
            return regions_of(np.asarray(labels[tuple(places.get(n, slice(None)) for n in axes)]))
        grid = iter(np.indices(stack.plane_shape, sparse=True))
        steps = [places[n] if n in places else next(grid) for n in axes]
        return regions_of(_nearest(labels, origin, rates, steps))

    return Marks(others, at)


def _nearest(labels: Any, origin: NDArray[Any], rates: NDArray[Any], steps: list[Any]) -> Any:
    """Return the label nearest to each pixel of a plane."""
    places = [
        np.rint(start + sum(step * rate for step, rate in zip(steps, own, strict=True))).astype(int)
        for start, own in zip(origin, rates.T, strict=True)
    ]
    inside = np.all([(p >= 0) & (p < n) for p, n in zip(places, labels.shape, strict=True)], axis=0)
    found = np.zeros(inside.shape, labels.dtype)
    if inside.any():
        places = [place[inside] for place in places]
        box = tuple(slice(place.min(), place.max() + 1) for place in places)
        found[inside] = np.asarray(labels[box])[tuple(place - place.min() for place in places)]
    return found


def _mapping(layer: RegionLayer, image: Image) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return where the image's origin lies in the layer, and a step along each shared axis."""
    corners = in_data_of(layer, image, np.eye(image.ndim + 1, image.ndim, -1))
    return corners[0], (corners[1:] - corners[0])[-layer.ndim :]


def _shares_grid(layer: RegionLayer, image: Image) -> bool:
    origin, rates = _mapping(layer, image)
    return np.allclose(origin, 0, atol=1e-3) and np.allclose(rates, np.eye(layer.ndim), atol=1e-6)


def _is_only_scaled(layer: RegionLayer) -> bool:
    return np.allclose(_corners(layer), np.eye(layer.ndim + 1, layer.ndim, -1) * layer.scale)


def _corners(layer: RegionLayer) -> NDArray[Any]:
    return np.array([layer.data_to_world(own) for own in np.eye(layer.ndim + 1, layer.ndim, -1)])
