"""Sharing a plane's tiles among the cores, and adding up every overlapping patch.

Tiles divide the patches, not the pixels: each patch is solved once, from the same context as in
an untiled run, so there are no seams.
"""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.hardware import CPU, on_one_core
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Tile
from napari_nlbayes.denoising.priors.model import Solver
from napari_nlbayes.jobs import Job, Progress, result_of
from napari_nlbayes.threads import in_order, submit

T = TypeVar("T")
_Floats = NDArray[np.float32]

STAGE = "Denoising"


def average_patches(
    solver: Solver, geometry: Geometry, plane: NoisyPlane, uncertainty: bool
) -> Job[_Floats]:
    """Return the means over the patches of the terms of a `WindowSolver`."""
    half, overlap = geometry.half, geometry.patch - 1
    height, width = plane.pixels.shape
    terms = 3 if uncertainty else 1
    total = np.zeros((terms, height + 2 * overlap, width + 2 * overlap), np.float32)
    solve_window = yield from on_the_pool(lambda: solver.for_plane(plane))

    def solve(tile: Tile) -> _Floats:
        return solve_window(plane.window(tile), uncertainty)

    def add(tile: Tile, sums: _Floats) -> None:
        top, left = tile.rows.start + half, tile.columns.start + half
        total[:, top : top + sums.shape[1], left : left + sums.shape[2]] += sums

    # Patches overhang the edges, so that every pixel lies in the same number of them.
    tiles = plane.tiles(solver.tile_side, overhang=half)
    # A GPU has memory for one tile at a time.
    yield from _each(tiles, solve, add, ahead=None if solver.device == CPU else 1)
    total /= geometry.patch**2
    return total[:, overlap : overlap + height, overlap : overlap + width]


def average_blocks(grouping: Grouping) -> Job[_Floats]:
    """Return the residual of the non-local pass, averaged over each pixel's blocks."""
    total = np.zeros((2, *grouping.noisy.shape), np.float32)

    def add(tile: Tile, sums: _Floats) -> None:
        total[:, *grouping.span(tile)] += sums

    yield from _each(grouping.tiles(), grouping.sum_blocks, add)
    residual = grouping.noisy - grouping.estimate
    np.divide(total[0], total[1], out=residual, where=total[1] > 0)
    return residual


def on_the_pool(work: Callable[[], T]) -> Job[T]:
    return result_of(submit(on_one_core(work)), Progress(STAGE, 0))


def _each(
    tiles: list[Tile],
    solve: Callable[[Tile], _Floats],
    add: Callable[[Tile, _Floats], None],
    ahead: int | None = None,
) -> Job[None]:
    """Solve tiles in parallel, and add them up in order, so that every run rounds alike."""
    with closing(in_order(on_one_core(solve), tiles, ahead)) as futures:
        for done, future in enumerate(futures):
            progress = Progress(STAGE, done / len(tiles))
            yield progress
            add(tiles[done], (yield from result_of(future, progress)))
