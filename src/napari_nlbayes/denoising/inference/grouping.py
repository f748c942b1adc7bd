"""The non-local pass: a second prior for each block, from the blocks that resemble it.

Blocks are grouped on the network's estimate, which can compare their centres as a noisy image
cannot. A group's mean and covariance in that estimate are the Gaussian prior of its members, as
in the second step of NL-Bayes (Lebrun, Buades and Morel, 2013). It needs no training, and runs
on the CPU whatever the device.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from napari_nlbayes.denoising.inference.compiled_grouping import (
    BLOCK,
    RADIUS,
    SPAN,
    add_residual,
    block_distances,
    noise_shares,
    read_deviations,
)
from napari_nlbayes.denoising.noise.model import UnitNoise
from napari_nlbayes.denoising.patches.window import Tile, split

_Floats = NDArray[np.float32]

_TILE_BLOCKS = 16
_GROUPS_AT_ONCE = 16
_OUTSIDE = 1e17
_STEPS = np.indices((SPAN, SPAN)).reshape(2, -1) - RADIUS


@dataclass(frozen=True)
class Grouping:
    """A noisy plane and a first estimate of it, in normalised units."""

    noisy: _Floats
    estimate: _Floats
    noise: UnitNoise
    size: int

    def tiles(self) -> list[Tile]:
        """Split the grid of blocks. A plane too small to fill a group well has none."""
        places = [min(max(side - BLOCK + 1, 0), RADIUS + 1) for side in self.noisy.shape]
        if math.prod(places) < 1.5 * self.size:
            return []
        rows, columns = (split(0, math.ceil(n / BLOCK), _TILE_BLOCKS) for n in self.noisy.shape)
        return [Tile(own_rows, own_columns) for own_rows in rows for own_columns in columns]

    def span(self, tile: Tile) -> tuple[slice, slice]:
        """Return the pixels that a tile's groups can hold."""
        rows, columns = (
            slice(max(BLOCK * blocks.start - RADIUS, 0), min(BLOCK * blocks.stop + RADIUS, side))
            for blocks, side in zip((tile.rows, tile.columns), self.noisy.shape, strict=True)
        )
        return rows, columns

    @torch.inference_mode()
    def sum_blocks(self, tile: Tile) -> _Floats:
        """Return the sum of the blocks' residual over `span`, and their count."""
        span = self.span(tile)
        height, width = self.noisy[span].shape
        # The last blocks may overhang the plane.
        overhang = [(0, -size % BLOCK) for size in (height, width)]
        noisy, estimate = (
            np.pad(plane[span], overhang, "symmetric") for plane in (self.noisy, self.estimate)
        )
        corners = self._groups(estimate, tile, span)
        sums = np.zeros((2, *noisy.shape), np.float32)
        for start in range(0, len(corners), _GROUPS_AT_ONCE):
            groups = corners[start : start + _GROUPS_AT_ONCE]
            clean, raw, means = map(torch.from_numpy, read_deviations(estimate, noisy, groups))
            variances = self.noise.variance(means.numpy().mean(axis=1))
            shares = clean.mT @ clean
            noise_shares(shares.numpy(), variances, self.size)
            residual, lost = ((blocks @ shares).numpy() for blocks in (raw, clean))
            add_residual(residual, lost, variances, groups, sums)
        return sums[:, :height, :width]

    def _groups(
        self, estimate: _Floats, tile: Tile, span: tuple[slice, slice]
    ) -> NDArray[np.int64]:
        """Return the flat corners of the blocks most like each one of the tile's."""
        guide = np.pad(self.noise.stabilise(estimate), RADIUS, constant_values=_OUTSIDE)
        rows, columns = (
            BLOCK * np.array(blocks) - own.start
            for blocks, own in zip((tile.rows, tile.columns), span, strict=True)
        )
        top, left = rows[0] + RADIUS, columns[0] + RADIUS
        distances = block_distances(guide, top, left, len(rows), len(columns))
        distances[:, SPAN**2 // 2] = -1
        nearest = np.sort(np.argpartition(distances, self.size - 1)[:, : self.size])
        width = estimate.shape[1]
        steps = (_STEPS[0] * width + _STEPS[1])[nearest]
        corners: NDArray[np.int64] = (rows[:, None] * width + columns).reshape(-1, 1) + steps
        return corners
