"""Averaging every overlapping patch of a plane, tile by tile."""

from collections import deque
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray

from napari_nlbayes.denoising.backends import Backend, CompiledBackend, TorchBackend
from napari_nlbayes.denoising.devices import CPU, is_out_of_memory, takeover_note
from napari_nlbayes.denoising.prior import Prior
from napari_nlbayes.denoising.threads import single_core_pool
from napari_nlbayes.denoising.window import NoisyPlane, Tile
from napari_nlbayes.progress import Job, Progress, result_of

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
    def on(cls, device: torch.device, prior: Prior) -> "PlaneDenoiser":
        return cls(CompiledBackend(prior) if device == CPU else TorchBackend(prior, device))

    def close(self) -> None:
        """Drop the tiles that are waiting. Those under way end within a moment."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def average(
        self, plane: NoisyPlane, uncertainty: bool, number: int = 0, planes: int = 1
    ) -> Job[_Floats]:
        """Return the patches' mean removed noise and, if asked, mean posterior variance.

        The result is in normalised units. Progress counts this as plane `number` of `planes`.
        """
        while True:
            try:
                return (yield from self._average(plane, uncertainty, number, planes))
            except RuntimeError as error:
                if self.backend.device == CPU:
                    raise
                self._fall_back(error)

    def _fall_back(self, error: RuntimeError) -> None:
        prior, device, side = self.backend.prior, self.backend.device, self.backend.tile_side // 2
        if is_out_of_memory(error) and side >= _SMALLEST_DEVICE_TILE:
            self.backend = TorchBackend(prior, device, side)
            self.notes = [
                f"The {device.type} device ran out of memory, so smaller tiles were used."
            ]
        else:
            self.backend = CompiledBackend(prior)
            self.notes = [takeover_note(device, error)]
        self.close()
        self._pool = single_core_pool(self.backend.workers)

    def _average(
        self, plane: NoisyPlane, uncertainty: bool, number: int, planes: int
    ) -> Job[_Floats]:
        backend, geometry = self.backend, self.backend.prior.geometry
        half, overlap = geometry.half, geometry.patch - 1
        height, width = plane.finite.shape
        total = np.zeros((1 + uncertainty, height + 2 * overlap, width + 2 * overlap), np.float32)

        def solve(tile: Tile) -> _Floats:
            return backend.sum_patches(plane.window(tile, geometry), uncertainty)

        # Patches overhang the edges, so that every pixel lies in the same number of them.
        tiles = plane.tiles(backend.tile_side, overhang=half)
        waiting = deque(tiles)
        running: deque[Future[_Floats]] = deque()
        for done, tile in enumerate(tiles):
            while waiting and len(running) < 2 * backend.workers:
                running.append(self._pool.submit(solve, waiting.popleft()))
            progress = Progress("Denoising", (number + done / len(tiles)) / planes)
            yield progress
            sums = yield from result_of(running.popleft(), progress)
            top, left = tile.rows.start + half, tile.columns.start + half
            total[:, top : top + sums.shape[1], left : left + sums.shape[2]] += sums
        total /= geometry.patch**2
        return total[:, overlap : overlap + height, overlap : overlap + width]
