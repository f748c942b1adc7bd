"""Measuring regions in many files, carrying on past a bad one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from napari_nlbayes.batch.companions import companions
from napari_nlbayes.batch.files import Files, read_image, read_stacks
from napari_nlbayes.batch.selection import channel_places
from napari_nlbayes.batch.targets import MARK
from napari_nlbayes.denoising.regions.image import MeasuredImage
from napari_nlbayes.denoising.regions.marks import (
    Marks,
    marks_of_labels,
    marks_of_points,
    marks_of_shapes,
)
from napari_nlbayes.denoising.regions.outlines import Outline
from napari_nlbayes.denoising.regions.settings import DEFAULT_RADIUS, MeasureSettings
from napari_nlbayes.denoising.regions.table import Measurement, measure_job
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.detection import is_image, is_plain_folder, stem
from napari_nlbayes.io.regions import SUFFIXES, read_regions
from napari_nlbayes.jobs import Job, Progress, as_job, part_of
from napari_nlbayes.records import is_denoised, is_from_denoising, named_channels
from napari_nlbayes.stack import Stack

_STAGE = "Measuring"
_REGION_WORDS = r"(?:cp_)?(?:masks?|labels?|regions?|rois?|shapes|points)"
_BACKGROUND_WORDS = "background|bg"


@dataclass(frozen=True)
class MeasureRequest:
    """Results or raw images, and the table to write.

    Attributes
    ----------
    regions, background
        A file that serves every image, or a folder with one for each.
    raw
        Where the raw images are, if not beside the results or in the folder above them.
    """

    files: Files
    regions: Path
    settings: MeasureSettings
    radius: float = DEFAULT_RADIUS
    background: Path | None = None
    raw: Path | None = None
    channels: Sequence[str] = ()


def measure_files(request: MeasureRequest) -> Job[tuple[Measurement | None, list[str]]]:
    """Return the table of all that could be measured, and why the others could not."""
    for path in filter(None, (request.regions, request.background, request.raw)):
        if not path.exists():
            raise InputError(f"There is no file or folder at {path}.")
    sources = [path for path in request.files.inputs if not _marks_regions(path, request)]
    parts, failures, measured = list[Measurement](), list[str](), set[Path]()
    results = yield from as_job(lambda: set(filter(_holds_a_result, sources)), "Checking the files")
    # Results come first, so that a raw image is not measured again without its own.
    for done, source in enumerate(sorted(sources, key=lambda path: path not in results)):
        if source.resolve() in measured:
            continue
        job = _measure_file(source, request, measured)
        try:
            span = done / len(sources), (done + 1) / len(sources)
            parts += yield from part_of(job, _STAGE, *span)
        except Exception as error:  # Whatever one file does, the rest are still wanted.
            cause = explain(error)
            failures.append(cause if cause.startswith(source.name) else f"{source.name}: {cause}")
    return Measurement.joined(parts) if parts else None, failures


def _measure_file(
    source: Path, request: MeasureRequest, measured: set[Path]
) -> Job[list[Measurement]]:
    images = yield from as_job(lambda: list(_images_in(source, request)), Progress(_STAGE, 0))
    parts, subfolder = [], request.files.subfolder(source)
    for done, image in enumerate(images):
        measured.update(*(own.files for own in (image.raw, image.denoised) if own))
        if subfolder.parts:
            name = f"{subfolder.as_posix()}/{image.stack.name}"
            image = replace(image, stack=replace(image.stack, name=name))
        marks_in = partial(_marks_for, source, image.stack, request)
        behind = marks_in(request.background, _BACKGROUND_WORDS) if request.background else None
        job = measure_job(image, marks_in(request.regions, _REGION_WORDS), request.settings, behind)
        parts.append(
            (yield from part_of(job, _STAGE, done / len(images), (done + 1) / len(images)))
        )
    return parts


def _images_in(source: Path, request: MeasureRequest) -> Iterator[MeasuredImage]:
    raw = request.raw
    places = [raw / request.files.subfolder(source), raw] if raw else []
    for scene in read_stacks([source], request.files.axes, lazy=True):
        channels = named_channels(scene)
        chosen = [channels[n] for n in channel_places(scene, request.channels)]
        # One file may hold a result together with its raw image and its error bars.
        results = [own for own in chosen if is_denoised(own.record)]
        for result in results:
            image = MeasuredImage(result, None, result).completed(channels)
            yield image.completed(companions(result, places))
        if not results:
            yield from (MeasuredImage.of_raw(c) for c in chosen if not is_from_denoising(c.record))


def _holds_a_result(path: Path) -> bool:
    try:
        return any(is_denoised(own.record) for own in read_stacks([path], lazy=True))
    except (InputError, OSError):
        return False


def _marks_regions(path: Path, request: MeasureRequest) -> bool:
    """Recognise a mask that lies among the images."""
    given = [own.resolve() for own in (request.regions, request.background) if own]
    is_named = re.search(rf"[-_. ](?:{_REGION_WORDS}|{_BACKGROUND_WORDS})$", stem(path).lower())
    is_within = any(own in path.resolve().parents for own in given)
    return path.resolve() in given or bool(is_named and is_within)


def _marks_for(
    source: Path, stack: Stack, request: MeasureRequest, path: Path, words: str
) -> Marks:
    if is_plain_folder(path):
        path = _file_for(source, path / request.files.subfolder(source), words)
    if path.suffix.lower() not in SUFFIXES:
        labels = np.asarray(read_image(path).data)
        # Many programs save a mask as floats.
        if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
            labels = labels.astype(np.int64)
        return marks_of_labels(labels, stack)
    drawn, axes = read_regions(path), [n for n, axis in enumerate(stack.axes) if axis != "S"]
    if drawn.dimensions > len(axes):
        raise InputError(f"{path.name} has {drawn.dimensions} axes, and the image {len(axes)}.")
    if drawn.points is not None:
        return marks_of_points(drawn.points, request.radius, axes[-drawn.dimensions :], stack)
    outlines = [Outline(*shape) for shape in drawn.shapes]
    return marks_of_shapes(outlines, axes[-drawn.dimensions :], stack)


def _file_for(source: Path, folder: Path, words: str) -> Path:
    name = stem(source).replace(MARK, "")
    pattern = rf"{re.escape(name)}(?:{MARK})?(?:[-_. ]+(?:{words}))?"
    fitting = [
        path
        for path in sorted(folder.glob("*"))
        if re.fullmatch(pattern, stem(path), re.IGNORECASE)
        and (is_image(path) or path.suffix.lower() in SUFFIXES)
    ]
    # Among the images themselves, only a name with one of the words is a mask's.
    marked = [path for path in fitting if stem(path).replace(MARK, "").lower() != name.lower()]
    found = marked or [path for path in fitting if path.parent.resolve() != source.parent.resolve()]
    if len(found) != 1:
        listed = " and ".join(path.name for path in found)
        cause = f"both {listed} fit it" if found else f"no file is named after {name}"
        raise InputError(f"In {folder}, {cause}.")
    return found[0]
