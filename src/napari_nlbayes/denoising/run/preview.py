"""Denoising the part of a stack that is in view, from its centre outwards.

Each tile is denoised as a small image of its own, so it differs slightly from the whole run.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.inference.plane import PlaneTask
from napari_nlbayes.denoising.reports import Picture
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.denoising.run.view import View, tile_box, within
from napari_nlbayes.jobs import Job, part_of
from napari_nlbayes.stack import PlaneIndex, position_of

_Floats = NDArray[np.float32]

# With the tile, a multiple of the cells and blocks that the whole run divides a plane into.
_MARGIN = 24
_CACHED_TILES = 1024
_STAGE = "Previewing"


class Previewer:
    """Keeps the tiles of one stack, so that panning denoises only those that come into view."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._tiles: OrderedDict[tuple[int, ...], _Floats] = OrderedDict()
        self._tasks: dict[tuple[int, ...], PlaneTask] = {}
        self.timings: list[float] = []

    def seconds_for_all(self) -> float:
        """Estimate the time that the whole stack takes, or 0 if that is not yet known."""
        # The first tile may include compiling, and others share the cores with drawing.
        return math.prod(self.plan.stack.shape) * min(self.timings[1:], default=0)

    def tasks(self, view: View) -> list[PlaneTask]:
        """Read the view's planes, unless the last view had them too."""
        known = self._tasks
        self._tasks = {
            position_of(index): known.get(position_of(index)) or self.plan.task(index)
            for index in view.planes
        }
        return list(self._tasks.values())

    def tile_job(self, index: PlaneIndex, task: PlaneTask, tile: tuple[int, int]) -> Job[_Floats]:
        key = (*position_of(index), *tile)
        if key not in self._tiles:
            self._tiles[key] = yield from self.denoise(task, tile)
            if len(self._tiles) > _CACHED_TILES:
                self._tiles.popitem(last=False)
        self._tiles.move_to_end(key)
        return self._tiles[key]

    def denoise(self, task: PlaneTask, tile: tuple[int, int]) -> Job[_Floats]:
        wide = tile_box(tile, tile, _MARGIN)
        adjacent = tuple((step, plane[wide]) for step, plane in task.adjacent)
        part = replace(task, pixels=task.pixels[wide], adjacent=adjacent, uncertainty=False)
        start = time.perf_counter()
        with closing(self.plan.denoiser()) as denoiser:
            denoised = yield from part_of(part.job(denoiser), _STAGE, 0, 0)
        if task.noise:
            self.timings.append((time.perf_counter() - start) / part.pixels.size)
        return denoised.image[within(tile_box(tile, tile), wide)]

    def has(self, view: View, tile: tuple[int, int]) -> bool:
        return all((*position_of(index), *tile) in self._tiles for index in view.planes)


def preview_job(views: Sequence[tuple[Job[Previewer | None], View]]) -> Job[None]:
    """Yield a `Picture` after each new tile. The views take turns, so channels fill in together.

    Each view comes with a job that gives its previewer, so that the first picture waits for one
    noise fit only.
    """
    with ExitStack() as running:
        jobs = (running.enter_context(closing(_fill(*pair, n))) for n, pair in enumerate(views))
        waiting = deque(jobs)
        while waiting:
            for progress in waiting[0]:
                yield progress
                if isinstance(progress, Picture):
                    waiting.rotate(-1)
                    break
            else:
                waiting.popleft()


def _fill(preparing: Job[Previewer | None], view: View, number: int) -> Job[None]:
    if (previewer := (yield from preparing)) is None:
        return
    tiles = view.tiles()
    # Tiles that are known cost nothing, and must not fall back to raw in the first picture.
    tiles.sort(key=lambda tile: not previewer.has(view, tile))
    tasks = previewer.tasks(view)
    whole = tile_box(np.min(tiles, axis=0).tolist(), np.max(tiles, axis=0).tolist())
    planes = np.stack([task.pixels[whole] for task in tasks]).astype(np.float32)
    for done, tile in enumerate(tiles, 1):
        for plane, index, task in zip(planes, view.planes, tasks, strict=True):
            denoised = yield from previewer.tile_job(index, task, tile)
            plane[within(tile_box(tile, tile), whole)] = denoised
        if done == len(tiles) or not previewer.has(view, tiles[done]):
            corner = whole[0].start, whole[1].start
            yield Picture(
                _STAGE, done / len(tiles), number=number, corner=corner, planes=planes.copy()
            )
    if len(previewer.timings) == 1:
        yield from previewer.denoise(tasks[0], tiles[0])
