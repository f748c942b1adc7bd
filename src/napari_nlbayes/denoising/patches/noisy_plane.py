"""A plane made ready for cutting into windows."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import whiten
from napari_nlbayes.denoising.patches.adjacent import Step, choose_lenders
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.texture import cell_side, describe_cells
from napari_nlbayes.denoising.patches.window import Tile, Window, split
from napari_nlbayes.errors import InputError

# Squares of normalised values must fit float32.
_LARGEST_VALUE = 1e15


class NoisyPlane:
    """A plane from which windows are cut: normalised, with white noise and its gaps filled in."""

    def __init__(
        self,
        pixels: NDArray[Any],
        noise: NoiseModel,
        geometry: Geometry,
        adjacent: Sequence[tuple[Step, NDArray[Any]]] = (),
    ) -> None:
        white = noise.whitened()

        def prepared(plane: NDArray[Any]) -> NDArray[np.float32]:
            return whiten(_normalised(plane, white), noise.spectrum)

        self.unit, self.noise = white.unit, white.normalised()
        self.finite: NDArray[np.bool_] = np.isfinite(pixels)
        self.pixels = prepared(pixels)
        others = [(step, prepared(plane)) for step, plane in adjacent]
        self.lenders = choose_lenders(self.pixels, others, self.noise)
        self._geometry = geometry
        self._traits = np.zeros((1, 1, 0), np.float32)
        if geometry.surroundings:
            self._traits = describe_cells(self.pixels, self.noise, cell_side(geometry))

    def tiles(self, side: int, overhang: int = 0) -> list[Tile]:
        """Split the plane, grown by `overhang`, into even tiles of at most this side."""
        rows, columns = (split(-overhang, size + overhang, side) for size in self.pixels.shape)
        return [Tile(*spans) for spans in product(rows, columns)]

    def window(self, tile: Tile) -> Window:
        margin = self._geometry.reach
        height, width = self.pixels.shape
        rows = np.arange(tile.rows.start - margin, tile.rows.stop + margin)
        columns = np.arange(tile.columns.start - margin, tile.columns.stop + margin)
        source_rows, source_columns = _mirror(rows, height), _mirror(columns, width)
        source = np.ix_(source_rows, source_columns)
        measured = np.outer(rows == source_rows, columns == source_columns) & self.finite[source]
        planes = np.stack([plane[source] for plane in (self.pixels, *self.lenders.planes)])
        lenders = planes[1:], self.lenders.encloses
        return Window(planes[0], measured, margin, self.noise, *lenders, *self._traits_of(tile))

    def _traits_of(self, tile: Tile) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        rows, columns = (
            (np.array(span) // cell_side(self._geometry)).clip(0, count - 1)
            for span, count in zip((tile.rows, tile.columns), self._traits.shape, strict=False)
        )
        traits = self._traits[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        cells = (rows - rows[0])[:, None] * traits.shape[1] + columns - columns[0]
        return np.concatenate(traits), cells.ravel()


def _normalised(pixels: NDArray[Any], noise: NoiseModel) -> NDArray[np.float32]:
    missing = ~np.isfinite(pixels)
    if missing.all():
        return np.zeros(pixels.shape, np.float32)
    if missing.any():
        nearest = distance_transform_edt(missing, return_distances=False, return_indices=True)
        pixels = pixels[tuple(nearest)]
    farthest = max(float(pixels.max()) - noise.offset, noise.offset - float(pixels.min()))
    if farthest > _LARGEST_VALUE * noise.unit:
        raise InputError(
            "Some pixels are over 10¹⁵ times larger than the noise; "
            "if such values mark missing data, replace them with NaN."
        )
    return noise.normalise(pixels)


def _mirror(indices: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    wrapped = indices % (2 * size)
    return np.where(wrapped < size, wrapped, 2 * size - 1 - wrapped)
