"""The denoising widgets' jobs. They import torch in the worker, so that a widget opens quickly."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_nlbayes.batch.files import Files, list_images, read_stacks
from napari_nlbayes.batch.outcomes import Outcome
from napari_nlbayes.denoising.run.view import View
from napari_nlbayes.io.detection import images_in
from napari_nlbayes.io.read import read
from napari_nlbayes.io.write import check_free
from napari_nlbayes.jobs import Job, Progress, finish, in_background, part_of, result_of
from napari_nlbayes.lazy import is_lazy
from napari_nlbayes.plugin.common.loading import load_denoising
from napari_nlbayes.plugin.denoise.options import Chosen
from napari_nlbayes.plugin.denoise.priors import TRAIN, PriorChoice
from napari_nlbayes.plugin.layers.regions import Marks
from napari_nlbayes.plugin.layers.stacks import Picked
from napari_nlbayes.stack import Stack

if TYPE_CHECKING:
    from napari_nlbayes.denoising.api import Denoised
    from napari_nlbayes.denoising.check import Check
    from napari_nlbayes.denoising.priors.prior import Prior
    from napari_nlbayes.denoising.run.plan import DenoiseSettings
    from napari_nlbayes.denoising.run.preview import Previewer
    from napari_nlbayes.denoising.settings import TrainingSettings


def denoise(
    images: Sequence[Picked], prior: PriorChoice, chosen: Chosen, uncertainty: bool
) -> "Job[list[Denoised | None]]":
    """Return a result for each layer, or None for a blank one beside others.

    A lazy stack of several planes is denoised on demand, and any other into memory.
    """
    loaded, settings = yield from _load(prior, chosen)
    from napari_nlbayes.denoising.api import denoise_job, lazy_job
    from napari_nlbayes.denoising.noise.fit import NoNoiseError
    from napari_nlbayes.denoising.training.job import train_job

    if settings.trains:
        loaded = yield from train_job([image.stack for image in images], settings.training())
    settings = replace(settings, uncertainty=uncertainty)
    stacks = [stack for image in images for stack in image.channels]
    results: list[Denoised | None] = []
    for number, stack in enumerate(stacks):
        on_demand = is_lazy(stack.data) and len(stack.axes.replace("S", "")) > 2
        job = (lazy_job if on_demand else denoise_job)(stack, loaded, settings)
        span = number / len(stacks), (number + 1) / len(stacks)
        try:
            results.append((yield from part_of(job, "Denoising", *span)))
        except NoNoiseError:
            results.append(None)
            if len(results) == len(stacks) and not any(results):
                raise
    return results


def denoise_to(
    target: Path, keep_type: bool, image: Picked, prior: PriorChoice, chosen: Chosen
) -> "Job[list[Denoised | None]]":
    """Denoise into a file that the user has agreed to replace, and open it as one layer each."""
    check_free(target, image.stack.files, overwrite=True)
    loaded, settings = yield from _load(prior, chosen)
    from napari_nlbayes.batch.streaming import denoise_to_file
    from napari_nlbayes.denoising.api import Denoised
    from napari_nlbayes.denoising.run.plan import on_this_computer, plan_job

    plan = yield from plan_job(image.stack, loaded, on_this_computer(settings))
    notes = yield from denoise_to_file(plan, target, keep_type)
    saved = read(target)[0]
    pairs = [(plan, saved)]
    if len(image.layers) > 1:
        pairs = list(zip(plan.split_channels(), saved.split_channels(), strict=True))
    return [
        Denoised(own.result(stack.data, notes=notes), None, own) if any(own.noise) else None
        for own, stack in pairs
    ]


def preview(
    views: Sequence[tuple[Stack, View]],
    previewers: "dict[Stack, Future[Previewer | None]]",
    prior: PriorChoice,
    chosen: Chosen,
) -> Job[None]:
    """Preview each view. `previewers` outlast the job, so that panning restarts no noise fit."""
    loaded, settings = yield from _load(None if prior is TRAIN else prior, chosen)
    from napari_nlbayes.denoising.noise.fit import NoNoiseError
    from napari_nlbayes.denoising.run.plan import on_this_computer, plan_job
    from napari_nlbayes.denoising.run.preview import Previewer, preview_job

    def prepare(stack: Stack) -> Previewer | None:
        with suppress(NoNoiseError):
            return Previewer(finish(plan_job(stack, loaded, on_this_computer(settings))))
        return None

    def previewer_for(stack: Stack) -> Job[Previewer | None]:
        if stack not in previewers:
            previewers[stack] = in_background(partial(prepare, stack))
        return (yield from result_of(previewers[stack], Progress("Measuring the noise")))

    yield from preview_job([(previewer_for(stack), view) for stack, view in views])


def check(results: "Sequence[Denoised]") -> "Job[list[Check]]":
    from napari_nlbayes.denoising.check import check_job

    checks = []
    for result in results:
        checks.append((yield from check_job(result)))
    return checks


def measure(result: "Denoised", marks: Marks) -> Job[Any]:
    from napari_nlbayes.denoising.regions import Regions, measure_job, regions_of

    regions = Regions(
        lambda index: [part for labels in marks.in_plane(index) for part in regions_of(labels)],
        marks.spans_depth,
    )
    return measure_job(result, regions)


@dataclass(frozen=True)
class FolderRequest:
    images: Path
    results: Path
    axes: str | None
    kind: str
    is_series: bool
    keep_type: bool
    overwrite: bool


def denoise_folder(
    request: FolderRequest, prior: PriorChoice, chosen: Chosen
) -> Job[list[Outcome]]:
    inputs = [request.images] if request.is_series else list_images([request.images])
    files = Files(inputs, request.results, request.axes, request.overwrite)
    loaded, settings = yield from _load(prior, chosen)
    from napari_nlbayes.batch.denoise import Batch, denoise_files

    return (
        yield from denoise_files(Batch(files, loaded, settings, request.kind, request.keep_type))
    )


@dataclass(frozen=True)
class TrainingRequest:
    """Layers, or a folder of images, and how to train on them."""

    images: Sequence[Picked] | Path
    axes: str | None
    preset: str
    patch: int
    neighbours: int
    chosen: Chosen

    def stacks(self) -> Iterable[Stack]:
        if isinstance(self.images, Path):
            return read_stacks(images_in(self.images), self.axes)
        return [image.stack for image in self.images]


def train(request: TrainingRequest) -> "Job[Prior]":
    settings = yield from _training_settings(request)
    from napari_nlbayes.denoising.training.job import train_job

    return (yield from train_job(request.stacks(), settings))


def time_training(request: TrainingRequest) -> Job[tuple[int, float]]:
    """Return the steps and the seconds that one of the paper's networks will take."""
    settings = yield from _training_settings(request)
    from napari_nlbayes.denoising.training.paper import forecast_job

    return (yield from forecast_job(request.stacks(), settings))


def _training_settings(request: TrainingRequest) -> "Job[TrainingSettings]":
    _, settings = yield from _load(TRAIN, request.chosen)
    return settings.training().with_preset(request.preset, request.patch, request.neighbours)


def _load(prior: PriorChoice, chosen: Chosen) -> "Job[tuple[Prior | None, DenoiseSettings]]":
    yield from load_denoising()
    from napari_nlbayes.denoising.priors.prior import load_prior
    from napari_nlbayes.denoising.run.plan import DenoiseSettings

    settings = DenoiseSettings(noise=chosen.noise, device=chosen.device, seed=chosen.seed)
    if isinstance(prior, str):
        return None, replace(settings, train=True, training_steps=chosen.steps)
    return load_prior(prior) if isinstance(prior, Path) else prior, settings
