"""Denoising one plane: the patches' MAP, the non-local pass, error bars and conserving light."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.hardware import CPU, choose_device, is_out_of_memory, takeover_note
from napari_nlbayes.denoising.inference.error_bars import error_variance
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.inference.tiling import (
    STAGE,
    average_blocks,
    average_patches,
    on_the_pool,
)
from napari_nlbayes.denoising.noise.spectrum import colour
from napari_nlbayes.denoising.patches.adjacent import AdjacentPlanes
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.planes import Adjacent, NormalisedPlane
from napari_nlbayes.denoising.priors.model import Solver
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.jobs import Job, part_of

_Floats = NDArray[np.float32]

_FIRST_PASS_SHARE = 0.75
_MIN_DEVICE_TILE = 64
# The non-local pass sees one plane's photons alone, so it counts for less beside a stack's.
_GROUP_WEIGHT, _GROUP_WEIGHT_IN_STACKS = 0.5, 0.15


@dataclass(frozen=True)
class DenoisedPlane:
    image: _Floats
    std: _Floats | None
    report: Report


@dataclass(frozen=True)
class PlaneTask:
    """A plane and those beside it, or else bare pixels, which have no noise and pass through."""

    plane: NormalisedPlane | NDArray[Any]
    adjacent: Adjacent = ()

    @property
    def raw(self) -> NDArray[Any]:
        return self.plane.raw if isinstance(self.plane, NormalisedPlane) else self.plane

    def cropped(self, box: tuple[slice, slice]) -> "PlaneTask":
        if not isinstance(self.plane, NormalisedPlane):
            return PlaneTask(self.plane[box])
        adjacent = [(step, other.cropped(box)) for step, other in self.adjacent]
        return PlaneTask(self.plane.cropped(box), adjacent)


class PlaneDenoiser:
    """Denoises planes on this computer. If a device fails, it goes on with what still works."""

    def __init__(self, prior: Prior, settings: DenoiseSettings) -> None:
        self._geometry, self._uncertainty = prior.geometry, settings.uncertainty
        self._solver_on = partial(
            prior.model.solver, prior.geometry, is_noise_known=settings.noise is not None
        )
        self._solver = self._solver_on(choose_device(settings.device), settings.precision)
        self._incidents: list[str] = []

    def report(self, missing: int = 0) -> Report:
        return Report(
            missing, [str(self._solver.device)], [self._solver.precision], self._incidents
        )

    def job(self, task: PlaneTask) -> Job[DenoisedPlane]:
        image, std, own = task.raw.astype(np.float32), None, task.plane
        if not isinstance(own, NormalisedPlane):
            return DenoisedPlane(
                image, np.zeros_like(image) if self._uncertainty else None, Report()
            )
        plane = yield from on_the_pool(lambda: self._prepare(own, task.adjacent))
        means = yield from part_of(self._first_pass(plane), STAGE, 0, _FIRST_PASS_SHARE)
        residual = means[0]
        if group := self._geometry.group:
            grouping = Grouping(plane.pixels, plane.pixels - residual, plane.noise, group)
            second = yield from part_of(average_blocks(grouping), STAGE, _FIRST_PASS_SHARE, 1)
            weight = _GROUP_WEIGHT_IN_STACKS if plane.adjacent.planes else _GROUP_WEIGHT
            residual = residual + weight * (second - residual)
        if self._uncertainty:
            variance = error_variance(means, plane.noise.variance(plane.pixels - residual))
            std = np.where(plane.finite, np.sqrt(variance) * plane.unit, np.nan)
        _conserve_light(residual, plane)
        image -= colour(residual, own.noise.spectrum) * plane.unit
        return DenoisedPlane(image, std, self.report(plane.finite.size - int(plane.finite.sum())))

    def _prepare(self, own: NormalisedPlane, adjacent: Adjacent) -> NoisyPlane:
        plane = NoisyPlane(own, self._geometry, adjacent)
        if plane.adjacent.planes and not self._solver.adjacent_planes_help(plane):
            plane.adjacent = AdjacentPlanes()
        return plane

    def _first_pass(self, plane: NoisyPlane) -> Job[_Floats]:
        while True:
            solver = self._solver
            try:
                return (
                    yield from average_patches(solver, self._geometry, plane, self._uncertainty)
                )
            except RuntimeError as error:
                if solver.device == CPU:
                    raise
                self._fall_back(solver, error)

    def _fall_back(self, solver: Solver, error: RuntimeError) -> None:
        if is_out_of_memory(error) and solver.tile_side // 2 >= _MIN_DEVICE_TILE:
            solver.tile_side //= 2
            self._incidents = [
                f"The {solver.device.type} device ran out of memory, so smaller tiles were used."
            ]
        else:
            self._solver = self._solver_on(CPU, "float32")
            self._incidents = [takeover_note(solver.device, error)]


def _conserve_light(residual: _Floats, plane: NoisyPlane) -> None:
    """Make the residual sum to zero, as a prior from other data may be biased.

    Each pixel gives back in proportion to its variance, so dark areas stay as they are.
    """
    variance = plane.noise.variance(plane.pixels - residual) * plane.finite
    if total := float(variance.sum(dtype=np.float64)):
        residual -= variance * (float(residual.sum(where=plane.finite, dtype=np.float64)) / total)
