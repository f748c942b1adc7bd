"""Denoising one plane: the patches' MAP, the non-local pass, error bars and conserving light."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job, finish, part_of, renamed
from napari_nlbayes.denoising.hardware import CPU, choose_device, is_out_of_memory, takeover_note
from napari_nlbayes.denoising.inference.conclusion import Conclusion, conclude
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.inference.light import RETURNED_NOISE
from napari_nlbayes.denoising.inference.movie.fit import fit_block
from napari_nlbayes.denoising.inference.movie.prior import Block, FramePrior
from napari_nlbayes.denoising.inference.repetition import repetitiveness
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.inference.signs import plane_report
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.planes import Adjacent, NormalisedPlane
from napari_nlbayes.denoising.priors.blending import shared_change
from napari_nlbayes.denoising.priors.convolutional.solver import ConvolutionalSolver
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.priors.solver import STAGE, PlaneEstimate, Solver, on_the_pool
from napari_nlbayes.denoising.series import placed_as_in_result
from napari_nlbayes.denoising.settings import DenoiseSettings

T = TypeVar("T")
_Floats = NDArray[np.float32]

BLOCK_STAGE = "Comparing the frames"

# A small frame of a movie is done in less time than it takes to pass its steps between threads.
_MAX_PIXELS_IN_ONE_STEP = 2**16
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
    """A plane and those beside it, or else bare pixels, which have no noise and pass through.

    Attributes
    ----------
    movie_prior
        Gives what the other frames say of it, if it is a frame of a movie.
    shift
        The displacement to undo in the result.
    """

    plane: NormalisedPlane | NDArray[Any]
    adjacent: Adjacent = ()
    movie_prior: Callable[[], FramePrior] | None = None
    shift: NDArray[np.float64] | None = None

    def loaded(self) -> "PlaneTask":
        """Return a task that holds no whole block, and so can be sent to another computer."""
        if self.movie_prior is None:
            return self
        return replace(self, movie_prior=partial(replace, self.movie_prior()))


@dataclass(frozen=True)
class BlockTask:
    """The frames of a block, to be read one by one, and their displacements."""

    read: Callable[[int], NormalisedPlane]
    shifts: NDArray[np.float64]

    def loaded(self) -> "BlockTask":
        """Return a task that holds its frames, and so can be sent to another computer."""
        planes = [self.read(frame) for frame in range(len(self.shifts))]
        return BlockTask(partial(_fresh_copy, planes), self.shifts)


def _fresh_copy(planes: Sequence[NormalisedPlane], frame: int) -> NormalisedPlane:
    """A plane keeps what is computed from it, which for a whole block would fill the memory."""
    return replace(planes[frame])


@dataclass(frozen=True)
class _Solved:
    """A normalised plane's conclusion, and the SD of its error."""

    conclusion: Conclusion
    std: _Floats | None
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
            image = placed_as_in_result(own.astype(np.float32), None, task.shift)
            std = np.where(np.isnan(image), image, 0) if self._uncertainty else None
            return DenoisedPlane(image, std, Report())
        if task.movie_prior and own.raw.size <= _MAX_PIXELS_IN_ONE_STEP:
            return (yield from on_the_pool(lambda: finish(self._denoise(own, task))))
        return (yield from self._denoise(own, task))

    def _denoise(self, own: NormalisedPlane, task: PlaneTask) -> Job[DenoisedPlane]:
        plane, movie = yield from on_the_pool(partial(self._prepare, own, task))
        if plane.measured.any():
            solved = yield from self._solve(plane, movie)
        else:
            solved = _Solved(Conclusion(np.zeros_like(plane.pixels)), np.zeros_like(plane.pixels))
        del plane, movie
        return (yield from on_the_pool(partial(self._finish, own, solved, task.shift), 1))

    def block_job(self, task: BlockTask) -> Job[Block]:
        """It takes a prior with a convolutional network, and uses that network alone."""

        def fit(solver: Solver) -> Job[Block]:
            network = solver.main_part()
            assert isinstance(network, ConvolutionalSolver)
            return fit_block(task.read, task.shifts, network)

        return renamed(self._on_what_works(fit), BLOCK_STAGE)

    def _prepare(
        self, own: NormalisedPlane, task: PlaneTask
    ) -> tuple[NoisyPlane, FramePrior | None]:
        if task.movie_prior is None:
            return NoisyPlane(own, self._geometry, task.adjacent), None
        movie = task.movie_prior()
        wanted = movie.weight < 1
        plane = NoisyPlane(own, self._geometry, task.adjacent if wanted.any() else ())
        plane.steady_detail, plane.steady_share = movie.steady_detail, movie.steady_share
        plane.wanted = wanted
        return plane, movie

    def _solve(self, plane: NoisyPlane, movie: FramePrior | None) -> Job[_Solved]:
        first, non_local = None, 0.0
        error: _Floats | None
        if movie and movie.weight.min() == 1:
            estimate, error = movie.estimate, movie.variance
        else:
            first_pass = self._on_what_works(
                lambda solver: solver.estimate(plane, self._uncertainty)
            )
            first = yield from part_of(first_pass, STAGE, 0, _FIRST_PASS_SHARE)
            estimate, error = plane.pixels - first.residual, first.variance
            if movie and error is not None:
                estimate, error = movie.blended_with(estimate, error)
        noisy = plane.pixels
        if plane.excess_variance is not None:
            # From here on, a noisier pixel stands for an ordinary one that says as much.
            noisy = estimate + (noisy - estimate) / (
                1 + plane.excess_variance / plane.noise.variance(estimate)
            )
        if first:
            non_local = yield from on_the_pool(
                partial(self._non_local_weight, plane, first, estimate), _FIRST_PASS_SHARE
            )
        del first
        if non_local:
            grouping = Grouping(noisy, estimate, plane.noise, self._geometry.group)
            second = yield from part_of(grouping.residual(), STAGE, _FIRST_PASS_SHARE, 1)
            change = noisy - second - estimate
            if self._is_convolutional:
                change = shared_change(change, plane.noise.variance(estimate) ** 0.5)
            if movie:
                change *= (1 - movie.weight) * (1 - movie.steady_share)
            estimate += non_local * change
        concluding = conclude(plane, noisy, estimate, 1 - movie.weight if movie else None)
        conclusion = yield from part_of(concluding, STAGE, 1, 1)
        std = None
        if self._uncertainty and error is not None:
            returned = conclusion.returned_noise + (RETURNED_NOISE if movie else 0)
            std = np.sqrt(error + returned * plane.noise.variance(estimate))
        return _Solved(conclusion, std, non_local > 0)

    def _non_local_weight(
        self, plane: NoisyPlane, first: PlaneEstimate, estimate: _Floats
    ) -> float:
        if not self._geometry.group:
            return 0.0
        weight = _BLIND_SPOT_GROUP_WEIGHT
        if self._is_convolutional and first.variance is not None:
            weight = repetitiveness(estimate, first.variance, plane.noise)
        return weight * (_GROUP_WEIGHT_IN_STACKS if first.used_adjacent_planes else 1)

    def _finish(
        self, own: NormalisedPlane, solved: _Solved, shift: NDArray[np.float64] | None
    ) -> DenoisedPlane:
        readout, noise, std = own.readout, own.noise, None
        image = readout.minus(solved.conclusion.residual, own.model, self._keep_defects)
        if self._uncertainty and solved.std is not None:
            std = noise.on_raw_grid(readout.in_grey_levels(solved.std, own.model))
            std = np.where(readout.missing, np.nan, std)
            std = placed_as_in_result(std, noise, shift, whole_pixels=True)
        if shift is not None or noise.undone_rows:
            placed = placed_as_in_result(np.where(readout.missing, np.nan, image), noise, shift)
            if shift is None:
                # Unless the frame was moved, missing pixels keep the values that they came with.
                placed = np.where(
                    np.isnan(placed), noise.lined_up(image, whole_pixels=True), placed
                )
            image = placed
        report = plane_report(readout, noise, solved.conclusion) + self.report()
        return DenoisedPlane(image, std, replace(report, non_local_planes=int(solved.is_non_local)))

    def _on_what_works(self, job: Callable[[Solver], Job[T]]) -> Job[T]:
        while True:
            solver, setbacks = self._solver, self._setbacks
            try:
                return (yield from job(solver))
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
