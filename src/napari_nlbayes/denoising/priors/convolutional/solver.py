"""Running the convolutional network over a plane, tile by tile, in plain torch on any device."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from napari_nlbayes.denoising.priors.solver import PlaneEstimate, TiledSolver, each_tile, in_turn

_Floats = NDArray[np.float32]

# The U-Net's coarsest cell. Tiles start on its grid, so that each sees what an untiled run does.
_CELL = 8
_MARGIN = 48
_CPU_TILE_SIDE, _DEVICE_TILE_SIDE = 512, 1024
# A smaller plane is not worth sharing between two cores.
_MIN_SHARED_SIDE = 256


@dataclass(frozen=True)
class NetworkInput:
    """A plane in normalised units, as `Observation` describes it."""

    pixels: _Floats
    noise: UnitNoise
    excess_variance: _Floats | None = None
    adjacent: Sequence[_Floats] = ()
    steps: Sequence[Step] = ()
    known_light: _Floats | None = None

    def cropped(self, box: tuple[slice, slice]) -> "NetworkInput":
        excess, known = (
            x if x is None else x[box] for x in (self.excess_variance, self.known_light)
        )
        adjacent = [plane[box] for plane in self.adjacent]
        return NetworkInput(self.pixels[box], self.noise, excess, adjacent, self.steps, known)


class ConvolutionalSolver(TiledSolver):
    def __init__(self, network: ConvolutionalNetwork, device: torch.device, precision: str) -> None:
        dtype = choose_precision(precision) if device == CPU else torch.float32
        self.device, self.precision = device, str(dtype).removeprefix("torch.")
        self.tile_side = _CPU_TILE_SIDE if device == CPU else _DEVICE_TILE_SIDE
        self._network, self._dtype = network, dtype

    def estimate(self, plane: NoisyPlane, uncertainty: bool) -> Job[PlaneEstimate]:
        adjacent, known = (plane.adjacent.planes, plane.adjacent.steps), plane.steady_detail
        seen = NetworkInput(plane.pixels, plane.noise, plane.excess_variance, *adjacent, known)
        return self.estimate_from(seen, plane.wanted)

    def estimate_from(
        self, plane: NetworkInput, wanted: NDArray[np.bool_] | None = None
    ) -> Job[PlaneEstimate]:
        """Away from the `wanted` pixels, the residual and its variance may be left at zero."""
        shape = plane.pixels.shape
        residual, variance = np.zeros((2, *shape), np.float32)

        def solve(tile: Tile) -> _Floats:
            around = tile.grown(_MARGIN, shape)
            return self.solve(plane.cropped(around.box))[:, *tile.within(around)]

        def keep(tile: Tile, solved: _Floats) -> None:
            residual[tile.box], variance[tile.box] = solved

        tiles = self._tiles(shape)
        if wanted is not None:
            tiles = [_shrunk(tile, wanted[tile.box]) for tile in tiles if wanted[tile.box].any()]
        yield from each_tile(tiles, solve, keep, self.device)
        return PlaneEstimate(residual, variance, bool(plane.adjacent))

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

    @torch.inference_mode()
    def solve_windows(self, windows: Tensor, steps: Sequence[Step]) -> Tensor:
        """Do as `solve` does for many small planes at once, whose noise has an SD of 1.

        `windows` is (windows, planes, height, width). The planes after the first lie `steps` away.
        """

        def solve(planes: Tensor) -> Tensor:
            planes = planes.to(self.device)
            slope, dark = torch.tensor([0.0, 1.0]).to(self.device)
            seen = Observation(planes[:, :1], slope, dark)
            if steps:
                places = places_of(steps).expand(len(planes), -1, -1).to(self.device)
                seen = replace(seen, adjacent=planes[:, 1:], places=places)
            return self._solved(seen)

        return in_turn(self.device, solve, windows)

    @torch.inference_mode()
    def solve(self, plane: NetworkInput) -> _Floats:
        """Return the plane's residual and the variance of its error."""
        height, width = plane.pixels.shape

        def in_whole_cells(planes: Sequence[_Floats]) -> Tensor:
            padding = (0, 0), (0, -height % _CELL), (0, -width % _CELL)
            padded = np.pad(np.stack(planes), padding, "symmetric")
            return torch.from_numpy(padded)[None].to(self.device)

        planes = in_whole_cells([plane.pixels, *plane.adjacent])
        excess, known = (
            x if x is None else in_whole_cells([x])
            for x in (plane.excess_variance, plane.known_light)
        )
        if known is not None:
            planes -= known
        noise = torch.tensor([plane.noise.slope, plane.noise.dark], dtype=torch.float32)
        slope, dark = noise.to(self.device)
        seen = Observation(planes[:, :1], slope, dark, excess, known_light=known)
        if plane.steps:
            places = places_of(plane.steps)[None].to(self.device)
            seen = replace(seen, adjacent=planes[:, 1:], places=places)
        return self._solved(seen)[0, :, :height, :width].numpy()

    def _solved(self, seen: Observation) -> Tensor:
        estimate = self._on_device(seen)
        # No estimate is worse than the pixel itself, whatever the network says of a dazzling one.
        most = seen.variance(seen.pixels + 2 * seen.variance(seen.pixels).sqrt())
        if seen.excess_variance is not None:
            most += seen.excess_variance
        solved = torch.cat([estimate.residual, (2 * estimate.log_sd).exp().minimum(most)], 1)
        return solved.cpu()

    @computed_once
    def _on_device(self) -> ConvolutionalNetwork:
        """Made on first use, so that a device which fails does so where the CPU can take over."""
        if self.device == CPU and self._dtype == torch.float32:
            return self._network
        network = copy.deepcopy(self._network).to(self.device)
        network.unet.to(self._dtype)
        return network


def _shrunk(tile: Tile, wanted: NDArray[np.bool_]) -> Tile:
    """Return the part of a tile that holds its wanted pixels. It still starts on a whole cell."""
    lines = np.flatnonzero(wanted.any(axis=1)), np.flatnonzero(wanted.any(axis=0))
    rows, columns = (
        span[found[0] // _CELL * _CELL : found[-1] + 1]
        for span, found in zip((tile.rows, tile.columns), lines, strict=True)
    )
    return Tile(rows, columns)
