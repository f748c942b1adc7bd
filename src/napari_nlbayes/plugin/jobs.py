"""The widgets' jobs. They import torch and numba in the worker, so that a widget opens quickly."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.plugin.options import Chosen
from napari_nlbayes.progress import Job, as_job
from napari_nlbayes.stack import Stack

if TYPE_CHECKING:
    from napari_nlbayes.denoising.pipeline import Denoised
    from napari_nlbayes.denoising.prior import Prior
    from napari_nlbayes.fibres.bundle import Bundle
    from napari_nlbayes.fibres.frames import Restored


def denoise(stack: Stack, prior: "Prior | Path | None", chosen: Chosen) -> "Job[Denoised]":
    yield from _import("denoising.pipeline")
    from napari_nlbayes.denoising.pipeline import DenoiseSettings, denoise_job
    from napari_nlbayes.denoising.prior import load_prior

    settings = DenoiseSettings(
        noise=chosen.noise, device=chosen.device, seed=chosen.seed, training_steps=chosen.steps
    )
    loaded = load_prior(prior) if isinstance(prior, Path) else prior
    return (yield from denoise_job(stack, loaded, settings))


def train(images: list[Stack] | Path, axes: str | None, chosen: Chosen) -> "Job[Prior]":
    """Train on stacks, or on the files in a folder."""
    yield from _import("denoising.pipeline")
    from napari_nlbayes.batch.files import read_stacks
    from napari_nlbayes.denoising.training import TrainingSettings, train_job
    from napari_nlbayes.io import images_in

    stacks = read_stacks(images_in(images), axes) if isinstance(images, Path) else images
    settings = TrainingSettings(chosen.steps, chosen.seed, chosen.device, chosen.noise)
    return (yield from train_job(stacks, settings))


@dataclass(frozen=True)
class Probe:
    """What a bundle is calibrated from. `image` is a flat field, or else the frames."""

    image: Stack
    is_flat: bool
    dark: Stack | None
    centres: NDArray[np.float64] | None


def calibrate(probe: Probe | Path) -> "Job[Bundle]":
    yield from _import("fibres.frames")
    from napari_nlbayes.fibres.bundle import calibrate_bundle, load_bundle

    def make_bundle() -> "Bundle":
        if isinstance(probe, Path):
            return load_bundle(probe)
        return calibrate_bundle(probe.image, probe.dark, probe.centres, is_flat=probe.is_flat)

    return (yield from as_job(make_bundle, "Calibrating the bundle"))


def find_outliers(frames: Stack, probe: Probe | Path, settings: FrameSettings) -> "Job[Restored]":
    bundle = yield from calibrate(probe)
    from napari_nlbayes.fibres.frames import restore_job

    return (yield from restore_job(frames, bundle, settings))


def _import(module: str) -> Job[object]:
    return as_job(lambda: import_module(f"napari_nlbayes.{module}"), "Loading")
