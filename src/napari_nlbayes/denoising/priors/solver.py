"""What every kind of prior computes for a plane, and how its tiles are shared among the cores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job, Progress, result_of
from napari_nlbayes.core.threads import in_order, submit
from napari_nlbayes.denoising.hardware import CPU, on_one_core
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Tile

S = TypeVar("S")
T = TypeVar("T")
_Floats = NDArray[np.float32]

STAGE = "Denoising"
_MIN_TILE_SIDE = 64
_ON_THE_GPU = Lock()


@dataclass(frozen=True)
class PlaneEstimate:
    """The average of all overlapping patches' MAP, in normalised units.

    Attributes
    ----------
    residual
        The plane minus that average.
    variance
        That of its error. It may be missing unless it was asked for.
    """

    residual: _Floats
    variance: _Floats | None
    used_adjacent_planes: bool = False


class Solver(ABC):
    """Denoises planes on one device."""

    device: torch.device
    precision = "float32"

    def main_part(self) -> "Solver":
        """Return the solver of the first network, if this one blends two."""
        return self

    @abstractmethod
    def use_less_memory(self) -> bool:
        """Take less memory from now on, or say that this is not possible."""

    @abstractmethod
    def estimate(self, plane: NoisyPlane, uncertainty: bool) -> Job[PlaneEstimate]: ...


class TiledSolver(Solver):
    tile_side: int

    def use_less_memory(self) -> bool:
        if self.tile_side // 2 < _MIN_TILE_SIDE:
            return False
        self.tile_side //= 2
        return True


def on_the_pool(work: Callable[[], T], fraction: float = 0) -> Job[T]:
    return result_of(submit(on_one_core(work)), Progress(STAGE, fraction))


def in_turn(device: torch.device, work: Callable[[S], T], item: S) -> T:
    """Wait for the device if it is a GPU, which has memory for one tile at a time."""
    with nullcontext() if device == CPU else _ON_THE_GPU:
        return work(item)


def each_tile(
    tiles: list[Tile],
    solve: Callable[[Tile], T],
    add: Callable[[Tile, T], None],
    device: torch.device = CPU,
) -> Job[None]:
    """Solve tiles in parallel, and add them up in order, so that every run rounds alike."""
    solve = partial(in_turn, device, solve)
    with closing(in_order(on_one_core(solve), tiles, None if device == CPU else 1)) as futures:
        for done, future in enumerate(futures):
            progress = Progress(STAGE, done / len(tiles))
            yield progress
            add(tiles[done], (yield from result_of(future, progress)))


def each_on_the_pool(work: Callable[[S], T], items: Iterable[S], count: int) -> Job[list[T]]:
    """Do the work for each of `count` items. They are taken from `items` only a few ahead."""
    results = []
    with closing(in_order(on_one_core(work), items)) as futures:
        for done, future in enumerate(futures):
            progress = Progress(STAGE, done / count)
            yield progress
            results.append((yield from result_of(future, progress)))
    return results
