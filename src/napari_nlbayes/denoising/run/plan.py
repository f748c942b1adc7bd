"""All that is settled for a whole stack before any plane is denoised.

Planes then depend on nothing but the plan, so their order and their grouping change no result.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.denoising.hardware import choose_device
from napari_nlbayes.denoising.inference.plane import PlaneDenoiser, PlaneTask
from napari_nlbayes.denoising.noise.channels import FittedStack, NoisyStack
from napari_nlbayes.denoising.pairing import fingerprints
from napari_nlbayes.denoising.patches.planes import PlaneReader
from napari_nlbayes.denoising.priors.prior import Prior, bundled_prior, load_prior
from napari_nlbayes.denoising.run.trial import ConfirmedStack
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.denoising.training.job import train_job
from napari_nlbayes.stack import PlaneIndex, Stack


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
    image: FittedStack
    prior: Prior
    settings: DenoiseSettings

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process has its own devices, and reads its own planes.
        return Plan, (self.image, self.prior, self.settings)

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

    def task(self, index: PlaneIndex) -> PlaneTask:
        """Read what one plane needs."""
        if (noise := self.image.at(index)) is None:
            return PlaneTask(self.stack.read_plane(index))
        return PlaneTask(*self._reader.read(index, noise))

    @cached_property
    def _reader(self) -> PlaneReader:
        are_used = self.settings.adjacent_planes and self.prior.model.uses_adjacent_planes
        return PlaneReader(self.stack, self.prior.geometry.adjacent_planes if are_used else 0)


def plan_job(stack: Stack, settings: DenoiseSettings) -> Job[Plan]:
    """Plan a run on one stack."""
    image = ConfirmedStack(stack, settings.noise)
    prior = yield from prior_job(settings, [image])
    return Plan((yield from image.fit_job()), prior, settings)
