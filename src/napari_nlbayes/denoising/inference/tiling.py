"""Averaging every overlapping patch of a plane, tile by tile."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising import hardware as devices
from napari_nlbayes.denoising.hardware import CPU, is_out_of_memory, takeover_note
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Tile
from napari_nlbayes.denoising.priors.compact.solvers import Backend, backend_for
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.threads import single_core_pool
from napari_nlbayes.jobs import Job, Progress, result_of

T = TypeVar("T")
_Floats = NDArray[np.float32]

_SMALLEST_DEVICE_TILE = 64


class PlaneDenoiser:
    """Runs a backend over planes, and falls back on a humbler one when a device fails.

    Tiles divide the patches, not the pixels: each patch is solved once, from the same context
    as in an untiled run, so there are no seams.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.notes: list[str] = []
        self._pool = single_core_pool(backend.workers)

    @classmethod
    def on(cls, device_name: str, prior: Prior, precision: str) -> "PlaneDenoiser":
        return cls(backend_for(prior, devices.choose_device(device_name), precision))

    def close(self) -> None:
        """Drop the tiles that are waiting. Those under way end within a moment."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def average(self, plane: NoisyPlane, uncertainty: bool) -> Job[_Floats]:
        """Return the means over the patches of the terms of a `Solver`."""
        while True:
            try:
                return (yield from self._average(plane, uncertainty))
            except RuntimeError as error:
                if self.backend.device == CPU:
                    raise
                self._fall_back(error)

    def _fall_back(self, error: RuntimeError) -> None:
        prior, device, side = self.backend.prior, self.backend.device, self.backend.tile_side // 2
        if is_out_of_memory(error) and side >= _SMALLEST_DEVICE_TILE:
            self.backend.tile_side = side
            self.notes = [
                f"The {device.type} device ran out of memory, so smaller tiles were used."
            ]
        else:
            self.backend = backend_for(prior, CPU)
            self.notes = [takeover_note(device, error)]
        self.close()
        self._pool = single_core_pool(self.backend.workers)

    def _average(self, plane: NoisyPlane, uncertainty: bool) -> Job[_Floats]:
        backend, geometry = self.backend, self.backend.prior.geometry
        half, overlap = geometry.half, geometry.patch - 1
        height, width = plane.finite.shape
        total = np.zeros(
            (1 + uncertainty * 2, height + 2 * overlap, width + 2 * overlap), np.float32
        )

        solver = yield from self.call(lambda: backend.solver(plane))

        def solve(tile: Tile) -> _Floats:
            return solver(plane.window(tile), uncertainty)

        def add(tile: Tile, sums: _Floats) -> None:
            top, left = tile.rows.start + half, tile.columns.start + half
            total[:, top : top + sums.shape[1], left : left + sums.shape[2]] += sums

        # Patches overhang the edges, so that every pixel lies in the same number of them.
        yield from self._each(plane.tiles(backend.tile_side, overhang=half), solve, add)
        total /= geometry.patch**2
        return total[:, overlap : overlap + height, overlap : overlap + width]

    def regroup(self, grouping: Grouping) -> Job[_Floats]:
        """Return the noise that the non-local pass removes, averaged over each pixel's blocks."""
        total = np.zeros((2, *grouping.noisy.shape), np.float32)

        def add(tile: Tile, sums: _Floats) -> None:
            total[:, *grouping.span(tile)] += sums

        yield from self._each(grouping.tiles(), grouping.sum_blocks, add)
        removed = grouping.noisy - grouping.estimate
        np.divide(total[0], total[1], out=removed, where=total[1] > 0)
        return removed

    def call(self, work: Callable[[], T]) -> Job[T]:
        """Run other work on one core, so that it rounds alike on any number of them."""
        return result_of(self._pool.submit(work), Progress("Denoising", 0))

    def _each(
        self,
        tiles: list[Tile],
        solve: Callable[[Tile], _Floats],
        add: Callable[[Tile, _Floats], None],
    ) -> Job[None]:
        """Solve tiles in parallel, and add them up in order, so that every run rounds alike."""
        waiting = deque(tiles)
        running: deque[Future[_Floats]] = deque()
        for done, tile in enumerate(tiles):
            while waiting and len(running) < 2 * self.backend.workers:
                running.append(self._pool.submit(solve, waiting.popleft()))
            progress = Progress("Denoising", done / len(tiles))
            yield progress
            add(tile, (yield from result_of(running.popleft(), progress)))
