"""Denoising a whole stack: a noise fit for each channel, then every plane."""

import os
import warnings
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes import __version__
from napari_nlbayes.denoising.channels import KnownNoise, fit_channel, known_models
from napari_nlbayes.denoising.dense import PlaneDenoiser
from napari_nlbayes.denoising.devices import choose_device
from napari_nlbayes.denoising.noise import NoiseModel
from napari_nlbayes.denoising.noise_fit import NoNoiseError
from napari_nlbayes.denoising.prior import Prior, load_prior
from napari_nlbayes.denoising.training import TrainingSettings, train_job
from napari_nlbayes.denoising.window import NoisyPlane
from napari_nlbayes.progress import Job, Progress, finish
from napari_nlbayes.stack import Stack

_NOTABLE_SATURATION = 0.01


@dataclass(frozen=True)
class DenoiseSettings:
    """How to denoise. `denoise` describes the fields."""

    uncertainty: bool = False
    noise: KnownNoise = None
    device: str = "auto"
    seed: int = 0
    training_steps: int | None = None

    def training(self) -> TrainingSettings:
        """Return the settings for a prior that is trained on the spot."""
        return TrainingSettings(self.training_steps, self.seed, self.device, self.noise)


@dataclass(frozen=True, eq=False)
class Denoised:
    """The result of `denoise`.

    Attributes
    ----------
    image
        float32, in the input's shape and units.
    std
        The posterior standard deviation of each pixel, if it was asked for.
    noise
        The model used for each channel, in the array's order; None for a constant channel.
    prior
        The prior that was given or trained.
    notes
        What the user should know about this run, in plain sentences.
    record
        The version, settings, prior and noise fit, as plain JSON types.
    """

    image: NDArray[np.float32] = field(repr=False)
    std: NDArray[np.float32] | None = field(repr=False)
    noise: tuple[NoiseModel | None, ...]
    prior: Prior = field(repr=False)
    notes: tuple[str, ...]
    record: dict[str, Any] = field(repr=False)


def denoise(
    image: Any,
    axes: str | None = None,
    prior: Prior | str | os.PathLike[str] | None = None,
    uncertainty: bool = False,
    *,
    noise: KnownNoise = None,
    device: str = "auto",
    seed: int = 0,
    training_steps: int | None = None,
) -> Denoised:
    """Remove Poisson-Gaussian noise from raw microscope data, plane by plane.

    The cost is linear in the number of pixels. Each of the result's notes is also issued as a
    warning.

    Parameters
    ----------
    image
        An array of any real type, or a `Stack`. NaN and infinite pixels stay as they are.
    axes
        One letter a dimension, from T, Z, C, Y, X, S (RGB samples) and N (unrelated images).
        Noise is fitted separately along C, S and N. Optional for a 2-D array or a `Stack`.
    prior
        A prior or the path of one. By default, one is trained on `image`.
    uncertainty
        Also return the mean posterior standard deviation of the patches over each pixel.
    noise
        The detector's noise, if known: one model, or one for each channel. A variance that is
        too low leaves noise behind, and one that is too high smooths detail.
    device
        "auto", "cpu", "cuda" or "mps".
    seed, training_steps
        For the prior that is trained when none is given.

    Raises
    ------
    ValueError
        If the input is not an image with these axes, or holds no noise.
    """
    stack = Stack.of(image, axes)
    if prior is not None and not isinstance(prior, Prior):
        prior = load_prior(prior)
    settings = DenoiseSettings(uncertainty, noise, device, seed, training_steps)
    result = finish(denoise_job(stack, prior, settings))
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def denoise_job(stack: Stack, prior: Prior | None, settings: DenoiseSettings) -> Job[Denoised]:
    """Denoise tile by tile, first training a prior if there is none."""
    device = choose_device(settings.device)
    # Before the long work, so that a result too large for memory is refused at once.
    image = np.empty(stack.shape, np.float32)
    std = np.zeros(stack.shape, np.float32) if settings.uncertainty else None
    models = yield from _channel_models(stack, settings.noise)
    notes = _noise_notes(models)
    if prior is None:
        prior = yield from train_job([stack], settings.training())
        notes += prior.provenance["notes"]

    planes = [(i, m) for group, m in zip(stack.channels(), models, strict=True) for i in group]
    planes += [(index, None) for index in stack.planes() if stack.is_alpha(index)]
    missing = 0
    with closing(PlaneDenoiser.on(device, prior)) as denoiser:
        for done, (index, model) in enumerate(planes):
            yield Progress("Denoising", done / len(planes))
            image[index] = pixels = stack.read_plane(index)
            if model is None:
                continue
            plane = NoisyPlane(pixels, model)
            means = yield from denoiser.average(plane, settings.uncertainty, done, len(planes))
            _conserve_light(means[0], plane)
            means[0] *= model.unit
            image[index] -= means[0]
            if std is not None:
                std[index] = np.where(plane.finite, np.sqrt(means[1].clip(0)) * model.unit, np.nan)
            missing += plane.finite.size - int(plane.finite.sum())
    if missing:
        notes.append(f"NaN or infinite pixels were left as they are: {missing} in all.")
    notes += denoiser.notes
    record = {
        "version": __version__,
        "axes": stack.axes,
        "device": denoiser.backend.device.type,
        "noise_source": "fitted" if settings.noise is None else "given",
        "noise": [model and asdict(model) for model in models],
        "prior": prior.summary(),
        "notes": notes,
    }
    return Denoised(image, std, tuple(models), prior, tuple(notes), record)


def _conserve_light(removed: NDArray[np.float32], plane: NoisyPlane) -> None:
    """Make the removed noise sum to zero, as a prior from other data may be biased.

    Each pixel gives back in proportion to its variance, so dark areas stay as they are.
    """
    noise = plane.noise.normalised()
    restored = plane.noise.normalise(plane.pixels) - removed
    variance = (noise.slope * restored.clip(0) + noise.dark) * plane.finite
    if total := float(variance.sum(dtype=np.float64)):
        removed -= variance * (float(removed.sum(where=plane.finite, dtype=np.float64)) / total)


def _channel_models(stack: Stack, noise: KnownNoise) -> Job[list[NoiseModel | None]]:
    channels = stack.channels()
    models = known_models(noise, len(channels))
    for number, channel in enumerate(channels):
        try:
            models[number] = models[number] or (yield from fit_channel(stack, channel))
        except NoNoiseError:
            if number == len(channels) - 1 and not any(models):
                raise
    return models


def _noise_notes(models: list[NoiseModel | None]) -> list[str]:
    notes = []
    if blank := models.count(None):
        notes.append(f"Channels with no noise to measure were left as they are: {blank} in all.")
    saturated = max(model.clipped_high for model in models if model)
    if saturated >= _NOTABLE_SATURATION:
        notes.append(
            f"{saturated:.0%} of a channel's pixels are saturated; "
            "their true brightness cannot be recovered."
        )
    return notes
