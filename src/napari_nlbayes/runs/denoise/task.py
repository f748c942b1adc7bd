"""Denoising many files, carrying on past a bad one and skipping those that are done."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from napari_nlbayes.core.jobs import Job, Progress, as_job, part_of
from napari_nlbayes.core.records import Record, are_error_bars_of, is_error_bars
from napari_nlbayes.denoising.noise.channels import (
    ChannelNoise,
    KnownNoise,
    NoisyStack,
    noise_of_channels,
)
from napari_nlbayes.denoising.noise.detector import models_of
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.priors.solver import STAGE
from napari_nlbayes.denoising.run.cluster import cluster_at
from napari_nlbayes.denoising.run.executor import Computer, this_computer
from napari_nlbayes.denoising.run.plan import Plan, prior_job
from napari_nlbayes.denoising.run.result import record_of
from napari_nlbayes.denoising.run.trial import ConfirmedStack
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.detection import is_plain_folder
from napari_nlbayes.io.formats import png
from napari_nlbayes.io.partial_output import remove
from napari_nlbayes.io.protection import ProtectedFiles, check_free, real_path
from napari_nlbayes.io.read import read
from napari_nlbayes.runs.denoise.streaming import denoise_to_file, job_id
from napari_nlbayes.runs.denoise.targets import (
    for_error_bars,
    for_scenes,
    is_one_file,
    is_png,
    name_targets,
)
from napari_nlbayes.runs.denoise.thumbnails import thumbnails
from napari_nlbayes.runs.files import Files, files_in, read_stacks
from napari_nlbayes.runs.inputs import InputState
from napari_nlbayes.runs.outcomes import (
    DENOISED,
    DONE_BEFORE,
    FAILED,
    SKIPPED,
    Outcome,
    is_summary,
)
from napari_nlbayes.runs.report import is_report, report_path, write_report
from napari_nlbayes.runs.selection import channel_places
from napari_nlbayes.stack import Stack

_PNG_NOTE = "PNG rounds to whole grey levels; use TIFF for measurements."
_MAX_THUMBNAILS = 8


@dataclass(frozen=True)
class BatchRequest:
    """Files to denoise. If the settings ask for training, it is on all of them.

    Attributes
    ----------
    file_format
        Of the results in a folder: "tiff", "ome-tiff" or "ome-zarr".
    scheduler
        The address of a dask cluster that does the denoising.
    channels
        The names, or the numbers from 1, of those to denoise and save. By default, all.
    """

    files: Files
    settings: DenoiseSettings
    file_format: str | None = None
    keep_type: bool = False
    scheduler: str | None = None
    channels: Sequence[str] = ()


def denoise_files(
    request: BatchRequest, announce: Callable[[Outcome], object]
) -> Job[list[Outcome]]:
    """Announce each image's outcome as it is known, and return them all in the inputs' order.

    A folder of results gets a report, even if the batch is stopped.
    """
    default_format = "ome-zarr" if request.scheduler else "tiff"
    targets = name_targets(request.files, request.file_format, default_format)
    spans = yield from as_job(partial(_shares_by_size, list(targets)), "Checking the files")
    outcomes: list[Outcome] = []

    def conclude(source: Path, outcome: Outcome) -> None:
        if (subfolder := request.files.subfolder(source)).parts:
            outcome = replace(outcome, image=f"{subfolder.as_posix()}/{outcome.image}")
        outcomes.append(outcome)
        announce(outcome)

    def report(error: type[BaseException] | None, *_: object) -> None:
        if outcomes and (path := report_path(request.files.output)):
            write_report(path, outcomes, is_complete=error is None)

    with ExitStack() as resources:
        resources.push(report)
        batch = yield from as_job(
            partial(_BatchState, request, list(targets), resources), "Checking the files"
        )
        yield from batch.start()
        opened, progress = batch.open_each(), Progress(STAGE, 0)
        while entry := (yield from as_job(lambda: next(opened, None), progress)):
            source, images = entry
            start, end = spans[source]
            progress = Progress(STAGE, end)
            if isinstance(images, Outcome):
                conclude(source, images)
                continue
            steps = pairwise(np.linspace(start, end, len(images) + 1).tolist())
            names = for_scenes(targets[source], [image.stack for image, _ in images])
            for (image, state), target, span in zip(images, names, steps, strict=True):
                conclude(source, (yield from batch.denoise(image, state, target, *span)))
        for path, reason in _left_out(request.files, targets).items():
            owner = batch.covered.get(real_path(path))
            conclude(path, _part_of(owner, path) if owner else _skipped(path, reason))
    return outcomes


class _BatchState:
    """Opens each file when its turn comes. Training and the cluster wait for the first need."""

    def __init__(self, request: BatchRequest, sources: list[Path], resources: ExitStack) -> None:
        self._request, self._sources, self._resources = request, sources, resources
        self._prior: Prior | None = None
        self._computer: Computer | None = None
        # Training sees every file before any is denoised. They are closed meanwhile, as there
        # may be thousands, and their noise fits are kept for as long as they are not modified.
        self._fits = defaultdict[tuple[int, int], dict[int, ChannelNoise]](dict)
        self._open = lru_cache(1)(partial(_open, request.files.axes))
        self._protected = ProtectedFiles(sources)
        # The input that opened each file. Any file of a set opens the whole set.
        self.covered: dict[Path, Path] = {}

    def start(self) -> Job[None]:
        if not self._request.settings.training:
            self._prior = yield from self._prior_job()

    def open_each(self) -> Iterator[tuple[Path, list[tuple[NoisyStack, InputState]] | Outcome]]:
        request, named = (
            self._request,
            {real_path(p): p for p in self._sources if not p.is_symlink()},
        )
        for source in self._sources:
            # A link gives way to the file that it leads to.
            owner = self.covered.get(real_path(source)) or named.get(real_path(source), source)
            if owner != source:
                yield source, _part_of(owner, source)
                continue
            try:
                scenes = self._open(source)
                chosen = [
                    _chosen(own, request.channels, request.settings.noise) for own, _ in scenes
                ]
            except Exception as error:  # Whatever one file does, the rest are still wanted.
                yield source, _failure(source.name, error)
                continue
            self.covered |= {file: source for stack, _ in scenes for file in stack.files}
            yield (
                source,
                [
                    (ConfirmedStack(*own, self._fits[hash(state.stamps), number]), state)
                    for number, (own, (_, state)) in enumerate(zip(chosen, scenes, strict=True))
                ],
            )

    def denoise(
        self, image: NoisyStack, source: InputState, target: Path, start: float, end: float
    ) -> Job[Outcome]:
        request, name = self._request, image.stack.name
        given = None if request.settings.training else self._prior
        settings = replace(request.settings, noise=image.known)
        targets = [target, *([for_error_bars(target)] if settings.uncertainty else [])]
        try:
            content = yield from as_job(lambda: source.digest, Progress(STAGE, start))
            job = job_id(image.stack, content, given, settings, request.keep_type)
            done = {} if request.files.overwrite else _made_by(job, targets)
            if len(done) == len(targets):
                outcome = Outcome(name, DONE_BEFORE, target, tuple(done[target].record["notes"]))
                return (yield from _illustrated(outcome, image.stack, done[target], start))
            for path in targets:
                if path not in done:
                    self._check_target(image.stack, path)
        except (InputError, OSError) as error:
            return _failure(name, error)
        # What fails here would fail for every file, and so ends the batch.
        self._computer = computer = self._computer or self._connect()
        self._prior = prior = self._prior or (yield from self._prior_job())

        def write() -> Job[Outcome]:
            plan = Plan((yield from image.fit_job()), prior, settings)
            target.parent.mkdir(parents=True, exist_ok=True)
            reports = yield from denoise_to_file(
                plan,
                target,
                request.keep_type,
                replaceable=targets if request.files.overwrite else done,
                source=source,
                job=job,
                computer=computer,
            )
            record = record_of(plan, reports)
            if request.files.overwrite and not settings.uncertainty:
                _remove_outdated_error_bars(target, record)
            notes = [*record["notes"], *([_PNG_NOTE] if is_png(target) else [])]
            saved = replace(read(target, lazy=True)[0], record=record)
            outcome = Outcome(name, DENOISED, target, tuple(notes))
            return (yield from _illustrated(outcome, image.stack, saved, 1))

        began = time.monotonic()
        try:
            outcome = yield from part_of(write(), STAGE, start, end)
        except ConnectionError:
            raise
        except Exception as error:
            outcome = _failure(name, error)
        return replace(outcome, seconds=time.monotonic() - began)

    def _check_target(self, stack: Stack, target: Path) -> None:
        files = self._request.files
        if is_png(target) and self._request.settings.uncertainty:
            raise InputError("A PNG cannot hold error bars; save the result as TIFF.")
        if is_png(target) and not png.can_hold(stack):
            raise InputError(f"A PNG holds one plane of 8 or 16 bits; save {stack.name} as TIFF.")
        if target.parent.exists() or is_one_file(files.output):
            self._protected.check_free(target, overwrite=True)
            check_free(target, stack.files, files.overwrite)

    def _connect(self) -> Computer:
        address = self._request.scheduler
        return self._resources.enter_context(cluster_at(address)) if address else this_computer

    def _prior_job(self) -> Job[Prior]:
        settings = self._request.settings
        # On a cluster, the device that was asked for is the workers'.
        here = replace(settings, device="auto") if self._request.scheduler else settings
        readable = (own for _, own in self.open_each() if not isinstance(own, Outcome))
        return prior_job(here, (image for own in readable for image, _ in own), skip_bad=True)


def _shares_by_size(sources: list[Path]) -> dict[Path, tuple[float, float]]:
    """Return where each input starts and ends on the progress bar."""
    sizes = (sum(file.stat().st_size for file in files_in(source)) or 1 for source in sources)
    edges = list(accumulate(sizes, initial=0))
    return dict(zip(sources, pairwise(edge / edges[-1] for edge in edges), strict=True))


def _open(axes: str | None, source: Path) -> list[tuple[Stack, InputState]]:
    before, stacks = InputState([source]), list(read_stacks([source], axes, lazy=True))
    states = {files: InputState(files) for files in {stack.files for stack in stacks}}
    # A series is a folder, which may also be where its results go.
    if not is_plain_folder(source):
        before.check_unchanged()
    return [(stack, states[stack.files]) for stack in stacks]


def _left_out(files: Files, targets: Mapping[Path, Path]) -> dict[Path, str]:
    """Say why each file that has no target has none. The batch's own tables need no row."""
    results = {p: "It is a result of an earlier batch." for p in files.inputs if p not in targets}
    return {
        path: reason
        for path, reason in (results | dict(files.skipped)).items()
        if not (path.is_file() and (is_report(path) or is_summary(path)))
    }


