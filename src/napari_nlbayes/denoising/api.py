"""Denoising a whole stack, at once or lazily."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from napari_nlbayes.denoising.inference.plane import DenoisedPlane
from napari_nlbayes.denoising.noise.channels import KnownNoise
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.priors.prior import Prior, load_prior
from napari_nlbayes.denoising.run.executor import run_here
from napari_nlbayes.denoising.run.lazy import OnDemand
from napari_nlbayes.denoising.run.plan import DenoiseSettings, Plan, on_this_computer, plan_job
from napari_nlbayes.jobs import Job, finish
from napari_nlbayes.stack import PlaneIndex, Stack


@dataclass(frozen=True, eq=False)
class Denoised:
    """The result of `denoise`.

    Attributes
    ----------
    stack
        The image with the input's calibration and the record, ready for `write`.
    std
        The posterior standard deviation of each pixel, if it was asked for.
    plan, on_demand
        The input with its noise and prior, and what computes the planes of a lazy result.
    """

    stack: Stack = field(repr=False)
    std: Any = field(repr=False)
    plan: Plan = field(repr=False)
    on_demand: OnDemand | None = field(default=None, repr=False)

    @property
    def image(self) -> Any:
        """float32, in the input's shape and units."""
        return self.stack.data

    @property
    def noise(self) -> tuple[NoiseModel | None, ...]:
        """The model of each channel, in the array's order; None for a constant channel."""
        return self.plan.models

    @property
    def prior(self) -> Prior:
        return self.plan.prior

    @property
    def record(self) -> Mapping[str, Any]:
        """The version, settings, prior and noise fit, as plain JSON types."""
        return self.stack.record

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about this run, in plain sentences."""
        return tuple(self.record["notes"])


def denoise(
    image: Any,
    axes: str | None = None,
    prior: Prior | str | os.PathLike[str] | None = None,
    uncertainty: bool = False,
    *,
    noise: KnownNoise = None,
    device: str = "auto",
    precision: str = "auto",
    train: bool = False,
    seed: int = 0,
    training_steps: int | None = None,
    lazy: bool = False,
) -> Denoised:
    """Remove Poisson-Gaussian noise from raw microscope data.

    Adjacent slices and time points inform each plane where they help. The cost is linear in the
    number of pixels. Each of the result's notes is also issued as a warning.

    Parameters
    ----------
    image
        An array of any real type, or a `Stack`. NaN and infinite pixels stay as they are.
    axes
        One letter a dimension, from T, Z, C, Y, X, S (RGB samples) and N (unrelated images).
        Noise is fitted separately along C, S and N. Optional for a 2-D array or a `Stack`.
    prior
        A prior or the path of one. By default, the bundled one.
    uncertainty
        Also return the posterior standard deviation of each pixel. For the error of a region's
        mean, use `measure_regions`.
    noise
        The detector's noise, if known: one model, or one for each channel. A variance that is
        too low leaves noise behind, and one that is too high smooths detail.
    device
        "auto", "cpu", "cuda" or "mps".
    precision
        Of the network on the CPU: "float32", "bfloat16", or "auto" for the faster of them here.
    train, seed, training_steps
        With no `prior`, first adapt the bundled one to `image`. Giving `training_steps` does too.
    lazy
        Return dask arrays, whose planes are denoised when they are used. `write` then streams
        a result of any size to disk.

    Raises
    ------
    InputError
        If the input is not an image with these axes, or holds no noise.
    """
    stack = Stack.of(image, axes)
    if prior is not None and not isinstance(prior, Prior):
        prior = load_prior(prior)
    settings = DenoiseSettings(uncertainty, noise, device, seed, training_steps, train, precision)
    result = finish((lazy_job if lazy else denoise_job)(stack, prior, settings))
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def denoise_job(stack: Stack, prior: Prior | None, settings: DenoiseSettings) -> Job[Denoised]:
    """Denoise into memory."""
    # Before the long work, so that a result too large for memory is refused at once.
    image = np.empty(stack.shape, np.float32)
    std = np.empty(stack.shape, np.float32) if settings.uncertainty else None

    outcome: dict[str, Any] = {}

    def keep(index: PlaneIndex, plane: DenoisedPlane) -> None:
        image[index], outcome["device"] = plane.image, plane.device or outcome.get("device")
        if std is not None:
            std[index] = plane.std

    plan = yield from plan_job(stack, prior, on_this_computer(settings))
    notes = yield from run_here(plan, list(stack.planes()), 0, keep)
    return Denoised(plan.result(image, notes=[*plan.notes, *notes], **outcome), std, plan)


def lazy_job(stack: Stack, prior: Prior | None, settings: DenoiseSettings) -> Job[Denoised]:
    plan = yield from plan_job(stack, prior, on_this_computer(settings))
    planes = OnDemand(plan)
    std = planes.array("std") if settings.uncertainty else None
    return Denoised(plan.result(planes.array("image")), std, plan, planes)
