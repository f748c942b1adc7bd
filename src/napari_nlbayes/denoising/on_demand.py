"""A denoised stack whose planes are computed when they are first looked at."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np

from napari_nlbayes.denoising.plan import Plan
from napari_nlbayes.denoising.plane import DenoisedPlane
from napari_nlbayes.denoising.runners import run_here
from napari_nlbayes.lazy import lazy_array
from napari_nlbayes.progress import Job
from napari_nlbayes.stack import PlaneIndex

_CACHE_BYTES = 2**29
# The samples of one RGBA picture.
_FEWEST_CACHED = 4

_Position = tuple[int, ...]


class OnDemand:
    """Computes a plan's planes, and keeps the latest `capacity` of them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        plane_bytes = 4 * math.prod(plan.stack.plane_shape) * (1 + plan.settings.uncertainty)
        self.capacity = max(_CACHE_BYTES // plane_bytes, _FEWEST_CACHED)
        self._cache: OrderedDict[_Position, DenoisedPlane] = OrderedDict()
        self._cache_lock, self._turn = Lock(), Lock()

    def array(self, field: str) -> Any:
        """Return the planes' "image" or "std" as a dask array."""
        stack = self.plan.stack
        order = sorted(range(len(stack.axes)), key=lambda n: stack.axes[n] in "YX")
        shape = tuple(stack.shape[n] for n in order)
        planes = lazy_array(
            shape, np.float32, len(shape) - 2, lambda at: getattr(self._at(at), field)
        )
        return planes.transpose(np.argsort(order).tolist())

    def missing(self, planes: Sequence[PlaneIndex]) -> list[PlaneIndex]:
        return [index for index in planes if self._cached(_position(index)) is None]

    def fetch_job(self, planes: Sequence[PlaneIndex]) -> Job[list[str]]:
        """Compute planes ahead of their use."""
        return run_here(self.plan, self.missing(planes), 0, self._keep)

    def _at(self, position: _Position) -> DenoisedPlane:
        if plane := self._cached(position):
            return plane
        steps, plan = iter(position), self.plan
        index = tuple(slice(None) if a in "YX" else next(steps) for a in plan.stack.axes)
        # One plane uses every core, so dask's threads take turns.
        with self._turn:
            plane = plan.task(index).run(plan.prior, plan.settings.device, plan.settings.precision)
        self._keep(index, plane)
        return plane

    def _cached(self, position: _Position) -> DenoisedPlane | None:
        with self._cache_lock:
            if position in self._cache:
                self._cache.move_to_end(position)
            return self._cache.get(position)

    def _keep(self, index: PlaneIndex, plane: DenoisedPlane) -> None:
        with self._cache_lock:
            self._cache[_position(index)] = plane
            if len(self._cache) > self.capacity:
                self._cache.popitem(last=False)


def _position(index: PlaneIndex) -> _Position:
    return tuple(step for step in index if isinstance(step, int))
