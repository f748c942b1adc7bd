"""Measuring regions in files, into one table.

Each file's measurement is stored in a hidden folder beside the table, which is a view of them.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from napari_nlbayes.core.digests import digest
from napari_nlbayes.core.files import atomic_file, check_closed, real_path, remove
from napari_nlbayes.core.jobs import Job, as_job, part_of
from napari_nlbayes.core.masks import is_mask
from napari_nlbayes.core.records import is_from_denoising, looks_denoised, named_channels
from napari_nlbayes.denoising.noise.detector import load_detector
from napari_nlbayes.denoising.regions.image import MeasuredImage
from napari_nlbayes.denoising.regions.settings import PUBLISH, MeasureSettings
from napari_nlbayes.denoising.regions.table import KEYS, Measurement, measure_job
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import stem
from napari_nlbayes.io.protection import check_free, still_free
from napari_nlbayes.io.read import read
from napari_nlbayes.io.tables import Row, read_rows, storable
from napari_nlbayes.io.views import View, Views
from napari_nlbayes.runs.channels import channel_places
from napari_nlbayes.runs.denoise.targets import MARK, for_scenes
from napari_nlbayes.runs.driver import IS_A_MASK, Skipped, Task
from napari_nlbayes.runs.finding import Finder, Source
from napari_nlbayes.runs.identity import InputState, work_id
from napari_nlbayes.runs.measure.companions import companions
from napari_nlbayes.runs.measure.region_files import (
    BACKGROUND_WORDS,
    REGION_WORDS,
    RegionFiles,
    marks_in,
)
from napari_nlbayes.runs.reading import with_axes
from napari_nlbayes.runs.settings import MeasureBatch
from napari_nlbayes.runs.sheets import DONE_BEFORE, FAILED, MEASURING, Outcome
from napari_nlbayes.runs.summary import Summary
from napari_nlbayes.stack import Stack

_STAGE = "Measuring"


class MeasureTask(Task[MeasureBatch]):
    """`output` is the table. The same command may run again, and then brings it up to date."""

    sheet, stage = MEASURING, _STAGE

    def __init__(self, output: Path, settings: MeasureBatch) -> None:
        super().__init__(output, settings)
        self._views, self._measured = Views(self.output.parent), set[tuple[object, ...]]()
        self._parts = self._views.file(f"{self.output.stem}_parts").absolute()

    def find(self, paths: Sequence[Path]) -> list[Source]:
        settings, output = self.settings, self.output
        if settings.regions is None:
            raise InputError("Give the regions to measure.")
        if settings.raw and not settings.raw.exists():
            raise InputError(f"There is no file or folder at {settings.raw}.")
        if output.suffix.lower() != ".csv":
            raise InputError(f"The table {output.name} must end in .csv.")
        marks = {REGION_WORDS: settings.regions, BACKGROUND_WORDS: settings.background}
        self._marking = [RegionFiles(path, words) for words, path in marks.items() if path]
        self._detectors = [load_detector(settings.detector)] if settings.detector else []
        sources = Finder([output], settings.match, settings.subfolders).find(paths)
        inputs = [source.path for source in sources if source.files]
        self._skips_masks = len(inputs) > 1

        choices = settings.but(overwrite=False, scheduler=None, group="").chosen()
        self._command = digest(repr(choices)), *(digest(str(real_path(x)))[:16] for x in paths)
        check_free(output, [*inputs, *filter(None, marks.values())], self._may_replace())
        check_closed([output])
        # Results come first, so that no raw channel is measured again without its own.
        return sorted(sources, key=lambda source: not _holds_a_result(source))

    def name_of(self, source: Source) -> str:
        return source.place.as_posix()

    def work_on(self, source: Source) -> list["_File"]:
        if any(own.holds(source.path) for own in self._marking):
            raise Skipped("It holds regions.")
        if not source.files:
            raise Skipped(source.why_skipped)
        images, subfolder = [], source.place.parent
        for name, image in self._images_in(source.path, subfolder):
            files = [file for own in (image.denoised, image.raw) if own for file in own.files]
            marks = [own.file_for(name, subfolder, files) for own in self._marking]
            stack = replace(image.stack, name=(subfolder / image.stack.name).as_posix())
            images.append((replace(image, stack=stack, detectors=self._detectors), files, marks))
        if not images:
            raise Skipped("It goes with another file, and is measured with that.")
        settings = self.settings
        parts = self._parts, settings.overwrite
        return [_File(self.name_of(source), images, settings.measuring, *parts)]

    def summary(self) -> Summary:
        return Summary(self.output.parent, self.sheet, f"{self.output.stem}_")

    def finish(self, outcomes: Sequence[Outcome], rows: Sequence[Row]) -> list[str]:
        groups = {own.result: row["group"] for own, row in zip(outcomes, rows, strict=True)}
        if not (parts := {path: _load(path) for path in groups if path}):
            left = f", so {self.output.name} is still an earlier run's" * self.output.exists()
            raise InputError(f"Nothing was measured{left}.")
        grouped = (replace(x, table=x.table.assign(group=groups[at])) for at, x in parts.items())
        joined, source = Measurement.joined(list(grouped)), " ".join(self._command)
        with self._views.lock():
            target = still_free(self.output, self._may_replace())
            view = View([joined.table], [key for key in KEYS if key in joined.table])
            self._views.claim(target.name, source)
            notes = self._views.write({target.name: view}, source, self.summary().subject)
        for path in set(self._parts.glob("*.json")) - set(parts):
            remove(path)
        if failed := sum(outcome.status == FAILED for outcome in outcomes):
            notes.append(f"The table lacks {failed} of the files.")
        advice = [PUBLISH] if joined.table.raw_mean.notna().any() else []
        return [f"The table is {target}.", *notes, *joined.notes, *advice]

    def _may_replace(self) -> bool:
        """The table may be that of these settings, and of these inputs or some of them."""
        if self.settings.overwrite or not self.output.is_file():
            return self.settings.overwrite
        earlier = (self._views.source_of(self.output.name) or "unknown").split()
        return set(earlier) <= set(self._command) and read_rows(self.output, KEYS[:3]) is not None

    def _images_in(self, path: Path, subfolder: Path) -> Iterator[tuple[str, MeasuredImage]]:
        """Yield each channel, with the name that its masks have."""
        settings, scenes = self.settings, read(path, lazy=True)
        if self._skips_masks and all(map(is_mask, scenes)):
            raise Skipped(IS_A_MASK)
        places = [settings.raw / subfolder, settings.raw] if settings.raw else []
        scenes = [with_axes(scene, settings.axes, path) for scene in scenes]
        for scene, numbered in zip(scenes, for_scenes(path, scenes), strict=True):
            name = stem(numbered).replace(MARK, "")
            if _identity(scene) in self._measured:
                continue
            channels = named_channels(scene)
            chosen = [channels[n] for n in channel_places(scene, settings.channels)]
            # One file may hold a result together with its raw image and its error bars.
            results = [own for own in chosen if _is_result(own)]
            raws = (x for x in chosen if not (_is_result(x) or is_from_denoising(x.record)))
            for result in results:
                image = MeasuredImage(result, None, result).completed(channels)
                image = image.completed(companions(image, places))
                self._measured.update([_identity(image.raw)] if image.raw else ())
                yield name, image
            for raw in raws:
                if _identity(raw) not in self._measured:
                    self._measured.add(_identity(raw))
                    yield name, MeasuredImage.of_raw(raw)


@dataclass(frozen=True)
class _File:
    """`images` has each channel with the files of its pixels, and those of its marks."""

    name: str
    images: Sequence[tuple[MeasuredImage, list[Path], list[Path]]]
    settings: MeasureSettings
    folder: Path
    overwrite: bool

    def done_before(self) -> Job[Outcome | None]:
        part = yield from as_job(lambda: self._part, "Checking")
        with suppress(OSError, ValueError):
            return None if self.overwrite else self._outcome(DONE_BEFORE, _load(part))
        return None

    def run(self) -> Job[Outcome]:
        parts, count = list[Measurement](), len(self.images)
        for done, (image, _, files) in enumerate(self.images):
            grid = image.stack.axes, image.stack.shape, self.settings.radius
            (regions, *behind), warnings = zip(
                *(marks_in(file, self._contents[file].digest, *grid) for file in files), strict=True
            )
            job = measure_job(image, regions, self.settings, next(iter(behind), None))
            own = yield from part_of(job, _STAGE, done / count, (done + 1) / count)
            parts.append(replace(own, warnings=(*sum(warnings, ()), *own.warnings)))
        for state in self._contents.values():
            state.check_unchanged()
        measured = Measurement.joined(parts)
        content = [measured.table.to_dict("list"), measured.warnings, measured.notes]
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(self._part) as file:
            file.write(json.dumps(content).encode())
        return self._outcome(MEASURING.done, measured)

    @cached_property
    def _contents(self) -> dict[Path, InputState]:
        files = (file for _, pixels, marks in self.images for file in (*pixels, *marks))
        return {file: InputState([file]) for file in dict.fromkeys(files)}

    @cached_property
    def _part(self) -> Path:
        described = [
            (own.stack.name, own.stack.axes, own.stack.channel_names, own.std is None)
            for own, *_ in self.images
        ]
        contents = [[self._contents[file].digest for file in (*a, *b)] for _, a, b in self.images]
        identity = work_id(self.settings, described, contents, self.images[0][0].detectors)
        return self.folder / f"{identity[:20]}.json"

    def _outcome(self, status: str, measured: Measurement) -> Outcome:
        figures = {"regions": measured.table.region.nunique(), "rows": len(measured.table)}
        return Outcome(self.name, status, self._part, measured.warnings, figures)


def _load(part: Path) -> Measurement:
    columns, warnings, notes = json.loads(part.read_bytes())
    columns["image"] = list(map(storable, columns["image"]))
    return Measurement(pd.DataFrame(columns), tuple(warnings), tuple(notes))


def _identity(stack: Stack) -> tuple[object, ...]:
    """Any file of an OME or Micro-Manager set opens the whole set, and gives the scene its name."""
    scene = stack.name.partition(", ")[2]
    return frozenset(stack.files), scene, stack.shape, stack.channel_names


def _is_result(stack: Stack) -> bool:
    return looks_denoised(stack.record, stack.name)


def _holds_a_result(source: Source) -> bool:
    with suppress(InputError, OSError):
        return bool(source.files) and any(map(_is_result, read(source.path, lazy=True)))
    return False
