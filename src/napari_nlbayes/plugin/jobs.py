"""The widgets' jobs. They import torch in the worker, so that opening a widget is quick."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from napari_nlbayes.plugin.options import Chosen
from napari_nlbayes.progress import Job, as_job
from napari_nlbayes.stack import Stack

if TYPE_CHECKING:
    from napari_nlbayes.denoising.pipeline import Denoised
    from napari_nlbayes.denoising.prior import Prior


def denoise(stack: Stack, prior: "Prior | Path | None", chosen: Chosen) -> "Job[Denoised]":
    yield from _import_core()
    from napari_nlbayes.denoising.pipeline import DenoiseSettings, denoise_job
    from napari_nlbayes.denoising.prior import load_prior

    settings = DenoiseSettings(
        noise=chosen.noise, device=chosen.device, seed=chosen.seed, training_steps=chosen.steps
    )
    loaded = load_prior(prior) if isinstance(prior, Path) else prior
    return (yield from denoise_job(stack, loaded, settings))


def train(images: list[Stack] | Path, axes: str | None, chosen: Chosen) -> "Job[Prior]":
    """Train on stacks, or on the files in a folder."""
    yield from _import_core()
    from napari_nlbayes.batch import read_stacks
    from napari_nlbayes.denoising.training import TrainingSettings, train_job
    from napari_nlbayes.io import images_in

    stacks = read_stacks(images_in(images), axes) if isinstance(images, Path) else images
    settings = TrainingSettings(chosen.steps, chosen.seed, chosen.device, chosen.noise)
    return (yield from train_job(stacks, settings))


def _import_core() -> Job[object]:
    return as_job(lambda: import_module("napari_nlbayes.batch"), "Loading")
