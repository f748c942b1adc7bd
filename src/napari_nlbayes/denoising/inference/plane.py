"""Denoising one plane: the patches' MAP, the non-local pass, error bars and conserving light."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job, part_of
from napari_nlbayes.denoising.hardware import CPU, choose_device, is_out_of_memory, takeover_note
from napari_nlbayes.denoising.inference.brief_changes import brief_change
from napari_nlbayes.denoising.inference.conclusion import conclude
from napari_nlbayes.denoising.inference.evidence import Evidence, weigh_evidence
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.inference.repetition import repetitiveness
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.planes import Adjacent, NormalisedPlane
from napari_nlbayes.denoising.priors.blending import shared_change
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.priors.solver import STAGE, PlaneEstimate, Solver, on_the_pool
from napari_nlbayes.denoising.settings import DenoiseSettings

_Floats = NDArray[np.float32]

_FIRST_PASS_SHARE = 0.75
_BLIND_SPOT_GROUP_WEIGHT = 0.5
# The non-local pass sees one plane's photons alone, so it counts for less beside a stack's.
_GROUP_WEIGHT_IN_STACKS = 0.3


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
    is_non_local: bool = False


class PlaneDenoiser:
    """Denoises planes on this computer. If a device fails, it goes on with what still works."""

    def __init__(self, prior: Prior, settings: DenoiseSettings) -> None:
        self._geometry, self._uncertainty = prior.geometry, settings.uncertainty
        self._keep_defects, self._is_convolutional = (
            settings.keep_defects,
            prior.model.is_convolutional,
        )
        self._solver_on = partial(
            prior.model.solver, prior.geometry, is_noise_known=settings.noise is not None
        )
        self._solver = self._solver_on(choose_device(settings.device), settings.precision)
        self._incidents: list[str] = []
        self._setbacks, self._falling_back = 0, Lock()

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
        plane = yield from on_the_pool(partial(NoisyPlane, own, self._geometry, task.adjacent))
        if plane.measured.any():
            solved = yield from self._solve(plane)
        else:
            solved = _Solved(np.zeros_like(plane.pixels), np.zeros_like(plane.pixels), Evidence())
        del plane
        return (yield from on_the_pool(partial(self._finish, own, solved), 1))

    def _solve(self, plane: NoisyPlane) -> Job[_Solved]:
        first = yield from part_of(self._first_pass(plane), STAGE, 0, _FIRST_PASS_SHARE)
        estimate, noisy = plane.pixels - first.residual, plane.pixels
        if plane.excess_variance is not None:
            # From here on, a noisier pixel stands for an ordinary one that says as much.
            noisy = estimate + first.residual / (
                1 + plane.excess_variance / plane.noise.variance(estimate)
            )
        if weight := (
            yield from on_the_pool(
                partial(self._non_local_weight, plane, first, estimate), _FIRST_PASS_SHARE
            )
        ):
            grouping = Grouping(noisy, estimate, plane.noise, self._geometry.group)
            second = yield from part_of(grouping.residual(), STAGE, _FIRST_PASS_SHARE, 1)
            change = noisy - second - estimate
            if self._is_convolutional:
                change = shared_change(change, plane.noise.variance(estimate) ** 0.5)
            estimate += weight * change
        error = first.variance if self._uncertainty else None
        del first
        if self._is_convolutional and any(axis == "T" for axis, _ in plane.adjacent.steps):
            change, added = yield from on_the_pool(
                partial(brief_change, noisy, estimate, plane.noise), 1
            )
            estimate += change
            error = None if error is None else error + added
            del change, added
        residual, powers = yield from part_of(conclude(plane, noisy, estimate), STAGE, 1, 1)
        std = None if error is None else np.sqrt(error) * np.float32(plane.unit)
        return _Solved(residual, std, weigh_evidence(powers), weight > 0)

    def _non_local_weight(
        self, plane: NoisyPlane, first: PlaneEstimate, estimate: _Floats
    ) -> float:
        if not self._geometry.group:
            return 0.0
        weight = _BLIND_SPOT_GROUP_WEIGHT
        if self._is_convolutional and first.variance is not None:
            weight = repetitiveness(estimate, first.variance, plane.noise)
        return weight * (_GROUP_WEIGHT_IN_STACKS if first.used_adjacent_planes else 1)

    def _finish(self, own: NormalisedPlane, solved: _Solved) -> DenoisedPlane:
        readout, std = own.readout, None
        image = readout.minus(solved.residual, own.model, self._keep_defects)
        if self._uncertainty and solved.std is not None:
            std = np.where(readout.missing, np.float32(np.nan), readout.on_raw_grid(solved.std))
        missing, defects = (int(mask.sum()) for mask in (readout.missing, readout.defects))
        report = replace(
            self.report(),
            planes=int(missing < image.size),
            non_local_planes=int(solved.is_non_local),
            missing=missing,
            defects=defects,
            defect_share=defects / max(image.size - missing, 1),
            **asdict(solved.evidence),
        )
        return DenoisedPlane(image, std, report)

    def _first_pass(self, plane: NoisyPlane) -> Job[PlaneEstimate]:
        while True:
            solver, setbacks = self._solver, self._setbacks
            try:
                return (yield from solver.estimate(plane, self._uncertainty))
            except RuntimeError as error:
                if solver.device == CPU:
                    raise
                # Several planes are under way, and the first to fail has acted for them all.
                with self._falling_back:
                    if setbacks == self._setbacks:
                        self._fall_back(solver, error)
                        self._setbacks += 1

    def _fall_back(self, solver: Solver, error: RuntimeError) -> None:
        if is_out_of_memory(error) and solver.use_less_memory():
            self._incidents = [
                f"The {solver.device.type} device ran out of memory, so smaller tiles were used."
            ]
        else:
            self._solver = self._solver_on(CPU, "float32")
            self._incidents = [takeover_note(solver.device, error)]
