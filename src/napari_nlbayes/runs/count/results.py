"""A video's folder of results. Its files appear together, once all are complete."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from napari_nlbayes.core.jobs import Job, as_job, uninterrupted
from napari_nlbayes.core.storage import check_writable
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres import saved_run
from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.restored import Restored
from napari_nlbayes.fibres.video.mosaic import Layout, mosaic_job
from napari_nlbayes.fibres.video.super_resolution import super_resolution_job
from napari_nlbayes.io.partial_output import PartialOutput, remove
from napari_nlbayes.io.protection import ProtectedFiles, real_path
from napari_nlbayes.io.tables import write_parts
from napari_nlbayes.io.write import write_job
from napari_nlbayes.runs.count import folders, summary
from napari_nlbayes.runs.count.request import Pictures
from napari_nlbayes.stack import Stack

_FRAMES_PER_PART = 100
_SAVING = "Saving"


class ResultFolder:
    """Refuses at once a folder in which saving would fail, or destroy something unasked."""

    def __init__(
        self, folder: Path, inputs: Sequence[Path], overwrite: bool, with_bundle: bool = True
    ) -> None:
        self.folder, self._overwrite, self._protected = folder, overwrite, ProtectedFiles(inputs)
        self._names = [*folders.RESULTS, *([folders.BUNDLE] if with_bundle else [])]
        self._check()

    @contextmanager
    def unfinished(self, job: str = "") -> Iterator[PartialOutput]:
        """Open the place for a run. If `job` identifies it, an interrupted one is kept there."""
        with ExitStack() as cleanup:
            for new in reversed([p for p in (self.folder, *self.folder.parents) if not p.exists()]):
                new.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, new)
            with PartialOutput(self.folder / folders.RUN, job, self._overwrite) as output:
                yield output

    def fill(self, output: PartialOutput, restored: Restored, pictures: Pictures) -> Job[None]:
        """Write everything out of sight, and then move it into place."""
        remove(staged := output.path / "results")
        staged.mkdir(parents=True)
        restored.record["notes"] += yield from _write_pictures(staged, restored, pictures)
        yield from _write_tables(staged, restored)
        if folders.BUNDLE in self._names:
            restored.findings.bundle.save(staged / folders.BUNDLE)
        yield from saved_run.save_run(output.path, restored)
        self._check()
        with uninterrupted():
            for name in self._names:
                if (staged / name).exists():
                    (staged / name).replace(self.folder / name)
                elif folders.holds_a_run(self.folder):
                    remove(self.folder / name)
            shutil.rmtree(staged)

    def _check(self) -> None:
        folder = self.folder
        if not folder.exists():
            check_writable(next(p for p in (folder, *folder.parents) if p.parent.exists()))
        elif not folder.is_dir():
            raise InputError(f"The output {folder} must be a folder.")
        elif folders.holds_a_run(folder) and not self._overwrite:
            raise InputError(
                f"A result already exists in {folder}; choose another folder, or ask to "
                "overwrite it."
            )
        else:
            for name in self._names:
                self._protected.check_free(folder / name, self._overwrite)


def save_results(
    folder: Path, restored: Restored, pictures: Pictures, overwrite: bool = False
) -> Job[None]:
    results = ResultFolder(folder, restored.frames.stack.files, overwrite)
    with results.unfinished() as output:
        yield from results.fill(output, restored, pictures)
    _note_stored(folder, restored)


def load_results(folder: Path) -> Restored:
    if not folders.holds_a_run(folder):
        if folders.is_summary(folder / folders.SUMMARY):
            raise InputError(f"{folder.name} is a study; open one of the videos' folders in it.")
        raise InputError(
            f"The run in {folder} was interrupted; run it again to finish it."
            if folders.holds_an_unfinished_run(folder)
            else f"The folder {folder} holds no saved run of a fibre video."
        )
    restored = saved_run.load_run(folder.absolute() / folders.RUN)
    _note_stored(folder, restored)
    return restored


def is_saved_in(folder: Path, restored: Restored) -> bool:
    with suppress(InputError):
        return bool(saved_run.reviewed_run_id(folder / folders.RUN) == restored.record["id"])
    return False


def save_review(folder: Path, restored: Restored) -> None:
    """Store the decisions, threshold and region of a run that the folder holds.

    `restored` first takes in the decisions that another window or program has stored meanwhile.
    """
    if not is_saved_in(folder, restored):
        raise InputError(f"The results in {folder} were moved or replaced.")
    stored = saved_run.stored_decisions(folder / folders.RUN)
    restored.findings.merge_decisions(stored, real_path(folder))
    saved_run.save_review(folder / folders.RUN, restored)
    _note_stored(folder, restored)


def update_tables(folder: Path, restored: Restored) -> Job[None]:
    """Bring a saved run's tables, and its row in a study's, in line with its review."""
    yield from _write_tables(folder, restored)
    yield from as_job(partial(summary.update_row, folder, restored), _SAVING)


def _note_stored(folder: Path, restored: Restored) -> None:
    restored.findings.last_stored[real_path(folder)] = dict(restored.findings.decisions)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _write_tables(folder: Path, restored: Restored) -> Job[None]:
    findings, frames = restored.findings, range(len(restored.frames))
    parts = [frames[start:][:_FRAMES_PER_PART] for start in frames[::_FRAMES_PER_PART]]
    tables = {
        folders.OBJECTS: lambda: [restored.objects],
        folders.COUNTS: lambda: [restored.counts],
        folders.CORES: lambda: findings.tables(None, parts),
    }
    if len(frames) > 1:
        tracks = yield from as_job(findings.tracks, _SAVING)
        tables[folders.TRACKS], tables[folders.MOTION] = lambda: [tracks], lambda: [restored.motion]
        tables[folders.ON_MOSAIC] = lambda: [Layout.of(findings).placed(tracks)]
    for name, make in tables.items():
        made = yield from as_job(make, _SAVING)
        yield from as_job(partial(write_parts, folder / name, made), _SAVING)


def _write_pictures(folder: Path, restored: Restored, wanted: Pictures) -> Job[list[str]]:
    frames, findings, notes = restored.frames, restored.findings, []
    pictures: dict[str, Stack] = {}
    if wanted.of_each_frame:
        blank = np.broadcast_to(np.float32(0), (len(frames), *findings.bundle.shape))
        grey = replace(frames.stack, data=blank, axes="TYX", channel_names=(), channel_colours=())
        stacks = (
            frames.lazily(restored.reviewed_picture),
            frames.lazily(restored.scene_picture),
            Frames(grey).lazily(lambda frame: restored.probability_map(frame)[..., None]),
        )
        pictures |= zip(folders.FRAME_PICTURES, stacks, strict=True)
    if len(frames) > 1:
        mosaic = yield from mosaic_job(findings)
        pictures[folders.MOSAIC] = frames.still(mosaic.image, mosaic.origin, mosaic.step)
    if wanted.super_resolved is not None:
        try:
            sharper = yield from super_resolution_job(findings, wanted.super_resolved)
            pictures[folders.SUPER_RESOLVED] = frames.still(sharper.image)
        except InputError as error:
            notes.append(str(error))
    for name, stack in pictures.items():
        yield from write_job(folder / name, replace(stack, record=restored.record), None, False)
    return notes
