"""All that is settled for a whole stack before any plane is denoised.

Planes then depend on nothing but the plan, so their order and their grouping change no result.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.denoising import hardware as devices
from napari_nlbayes.denoising.inference.plane import PlaneTask
from napari_nlbayes.denoising.inference.tiling import PlaneDenoiser
from napari_nlbayes.denoising.noise.channels import (
    ChannelNoise,
    KnownNoise,
    fit_channel,
    known_models,
)
from napari_nlbayes.denoising.noise.fit import NoNoiseError
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.patches.adjacent import read_with_adjacent
from napari_nlbayes.denoising.priors.prior import Prior, bundled_prior
from napari_nlbayes.denoising.settings import TrainingSettings
from napari_nlbayes.denoising.training.job import train_job
from napari_nlbayes.jobs import Job
from napari_nlbayes.stack import PlaneCache, PlaneIndex, Stack

NOTABLE_SATURATION = 0.01


@dataclass(frozen=True)
class DenoiseSettings:
    """How to denoise. `denoise` describes the fields."""

    uncertainty: bool = False
    noise: KnownNoise = None
    device: str = "auto"
    seed: int = 0
    training_steps: int | None = None
    train: bool = False
    precision: str = "auto"

    @property
    def trains(self) -> bool:
        """Whether a run that is given no prior trains one, instead of taking the bundled one."""
        return self.train or self.training_steps is not None

    def training(self) -> TrainingSettings:
        """Return the settings for a prior that is trained on the spot."""
        return TrainingSettings(self.training_steps, self.seed, self.device, self.noise)


@dataclass(frozen=True, eq=False)
class Plan:
    """A stack with its prior and its noise. A channel with no noise has None."""

    stack: Stack
    prior: Prior
    settings: DenoiseSettings
    noise: tuple[ChannelNoise | None, ...]
    notes: tuple[str, ...]

    @property
    def models(self) -> tuple[NoiseModel | None, ...]:
        return tuple(channel.overall if channel else None for channel in self.noise)

    def model(self, index: PlaneIndex) -> NoiseModel | None:
        stack = self.stack
        channel = None if stack.is_alpha(index) else self.noise[stack.channel_of(index)]
        return channel.at(stack, index) if channel else None

    def split_channels(self) -> list["Plan"]:
        """Return a plan for each entry along C."""
        places = [self.stack.position(channel[0], "C") for channel in self.stack.channels()]
        pairs = list(zip(places, self.noise, strict=True))
        return [
            replace(self, stack=stack, noise=tuple(own for place, own in pairs if place == number))
            for number, stack in enumerate(self.stack.split_channels())
        ]

    def denoiser(self) -> PlaneDenoiser:
        return PlaneDenoiser.on(self.settings.device, self.prior, self.settings.precision)

    def task(self, index: PlaneIndex) -> PlaneTask:
        """Read what one plane needs."""
        model = self.model(index)
        reach = self.prior.geometry.adjacent_planes if model and self.prior.stack_network else 0
        pixels, adjacent = read_with_adjacent(self._reader, index, reach)
        return PlaneTask(pixels, model, self.settings.uncertainty, adjacent)

    @cached_property
    def _reader(self) -> PlaneCache:
        return PlaneCache(self.stack)

    def result(self, pixels: Any, **outcome: Any) -> Stack:
        """Return denoised pixels with the input's calibration and the record of the run."""
        record = {
            "version": __version__,
            "axes": self.stack.axes,
            "device": self.settings.device,
            "precision": self.settings.precision if self.prior.is_compact else "float32",
            "noise_source": "fitted" if self.settings.noise is None else "given",
            "noise": [model and model.summary() for model in self.models],
            "noise_by_slice": [
                [model.summary() for model in channel.by_slice] if channel else []
                for channel in self.noise
            ],
            "prior": self.prior.summary(),
            "notes": list(self.notes),
        }
        return replace(self.stack, data=pixels, record=record | outcome)


def plan_job(stack: Stack, prior: Prior | None, settings: DenoiseSettings) -> Job[Plan]:
    """Fit each channel's noise, and settle the prior."""
    channels = stack.channels()
    noise = known_models(settings.noise, len(channels))
    for number, channel in enumerate(channels):
        try:
            noise[number] = noise[number] or (yield from fit_channel(stack, channel))
        except NoNoiseError:
            if number == len(channels) - 1 and not any(noise):
                raise
    notes = _noise_notes(noise)
    if prior is None and settings.trains:
        prior = yield from train_job([stack], settings.training())
        notes += prior.provenance["notes"]
    prior = prior or bundled_prior()
    if settings.noise is not None:
        prior = prior.for_known_noise()
    return Plan(stack, prior, settings, tuple(noise), tuple(notes))


def on_this_computer(settings: DenoiseSettings) -> DenoiseSettings:
    """Replace "auto" by what it stands for here, and refuse a device that is absent."""
    device, dtype = (
        devices.choose_device(settings.device),
        devices.choose_precision(settings.precision),
    )
    precision = str(dtype).removeprefix("torch.") if device == devices.CPU else "float32"
    return replace(settings, device=str(device), precision=precision)


def _noise_notes(noise: list[ChannelNoise | None]) -> list[str]:
    notes, fitted = [], [channel for channel in noise if channel]
    if blank := len(noise) - len(fitted):
        notes.append(f"Channels with no noise to measure were left as they are: {blank} in all.")
    saturated = max(channel.overall.clipped_high for channel in fitted)
    if saturated >= NOTABLE_SATURATION:
        notes.append(
            f"{saturated:.0%} of a channel's pixels are saturated; "
            "their true brightness cannot be recovered."
        )
    return notes
