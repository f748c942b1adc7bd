"""All that is settled for a whole stack before any plane is denoised.

Planes then depend on nothing but the plan, so their order and their grouping change no result.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.denoising.hardware import choose_device
from napari_nlbayes.denoising.inference.movie.prior import Block
from napari_nlbayes.denoising.inference.plane import BLOCK_STAGE, PlaneDenoiser, PlaneTask
from napari_nlbayes.denoising.noise.channels import FittedStack, NoisyStack
from napari_nlbayes.denoising.pairing import fingerprints
from napari_nlbayes.denoising.patches.planes import PlaneReader
from napari_nlbayes.denoising.priors.prior import Prior, bundled_prior, load_prior
from napari_nlbayes.denoising.run.blocks import BlockFitter, BlockId, Blocks
from napari_nlbayes.denoising.run.motion import MOTION_STAGE, Motion
from napari_nlbayes.denoising.series import Series, shift_of
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.denoising.training.job import train_job
from napari_nlbayes.stack import PlaneIndex, Stack

# The stages of a movie that come before its planes, and take long enough to be shown.
MOVIE_STAGES = MOTION_STAGE, BLOCK_STAGE
# Fewer frames than this add little to the four adjacent planes.
_MIN_FRAMES = 5
_MIN_SIDE = 8


def prior_job(
    settings: DenoiseSettings, images: Iterable[NoisyStack], skip_bad: bool = False
) -> Job[Prior]:
    """Settle a run's prior: one trained on its images, the one given, or the bundled one."""
    # Every run starts here, so a device that is absent is refused before any long work.
    choose_device(settings.device)
    if training := settings.training:
        return (yield from train_job(images, training, skip_bad=skip_bad))
    if isinstance(settings.prior, Path):
        return load_prior(settings.prior)
    return settings.prior or bundled_prior()


@dataclass(frozen=True, eq=False)
class Plan:
    """`motion` is None unless the stack is a movie. Plans for single channels of one share it."""

    image: FittedStack
    prior: Prior
    settings: DenoiseSettings
    motion: Motion | None

    @classmethod
    def of(cls, image: FittedStack, prior: Prior, settings: DenoiseSettings) -> "Plan":
        image, series = image.corrected(vars(settings)), Series.of(image.stack)
        is_stabilised = settings.stabilise and series.length > 1
        is_measured = is_stabilised or _has_movie_prior(image, prior, settings, series)
        return cls(image, prior, settings, Motion(image, series) if is_measured else None)

    def cropped(
        self, box: tuple[slice, slice], read: Callable[[PlaneIndex], NDArray[Any]]
    ) -> "Plan":
        """Return a plan for a part of each plane, which leaves the frames where they are."""
        image, settings = self.image.cropped(box, read), replace(self.settings, stabilise=False)
        part = Plan(image, self.prior, settings, self.motion and Motion(image, self.motion.series))
        vars(part)["denoiser"] = self.denoiser
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process has its own devices, and reads its own planes.
        return Plan, (self.image, self.prior, self.settings, self.motion)

    @property
    def stack(self) -> Stack:
        return self.image.stack

    def planes(self) -> list[PlaneIndex]:
        """List the planes channel by channel, so that few need be kept for those beside them."""
        return sorted(self.stack.planes(), key=self.stack.channel_of)

    @cached_property
    def denoiser(self) -> PlaneDenoiser:
        return PlaneDenoiser(self.prior, self.settings)

    @cached_property
    def fingerprints(self) -> list[str]:
        return fingerprints(self.stack)

    def task_job(self, index: PlaneIndex, fit: BlockFitter | None = None) -> Job[PlaneTask]:
        """Read what one plane needs. `fit` makes the blocks of a movie, if not this computer."""
        shift = None
        if self.settings.stabilise and self.motion:
            shift = shift_of((yield from self.motion.job()), self.stack, index)
        if (noise := self.image.at(index)) is None:
            return PlaneTask(self.stack.read_plane(index), shift=shift)
        movie_prior = None
        if self.blocks:
            movie_prior = yield from self.blocks.prior_job(
                index, fit or self._fit_here, self.settings.uncertainty
            )
        return PlaneTask(*self._reader.read(index, noise), movie_prior, shift)

    def _fit_here(self, name: BlockId) -> Job[Block]:
        assert self.blocks is not None
        return (yield from self.denoiser.block_job((yield from self.blocks.task_job(name))))

    @cached_property
    def blocks(self) -> Blocks | None:
        motion = self.motion
        if motion and _has_movie_prior(self.image, self.prior, self.settings, motion.series):
            return Blocks(self.image, motion)
        return None

    @cached_property
    def _reader(self) -> PlaneReader:
        are_used = self.settings.adjacent_planes and self.prior.model.uses_adjacent_planes
        reach = self.prior.geometry.adjacent_planes if are_used else 0
        return PlaneReader(self.stack, reach, self.blocks.examination if self.blocks else None)


def _has_movie_prior(
    image: FittedStack, prior: Prior, settings: DenoiseSettings, series: Series
) -> bool:
    # Slices whose gain differs are not in the same units.
    is_ramped = series.axis == "Z" and any(noise and noise.by_slice for noise in image.noise)
    is_allowed = settings.adjacent_planes and prior.model.is_convolutional
    is_large = series.length >= _MIN_FRAMES and min(image.stack.plane_shape) >= _MIN_SIDE
    return is_allowed and is_large and not is_ramped


def plan_job(stack: Stack, settings: DenoiseSettings) -> Job[Plan]:
    """Plan a run on one stack."""
    image = NoisyStack(stack, settings.noise)
    prior = yield from prior_job(settings, [image])
    return Plan.of((yield from image.fit_job()), prior, settings)
