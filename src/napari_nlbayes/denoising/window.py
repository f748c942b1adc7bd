"""Tiles of a plane, and the window of normalised pixels that each tile needs."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from napari_nlbayes.denoising.geometry import Geometry
from napari_nlbayes.denoising.noise import NoiseModel, UnitNoise

# Squares of normalised values must fit float32.
_LARGEST_VALUE = 1e15


@dataclass(frozen=True)
class Tile:
    """A rectangle of patch centres, in the plane's coordinates. It may overhang the plane."""

    rows: range
    columns: range


@dataclass(frozen=True)
class Window:
    """A tile with a margin of `Geometry.reach` on every side.

    Attributes
    ----------
    pixels
        Noise-normalised, mirrored beyond the plane's edges, with missing pixels filled in.
    measured
        False for the mirrored and the filled pixels.
    """

    pixels: NDArray[np.float32]
    measured: NDArray[np.bool_]
    margin: int
    noise: UnitNoise

    @property
    def tile_shape(self) -> tuple[int, int]:
        height, width = self.pixels.shape
        return height - 2 * self.margin, width - 2 * self.margin

    def crop(self, array: NDArray[Any]) -> NDArray[Any]:
        """Cut the margin off an array of the window's shape."""
        return array[self.margin : -self.margin, self.margin : -self.margin]

    def centres(self) -> NDArray[np.int64]:
        """Return the flat index of each patch centre, row by row."""
        flat = np.arange(self.pixels.size, dtype=np.int64).reshape(self.pixels.shape)
        return self.crop(flat).ravel()


class NoisyPlane:
    """One plane with its noise model, from which windows are cut. Its gaps are filled in."""

    def __init__(self, pixels: NDArray[Any], noise: NoiseModel) -> None:
        self.noise = noise
        self.finite: NDArray[np.bool_] = np.isfinite(pixels)
        self.pixels = pixels
        if not self.finite.any():
            self.pixels = np.full(pixels.shape, noise.offset)
        elif not self.finite.all():
            nearest = distance_transform_edt(
                ~self.finite, return_distances=False, return_indices=True
            )
            self.pixels = pixels[tuple(nearest)]

    def tiles(self, side: int, overhang: int = 0) -> list[Tile]:
        """Split the plane, grown by `overhang`, into even tiles of at most this side."""
        rows, columns = (_split(-overhang, size + overhang, side) for size in self.pixels.shape)
        return [Tile(*spans) for spans in product(rows, columns)]

    def window(self, tile: Tile, geometry: Geometry) -> Window:
        margin = geometry.reach
        height, width = self.pixels.shape
        rows = np.arange(tile.rows.start - margin, tile.rows.stop + margin)
        columns = np.arange(tile.columns.start - margin, tile.columns.stop + margin)
        source_rows, source_columns = _mirror(rows, height), _mirror(columns, width)
        source = np.ix_(source_rows, source_columns)
        measured = np.outer(rows == source_rows, columns == source_columns) & self.finite[source]
        pixels = self.pixels[source]
        if np.abs(pixels.astype(np.float64) - self.noise.offset).max() > (
            _LARGEST_VALUE * self.noise.unit
        ):
            raise ValueError(
                "Some pixels are over 10¹⁵ times larger than the noise; "
                "if such values mark missing data, replace them with NaN."
            )
        return Window(self.noise.normalise(pixels), measured, margin, self.noise.normalised())


def _split(start: int, stop: int, longest: int) -> list[range]:
    edges = np.linspace(start, stop, math.ceil((stop - start) / longest) + 1).round().astype(int)
    return [range(*pair) for pair in pairwise(edges.tolist())]


def _mirror(indices: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    wrapped = indices % (2 * size)
    return np.where(wrapped < size, wrapped, 2 * size - 1 - wrapped)
