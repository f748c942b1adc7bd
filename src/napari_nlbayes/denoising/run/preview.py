"""Denoising the part of a stack that is in view, from its centre outwards.

Each tile is denoised as a small image of its own, so it differs slightly from the whole run.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job, Progress, part_of
from napari_nlbayes.core.lazy import RecentlyUsed
from napari_nlbayes.denoising.inference.plane import DenoisedPlane, PlaneTask
from napari_nlbayes.denoising.run.executor import execute
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.denoising.run.view import View, tile_box, within
from napari_nlbayes.stack import PlaneIndex, position_of

_Floats = NDArray[np.float32]

# With the tile, a multiple of the cells and blocks that the whole run divides a plane into.
_MARGIN = 24
_CACHED_TILES = 1024
_STAGE = "Previewing"


@dataclass(frozen=True)
class PreviewPicture:
    """The planes of a view from `corner` on, denoised so far and raw elsewhere."""

    view_number: int
    corner: tuple[int, int]
    planes: _Floats


class Previewer:
    """Keeps the tiles of one stack, so that panning denoises only those that come into view."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._tiles = RecentlyUsed[tuple[int, ...], _Floats](_CACHED_TILES)
        self._seconds_per_pixel: list[float] = []

    def seconds_for_all(self) -> float:
        """Estimate the time that the whole stack takes, or 0 if that is not yet known."""
        # The first tile may include compiling, and others share the cores with drawing.
        return math.prod(self._plan.stack.shape) * min(self._seconds_per_pixel[1:], default=0)

    def pictures(self, view: View, number: int) -> Generator[Progress | PreviewPicture, None, None]:
        """Yield a picture after each new tile, and progress in between."""
        tiles = view.tiles()
        # Tiles that are known cost nothing, and must not fall back to raw in the first picture.
        tiles.sort(key=lambda tile: not self._has(view, tile))
        tasks = [self._plan.task(index) for index in view.planes]
        whole = tile_box(np.min(tiles, axis=0).tolist(), np.max(tiles, axis=0).tolist())
        planes = np.stack([task.raw[whole] for task in tasks]).astype(np.float32)
        for done, tile in enumerate(tiles, 1):
            for plane, index, task in zip(planes, view.planes, tasks, strict=True):
                key = (*position_of(index), *tile)
                if self._tiles.get(key) is None:
                    yield from self._denoise(index, task, tile)
                plane[within(tile_box(tile, tile), whole)] = self._tiles.get(key)
            if done == len(tiles) or not self._has(view, tiles[done]):
                yield PreviewPicture(number, (whole[0].start, whole[1].start), planes.copy())
        if len(self._seconds_per_pixel) == 1:
            yield from self._denoise(view.planes[0], tasks[0], tiles[0])

    def _denoise(self, index: PlaneIndex, task: PlaneTask, tile: tuple[int, int]) -> Job[None]:
        wide = tile_box(tile, tile, _MARGIN)
        part = task.cropped(wide)

        def on_the_tile(plan: Plan, _: object) -> Generator[Job[DenoisedPlane], None, None]:
            yield plan.denoiser.job(part)

        def keep(_: PlaneIndex, plane: DenoisedPlane) -> None:
            inner = plane.image[within(tile_box(tile, tile), wide)]
            self._tiles.put((*position_of(index), *tile), inner)

        start = time.perf_counter()
        reports = yield from part_of(execute(self._plan, [index], keep, on_the_tile), _STAGE, 0, 0)
        if any(report.planes for report in reports.values()):
            self._seconds_per_pixel.append((time.perf_counter() - start) / part.raw.size)

    def _has(self, view: View, tile: tuple[int, int]) -> bool:
        return all(self._tiles.get((*position_of(i), *tile)) is not None for i in view.planes)


def preview_job(
    views: Sequence[tuple[Job[Previewer | None], View]], show: Callable[[PreviewPicture], object]
) -> Job[None]:
    """Show a picture after each new tile. The views take turns, so channels fill in together.

    Each view comes with a job that gives its previewer, so that the first picture waits for one
    noise fit only.
    """

    def fill(number: int) -> Generator[Progress | PreviewPicture, None, None]:
        preparing, view = views[number]
        if previewer := (yield from preparing):
            yield from previewer.pictures(view, number)

    with ExitStack() as running:
        waiting = deque(running.enter_context(closing(fill(n))) for n in range(len(views)))
        while waiting:
            step = next(waiting[0], None)
            if step is None:
                waiting.popleft()
            elif isinstance(step, PreviewPicture):
                show(step)
                waiting.rotate(-1)
                yield Progress(_STAGE)
            else:
                yield step
