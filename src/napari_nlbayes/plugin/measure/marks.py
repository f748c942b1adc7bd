"""Each plane's regions, as a Labels or Shapes layer marks them, wherever that is placed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Shapes
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.layers.coordinates import in_data_of, plane_axes
from napari_nlbayes.plugin.layers.shapes import filled_shape
from napari_nlbayes.stack import PlaneIndex, Stack


class Marks:
    """A snapshot of a layer, from which a worker can ask for each plane's labels."""

    def __init__(self, layer: Labels | Shapes, image: Image, stack: Stack) -> None:
        if layer.ndim > image.ndim:
            raise InputError(f"{layer.name} has more dimensions than {image.name}.")
        self._stack, self._ndim = stack, image.ndim
        self._first = image.ndim - layer.ndim
        if min(plane_axes(stack.axes)) < self._first:
            raise InputError(f"{layer.name} does not lie in the planes of {image.name}.")
        self.spans_depth = "Z" in stack.axes[self._first :]
        self._labels, self._outlines = None, []
        if isinstance(layer, Labels):
            data = layer.data[0] if layer.multiscale else layer.data
            self._labels = data.copy() if isinstance(data, np.ndarray) else data
            corners = in_data_of(layer, image, np.eye(image.ndim + 1, image.ndim, -1))
            self._origin, self._axes = corners[0], corners[1:] - corners[0]
        else:
            outlines = (in_data_of(image, layer, outline) for outline in layer.data)
            self._outlines = list(zip(outlines, layer.shape_type, strict=True))

    @cached_property
    def _shapes(self) -> list[tuple[dict[int, int], Any]]:
        return [self._fill(*pair) for pair in self._outlines]

    def in_plane(self, index: PlaneIndex) -> Iterator[NDArray[Any]]:
        """Yield label images: one for a Labels layer, or one per shape, as shapes may overlap."""
        if self._labels is not None:
            yield self._resampled(self._labels, index)
        for number, (place, pixels) in enumerate(self._shapes, 1):
            if all(index[axis] == step for axis, step in place.items()):
                labels = np.zeros(self._stack.plane_shape, np.int32)
                labels[pixels] = number
                yield labels

    def _fill(self, outline: NDArray[Any], kind: str) -> tuple[dict[int, int], Any]:
        plane = plane_axes(self._stack.axes)
        others = [axis for axis in range(self._first, self._ndim) if axis not in plane]
        if np.ptp(outline[:, others], axis=0).max(initial=0) > 0.5:
            raise InputError("A shape crosses several planes; draw each one within a plane.")
        mask = filled_shape(outline, kind, self._stack)
        return {axis: round(outline[0, axis]) for axis in others}, mask.nonzero()

    def _resampled(self, labels: Any, index: PlaneIndex) -> NDArray[Any]:
        """Return the label nearest to each pixel of a plane."""
        grid = iter(np.indices(self._stack.plane_shape, sparse=True))
        steps = [next(grid) if isinstance(step, slice) else step for step in index[: self._ndim]]
        places = [
            np.rint(
                start + sum(step * rate for step, rate in zip(steps, rates, strict=True))
            ).astype(int)
            for start, rates in zip(self._origin, self._axes.T, strict=True)
        ]
        inside = np.all(
            [(p >= 0) & (p < n) for p, n in zip(places, labels.shape, strict=True)], axis=0
        )
        found = np.zeros(inside.shape, labels.dtype)
        if inside.any():
            places = [place[inside] for place in places]
            box = tuple(slice(place.min(), place.max() + 1) for place in places)
            found[inside] = np.asarray(labels[box])[tuple(place - place.min() for place in places)]
        return found
