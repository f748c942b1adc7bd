"""Denoising one plane: the patches' MAP, the non-local pass, error bars and conserving light."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.hardware import CPU, choose_device, is_out_of_memory, takeover_note
from napari_nlbayes.denoising.inference.error_bars import error_variance
from napari_nlbayes.denoising.inference.evidence import Evidence, weigh_evidence
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.inference.light import lost_light, removable_share
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.inference.tiling import (
    STAGE,
    average_blocks,
    average_patches,
    on_the_pool,
)
from napari_nlbayes.denoising.patches.adjacent import AdjacentPlanes
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.planes import Adjacent, NormalisedPlane
from napari_nlbayes.denoising.priors.model import Solver
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.jobs import Job, Progress, part_of, result_of
from napari_nlbayes.threads import submit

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


@dataclass(frozen=True)
class _Solved:
    """A normalised plane's residual, and the SD of its error in grey levels."""

    residual: _Floats
    std: _Floats | None
    evidence: Evidence


class PlaneDenoiser:
    """Denoises planes on this computer. If a device fails, it goes on with what still works."""

    def __init__(self, prior: Prior, settings: DenoiseSettings) -> None:
        self._geometry, self._uncertainty = prior.geometry, settings.uncertainty
        self._keep_defects = settings.keep_defects
        self._solver_on = partial(
            prior.model.solver, prior.geometry, is_noise_known=settings.noise is not None
        )
        self._solver = self._solver_on(choose_device(settings.device), settings.precision)
        self._incidents: list[str] = []

    def report(self) -> Report:
        return Report(
            devices=[str(self._solver.device)],
            precisions=[self._solver.precision],
            incidents=self._incidents,
        )

    def job(self, task: PlaneTask) -> Job[DenoisedPlane]:
        own = task.plane
        if not isinstance(own, NormalisedPlane):
            image = own.astype(np.float32)
            std = np.zeros_like(image) if self._uncertainty else None
            return DenoisedPlane(image, std, Report())
        plane = yield from on_the_pool(lambda: self._prepare(own, task.adjacent))
        solved = _Solved(np.zeros_like(plane.pixels), np.zeros_like(plane.pixels), Evidence())
        if plane.measured.any():
            solved = yield from self._solve(plane)
        return (
            yield from result_of(submit(partial(self._finish, own, solved)), Progress(STAGE, 1))
        )

    def _solve(self, plane: NoisyPlane) -> Job[_Solved]:
        means = yield from part_of(self._first_pass(plane), STAGE, 0, _FIRST_PASS_SHARE)
        estimate = plane.pixels - means[0]
        excess = 0.0 if plane.excess_variance is None else plane.excess_variance
        # From here on, a noisier pixel stands for an ordinary one that says as much.
        residual = means[0] / (1 + excess / plane.noise.variance(estimate))
        noisy = estimate + residual
        if group := self._geometry.group:
            grouping = Grouping(noisy, estimate, plane.noise, group)
            second = yield from part_of(average_blocks(grouping), STAGE, _FIRST_PASS_SHARE, 1)
            share = _GROUP_WEIGHT_IN_STACKS if plane.adjacent.planes else _GROUP_WEIGHT
            residual += share * (second - residual)

        def conclude(residual: _Floats) -> _Solved:
            variance, measured = plane.noise.variance(noisy - residual), plane.measured
            error = error_variance(means, variance + excess) if self._uncertainty else None
            residual = residual * removable_share(noisy - residual, variance)
            residual -= lost_light(residual * measured, variance * measured)
            evidence = weigh_evidence(noisy, residual, variance, measured)
            std = None if error is None else np.sqrt(error) * np.float32(plane.unit)
            return _Solved(residual + (plane.pixels - noisy), std, evidence)

        return (yield from result_of(submit(partial(conclude, residual)), Progress(STAGE, 1)))

    def _finish(self, own: NormalisedPlane, solved: _Solved) -> DenoisedPlane:
        readout, std = own.readout, None
        image = readout.minus(solved.residual, own.model, self._keep_defects)
        if self._uncertainty and solved.std is not None:
            std = np.where(readout.missing, np.float32(np.nan), readout.on_raw_grid(solved.std))
        missing, defects = (int(mask.sum()) for mask in (readout.missing, readout.defects))
        report = replace(
            self.report(),
            planes=int(missing < image.size),
            missing=missing,
            defects=defects,
            defect_share=defects / max(image.size - missing, 1),
            **asdict(solved.evidence),
        )
        return DenoisedPlane(image, std, report)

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
