"""Denoising many files, carrying on past a bad one and skipping those that are done."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from napari_nlbayes.batch.files import Files, read_stacks
from napari_nlbayes.batch.outcomes import DENOISED, DONE_BEFORE, FAILED, Outcome
from napari_nlbayes.batch.streaming import denoise_to_file, job_id
from napari_nlbayes.batch.targets import for_scene, is_png, name_targets
from napari_nlbayes.denoising.priors.prior import Prior, bundled_prior
from napari_nlbayes.denoising.run.cluster import cluster_runner
from napari_nlbayes.denoising.run.executor import Runner, run_here
from napari_nlbayes.denoising.run.plan import DenoiseSettings, on_this_computer, plan_job
from napari_nlbayes.denoising.training.job import train_job
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.formats import png
from napari_nlbayes.io.read import read
from napari_nlbayes.io.write import check_free
from napari_nlbayes.jobs import Job, Progress, as_job, part_of
from napari_nlbayes.stack import Stack


@dataclass(frozen=True)
class Batch:
    """A request to denoise files.

    Attributes
    ----------
    prior
        With none, the bundled one, which the settings may ask to train on all the inputs first.
    kind
        The format of the results in a folder: "tiff", "ome-tiff" or "ome-zarr".
    scheduler
        The address of a dask cluster that does the denoising.
    """

    files: Files
    prior: Prior | None
    settings: DenoiseSettings
    kind: str | None = None
    keep_type: bool = False
    scheduler: str | None = None


@dataclass(frozen=True)
class _Item:
    """One scene that has yet to be denoised."""

    source: Path
    scene: int
    name: str
    target: Path
    job: str
    pixels: int


def denoise_files(batch: Batch) -> Job[list[Outcome]]:
    """Yield each image's `Outcome` as it is known, and return them all in the inputs' order."""
    targets = name_targets(batch.files, batch.kind, "ome-zarr" if batch.scheduler else "tiff")
    if not (batch.prior or batch.settings.trains):
        batch = replace(batch, prior=bundled_prior())
    if not batch.scheduler:
        batch = replace(batch, settings=on_this_computer(batch.settings))
    entries, sources = yield from _survey(batch, targets)
    items = [entry for entry in entries if isinstance(entry, _Item)]
    outcomes: list[Outcome] = []
    if items:
        with cluster_runner(batch.scheduler) if batch.scheduler else nullcontext(run_here) as run:
            prior = batch.prior or (yield from _train(batch, sources))
            outcomes = yield from _denoise_all(batch, items, prior, run)
    return [outcomes.pop(0) if isinstance(entry, _Item) else entry for entry in entries]


def _survey(
    batch: Batch, targets: dict[Path, Path]
) -> Job[tuple[list[_Item | Outcome], list[Path]]]:
    """Sort out what is done or unreadable, and which files open distinct images."""
    sources: list[Path] = []
    entries: list[_Item | Outcome] = []
    covered: set[Path] = set()
    for done, (source, target) in enumerate(targets.items()):
        progress = Progress("Checking the files", done / len(targets))
        yield progress
        # Any file of an OME or Micro-Manager set opens the whole set.
        if source.resolve() in covered:
            continue
        try:
            stacks = yield from as_job(partial(_open, batch, source), progress)
            found = [
                _entry(batch, source, number, stack, for_scene(target, number, len(stacks)))
                for number, stack in enumerate(stacks)
            ]
            sources.append(source)
            covered.update(file for stack in stacks for file in stack.files)
        except (InputError, OSError) as error:
            found = [_failure(source.name, error)]
        yield from (entry for entry in found if isinstance(entry, Outcome))
        entries += found
    return entries, sources


def _entry(batch: Batch, source: Path, scene: int, stack: Stack, target: Path) -> _Item | Outcome:
    job = job_id(stack, batch.prior, batch.settings, batch.keep_type)
    try:
        if is_png(target) and not png.can_hold(stack):
            raise InputError(f"A PNG holds one plane of 8 or 16 bits; save {source.name} as TIFF.")
        if target.exists() and not batch.files.overwrite and _job_of(target) == job:
            return Outcome(
                "Checking the files", image=stack.name, status=DONE_BEFORE, result=target
            )
        if target.parent.exists() or target.parent != batch.files.output:
            inputs = [*batch.files.inputs, *stack.files] if target.exists() else stack.files
            check_free(target, inputs, batch.files.overwrite)
    except InputError as error:
        return _failure(stack.name, error)
    return _Item(source, scene, stack.name, target, job, stack.data.size)


def _job_of(result: Path) -> str | None:
    with suppress(InputError):
        return read(result, lazy=True)[0].record.get("job")
    return None


def _train(batch: Batch, sources: Sequence[Path]) -> Job[Prior]:
    def readable() -> Iterator[Stack]:
        for source in sources:
            with suppress(InputError, OSError):
                yield from _open(batch, source)

    # On a cluster, the device that was asked for is the workers'.
    settings = replace(batch.settings, device="auto") if batch.scheduler else batch.settings
    return train_job(readable(), settings.training(), skip_bad=True)


def _denoise_all(batch: Batch, items: list[_Item], prior: Prior, run: Runner) -> Job[list[Outcome]]:
    outcomes: list[Outcome] = []
    done, total = 0, sum(item.pixels for item in items)
    for source, own_items in groupby(items, lambda item: item.source):
        stacks: list[Stack] = []
        for item in own_items:
            start, span = time.monotonic(), (done / total, (done + item.pixels) / total)
            try:
                stacks = stacks or _open(batch, source)
                job = _denoise_one(batch, item, stacks[item.scene], prior, run)
                notes = yield from part_of(job, "Denoising", *span)
                outcome = Outcome(
                    "Denoising", image=item.name, status=DENOISED, result=item.target, details=notes
                )
            except ConnectionError:
                raise
            except Exception as error:  # Whatever one file does, the rest are still wanted.
                outcome = _failure(item.name, error)
            done += item.pixels
            outcomes.append(replace(outcome, fraction=span[1], seconds=time.monotonic() - start))
            yield outcomes[-1]
    return outcomes


def _denoise_one(
    batch: Batch, item: _Item, stack: Stack, prior: Prior, run: Runner
) -> Job[tuple[str, ...]]:
    plan = yield from plan_job(stack, prior, batch.settings)
    item.target.parent.mkdir(parents=True, exist_ok=True)
    return tuple((yield from denoise_to_file(plan, item.target, batch.keep_type, item.job, run)))


def _open(batch: Batch, source: Path) -> list[Stack]:
    return list(read_stacks([source], batch.files.axes, lazy=True))


def _failure(name: str, error: Exception) -> Outcome:
    return Outcome("Denoising", image=name, status=FAILED, details=(explain(error),))
