"""Running the convolutional network over a plane, tile by tile, in plain torch on any device."""

import copy
import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.core.lazy import computed_once
from napari_nlbayes.denoising.hardware import CPU, choose_precision
from napari_nlbayes.denoising.noise.model import UnitNoise
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.planes import Step
from napari_nlbayes.denoising.patches.window import Tile, split
from napari_nlbayes.denoising.priors.convolutional.merging import places_of
from napari_nlbayes.denoising.priors.convolutional.network import ConvolutionalNetwork, Observation
from napari_nlbayes.denoising.priors.solver import PlaneEstimate, TiledSolver, each_tile

_Floats = NDArray[np.float32]

# The U-Net's coarsest cell. Tiles start on its grid, so that each sees what an untiled run does.
_CELL = 8
_MARGIN = 48
_CPU_TILE_SIDE, _DEVICE_TILE_SIDE = 512, 1024
# A smaller plane is not worth sharing between two cores.
_MIN_SHARED_SIDE = 256


class ConvolutionalSolver(TiledSolver):
    def __init__(self, network: ConvolutionalNetwork, device: torch.device, precision: str) -> None:
        dtype = choose_precision(precision) if device == CPU else torch.float32
        self.device, self.precision = device, str(dtype).removeprefix("torch.")
        self.tile_side = _CPU_TILE_SIDE if device == CPU else _DEVICE_TILE_SIDE
        self._network, self._dtype = network, dtype

    def estimate(self, plane: NoisyPlane, uncertainty: bool) -> Job[PlaneEstimate]:
        residual, variance = np.empty_like(plane.pixels), np.empty_like(plane.pixels)

        def keep(tile: Tile, solved: _Floats) -> None:
            residual[tile.box], variance[tile.box] = solved

        tiles = self._tiles(plane.pixels.shape)
        yield from each_tile(tiles, lambda tile: self._solve_tile(plane, tile), keep, self.device)
        return PlaneEstimate(residual, variance, bool(plane.adjacent.planes))

    def _tiles(self, shape: tuple[int, ...]) -> list[Tile]:
        sides = [self.tile_side] * 2
        if self.device == CPU and _MIN_SHARED_SIDE < max(shape) <= self.tile_side:
            sides[int(np.argmax(shape))] //= 2
        rows, columns = (
            [
                range(_CELL * cells.start, min(_CELL * cells.stop, size))
                for cells in split(0, math.ceil(size / _CELL), side // _CELL)
            ]
            for size, side in zip(shape, sides, strict=True)
        )
        return [Tile(*spans) for spans in product(rows, columns)]

    def _solve_tile(self, plane: NoisyPlane, tile: Tile) -> _Floats:
        around, excess = tile.grown(_MARGIN, plane.pixels.shape), plane.excess_variance
        solved = self.solve(
            [own[around.box] for own in (plane.pixels, *plane.adjacent.planes)],
            plane.adjacent.steps,
            plane.noise,
            None if excess is None else excess[around.box],
        )
        return solved[:, *tile.within(around)]

    @torch.inference_mode()
    def solve(
        self,
        planes: Sequence[_Floats],
        steps: Sequence[Step],
        noise: UnitNoise,
        excess_variance: _Floats | None,
    ) -> _Floats:
        """Return the first plane's residual and error variance. The others lie `steps` away."""
        height, width = planes[0].shape

        def in_whole_cells(own: Sequence[_Floats]) -> Tensor:
            padding = (0, 0), (0, -height % _CELL), (0, -width % _CELL)
            return torch.from_numpy(np.pad(np.stack(own), padding, "symmetric"))[None].to(
                self.device
            )

        slope, dark = torch.tensor([noise.slope, noise.dark], dtype=torch.float32).to(self.device)
        seen = Observation(
            in_whole_cells(planes[:1]),
            slope,
            dark,
            None if excess_variance is None else in_whole_cells([excess_variance]),
            in_whole_cells(planes[1:]) if steps else None,
            places_of(steps)[None].to(self.device) if steps else None,
        )
        estimate = self._on_device(seen)
        # No estimate is worse than the pixel itself, whatever the network says of a dazzling one.
        most = seen.variance(seen.pixels + 2 * seen.variance(seen.pixels).sqrt())
        if seen.excess_variance is not None:
            most += seen.excess_variance
        solved = torch.cat([estimate.residual, (2 * estimate.log_sd).exp().minimum(most)], 1)
        return solved[0, :, :height, :width].cpu().numpy()

    @computed_once
    def _on_device(self) -> ConvolutionalNetwork:
        """Made on first use, so that a device which fails does so where the CPU can take over."""
        if self.device == CPU and self._dtype == torch.float32:
            return self._network
        network = copy.deepcopy(self._network).to(self.device)
        network.unet.to(self._dtype)
        return network
