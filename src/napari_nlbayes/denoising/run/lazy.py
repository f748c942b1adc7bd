"""A denoised stack whose planes are computed when they are first looked at."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing
from threading import Lock
from typing import Any

from napari_nlbayes.denoising.inference.plane import DenoisedPlane
from napari_nlbayes.denoising.run.executor import run_here
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.jobs import Job, finish
from napari_nlbayes.lazy import lazy_planes
from napari_nlbayes.stack import PlaneIndex, position_of

_CACHE_BYTES = 2**29
# The samples of one RGBA picture.
_FEWEST_CACHED = 4


class OnDemand:
    """Computes a plan's planes, and keeps the latest `capacity` of them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        plane_bytes = 4 * math.prod(plan.stack.plane_shape) * (1 + plan.settings.uncertainty)
        self.capacity = max(_CACHE_BYTES // plane_bytes, _FEWEST_CACHED)
        self._cache: OrderedDict[tuple[int, ...], DenoisedPlane] = OrderedDict()
        self._cache_lock, self._turn = Lock(), Lock()

    def array(self, field: str) -> Any:
        """Return the planes' "image" or "std" as a dask array."""
        return lazy_planes(self.plan.stack, lambda index: getattr(self._at(index), field))

    def missing(self, planes: Sequence[PlaneIndex]) -> list[PlaneIndex]:
        return [index for index in planes if self._cached(index) is None]

    def fetch_job(self, planes: Sequence[PlaneIndex]) -> Job[list[str]]:
        """Compute planes ahead of their use."""
        return run_here(self.plan, self.missing(planes), 0, self._keep)

    def _at(self, index: PlaneIndex) -> DenoisedPlane:
        if plane := self._cached(index):
            return plane
        # One plane uses every core, so dask's threads take turns.
        with self._turn:
            if (plane := self._cached(index)) is None:
                with closing(self.plan.denoiser()) as denoiser:
                    plane = finish(self.plan.task(index).job(denoiser))
                self._keep(index, plane)
        return plane

    def _cached(self, index: PlaneIndex) -> DenoisedPlane | None:
        position = position_of(index)
        with self._cache_lock:
            if position in self._cache:
                self._cache.move_to_end(position)
            return self._cache.get(position)

    def _keep(self, index: PlaneIndex, plane: DenoisedPlane) -> None:
        with self._cache_lock:
            self._cache[position_of(index)] = plane
            if len(self._cache) > self.capacity:
                self._cache.popitem(last=False)
