"""Denoising many files, carrying on past a bad one and skipping those that are done."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes.batch.files import Files, files_in, read_stacks
from napari_nlbayes.batch.outcomes import DENOISED, DONE_BEFORE, FAILED, Outcome
from napari_nlbayes.batch.streaming import denoise_to_file, job_id
from napari_nlbayes.batch.targets import for_scene, is_png, name_targets
from napari_nlbayes.denoising.noise.channels import ChannelNoise, NoisyStack
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.priors.solver import STAGE
from napari_nlbayes.denoising.run.cluster import cluster_at
from napari_nlbayes.denoising.run.executor import Computer, this_computer
from napari_nlbayes.denoising.run.plan import Plan, prior_job
from napari_nlbayes.denoising.run.result import reported_entries
from napari_nlbayes.denoising.run.trial import ConfirmedStack
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.formats import png
from napari_nlbayes.io.read import read
from napari_nlbayes.io.write import check_free
from napari_nlbayes.jobs import Job, Progress, as_job, part_of
from napari_nlbayes.stack import Stack

_PNG_NOTE = "PNG rounds to whole grey levels; use TIFF for measurements."


@dataclass(frozen=True)
class BatchRequest:
    """Files to denoise. If the settings ask for training, it is on all of them.

    Attributes
    ----------
    file_format
        Of the results in a folder: "tiff", "ome-tiff" or "ome-zarr".
    scheduler
        The address of a dask cluster that does the denoising.
    """

    files: Files
    settings: DenoiseSettings
    file_format: str | None = None
    keep_type: bool = False
    scheduler: str | None = None


def denoise_files(
    request: BatchRequest, announce: Callable[[Outcome], object]
) -> Job[list[Outcome]]:
    """Announce each image's outcome as it is known, and return them all in the inputs' order."""
    default_format = "ome-zarr" if request.scheduler else "tiff"
    targets = name_targets(request.files, request.file_format, default_format)
    spans = yield from as_job(partial(_shares_by_size, list(targets)), "Checking the files")
    outcomes: list[Outcome] = []

    def conclude(outcome: Outcome) -> None:
        outcomes.append(outcome)
        announce(outcome)

    with ExitStack() as resources:
        batch = _BatchState(request, list(targets), resources)
        yield from batch.start()
        opened, progress = batch.open_each(), Progress(STAGE, 0)
        while entry := (yield from as_job(lambda: next(opened, None), progress)):
            source, images = entry
            start, end = spans[source]
            progress = Progress(STAGE, end)
            if isinstance(images, Outcome):
                conclude(images)
                continue
            steps = np.linspace(start, end, len(images) + 1).tolist()
            for scene, image in enumerate(images):
                target = for_scene(targets[source], scene, len(images))
                conclude((yield from batch.denoise(image, target, *steps[scene : scene + 2])))
    return outcomes


class _BatchState:
    """Opens each file when its turn comes. Training and the cluster wait for the first need."""

    def __init__(self, request: BatchRequest, sources: list[Path], resources: ExitStack) -> None:
        self._request, self._sources, self._resources = request, sources, resources
        self._prior: Prior | None = None
        self._computer: Computer | None = None
        # Training sees every file before any is denoised. They are closed meanwhile, as there
        # may be thousands, and their noise fits are kept for as long as they are not modified.
        self._fits = defaultdict[tuple[Path, int, int], dict[int, ChannelNoise]](dict)
        self._open = lru_cache(1)(partial(_open, request.files.axes))

    def start(self) -> Job[None]:
        if not self._request.settings.training:
            self._prior = yield from self._prior_job()

    def open_each(self) -> Iterator[tuple[Path, list[NoisyStack] | Outcome]]:
        noise, covered = self._request.settings.noise, set[Path]()
        for source in self._sources:
            # Any file of an OME or Micro-Manager set opens the whole set.
            if source.resolve() in covered:
                continue
            try:
                stacks, modified = self._open(source), source.stat().st_mtime_ns
            except Exception as error:  # Whatever one file does, the rest are still wanted.
                yield source, _failure(source.name, error)
                continue
            covered.update(file for stack in stacks for file in stack.files)
            fits = (self._fits[source, modified, scene] for scene in range(len(stacks)))
            yield source, list(map(ConfirmedStack, stacks, repeat(noise), fits))

    def denoise(self, image: NoisyStack, target: Path, start: float, end: float) -> Job[Outcome]:
        request, name = self._request, image.stack.name
        given = None if request.settings.training else self._prior
        try:
            job = job_id(image.stack, given, request.settings, request.keep_type)
            earlier = {} if request.files.overwrite else _record_of(target)
            if earlier.get("job") == job:
                return Outcome(name, DONE_BEFORE, target, verdict=earlier.get("verdict") or "")
            _check_target(request.files, image.stack, target)
        except (InputError, OSError) as error:
            return _failure(name, error)
        # What fails here would fail for every file, and so ends the batch.
        self._computer = computer = self._computer or self._connect()
        self._prior = prior = self._prior or (yield from self._prior_job())

        def write() -> Job[Outcome]:
            plan = Plan((yield from image.fit_job()), prior, request.settings)
            target.parent.mkdir(parents=True, exist_ok=True)
            reports = yield from denoise_to_file(plan, target, request.keep_type, job, computer)
            entries = reported_entries(plan, reports)
            notes = [*entries["notes"], *([_PNG_NOTE] if is_png(target) else [])]
            return Outcome(name, DENOISED, target, tuple(notes), verdict=entries["verdict"] or "")

        began = time.monotonic()
        try:
            outcome = yield from part_of(write(), STAGE, start, end)
        except ConnectionError:
            raise
        except Exception as error:
            outcome = _failure(name, error)
        return replace(outcome, seconds=time.monotonic() - began)

    def _connect(self) -> Computer:
        address = self._request.scheduler
        return self._resources.enter_context(cluster_at(address)) if address else this_computer

    def _prior_job(self) -> Job[Prior]:
        settings = self._request.settings
        # On a cluster, the device that was asked for is the workers'.
        here = replace(settings, device="auto") if self._request.scheduler else settings
        readable = (own for _, own in self.open_each() if not isinstance(own, Outcome))
        return prior_job(here, chain.from_iterable(readable), skip_bad=True)


def _shares_by_size(sources: list[Path]) -> dict[Path, tuple[float, float]]:
    """Return where each input starts and ends on the progress bar."""
    sizes = (sum(file.stat().st_size for file in files_in(source)) or 1 for source in sources)
    edges = list(accumulate(sizes, initial=0))
    return dict(zip(sources, pairwise(edge / edges[-1] for edge in edges), strict=True))


def _open(axes: str | None, source: Path) -> list[Stack]:
    return list(read_stacks([source], axes, lazy=True))


def _check_target(files: Files, stack: Stack, target: Path) -> None:
    if is_png(target) and not png.can_hold(stack):
        raise InputError(f"A PNG holds one plane of 8 or 16 bits; save {stack.name} as TIFF.")
    if target.parent.exists() or target.parent != files.output:
        inputs = [*files.inputs, *stack.files] if target.exists() else stack.files
        check_free(target, inputs, files.overwrite)


def _record_of(result: Path) -> Mapping[str, Any]:
    with suppress(InputError):
        return read(result, lazy=True)[0].record if result.exists() else {}
    return {}


def _failure(name: str, error: Exception) -> Outcome:
    return Outcome(name, FAILED, details=(explain(error),))