def _part_of(owner: Path, path: Path) -> Outcome:
    if real_path(path) == real_path(owner):
        return _skipped(path, f"It is the same file as {owner.name}.")
    return _skipped(path, f"It belongs to the set that {owner.name} opens.")


def _skipped(path: Path, reason: str) -> Outcome:
    return Outcome(path.name, SKIPPED, details=(reason,))


def _chosen(stack: Stack, channels: Sequence[str], noise: KnownNoise) -> tuple[Stack, KnownNoise]:
    """Return these channels, with their part of the noise that is known for all of the file's."""
    if len(places := channel_places(stack, channels)) == stack.length("C"):
        return stack, noise
    # A result keeps the numbers of channels that have no names.
    named = replace(stack, channel_names=tuple(map(stack.channel_name, range(stack.length("C")))))
    is_for_all = len(models_of(noise)) == stack.length("C")
    return named.with_channels(places), noise_of_channels(noise, places) if is_for_all else noise


def _made_by(job: str, targets: Sequence[Path]) -> dict[Path, Stack]:
    found = {}
    for path in filter(Path.exists, targets):
        with suppress(InputError):
            if (stack := read(path, lazy=True)[0]).record.get("job") == job:
                found[path] = stack
    return found


def _remove_outdated_error_bars(target: Path, result: Record) -> None:
    """They are a part of the result that was replaced."""
    with suppress(InputError):
        record = read(path := for_error_bars(target), lazy=True)[0].record
        if is_error_bars(record) and not are_error_bars_of(record, result):
            remove(path)


def _illustrated(outcome: Outcome, raw: Stack, result: Stack, done: float) -> Job[Outcome]:
    labels = raw.channel_labels()
    shown = range(min(len(labels), _MAX_THUMBNAILS))
    pictures = yield from as_job(
        lambda: tuple(thumbnails(raw, result, n) for n in shown), Progress(STAGE, done)
    )
    return replace(outcome, record=result.record, channels=labels, thumbnails=pictures)


def _failure(name: str, error: Exception) -> Outcome:
    return Outcome(name, FAILED, details=(explain(error),))
