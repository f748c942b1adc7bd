"""Measuring regions in many files, carrying on past a bad one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from napari_nlbayes.core.jobs import Job, Progress, as_job, part_of
from napari_nlbayes.core.records import is_from_denoising, looks_denoised, named_channels
from napari_nlbayes.denoising.noise.detector import Detector
from napari_nlbayes.denoising.regions.image import MeasuredImage
from napari_nlbayes.denoising.regions.settings import DEFAULT_RADIUS, MeasureSettings
from napari_nlbayes.denoising.regions.table import Measurement, measure_job
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.detection import stem
from napari_nlbayes.runs.denoise.targets import MARK, for_scenes
from napari_nlbayes.runs.files import Files, read_stacks
from napari_nlbayes.runs.measure.companions import companions
from napari_nlbayes.runs.measure.region_files import BACKGROUND_WORDS, REGION_WORDS, RegionFiles
from napari_nlbayes.runs.selection import channel_places
from napari_nlbayes.stack import Stack

_STAGE = "Measuring"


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
    detectors: Sequence[Detector] = ()


def measure_files(request: MeasureRequest) -> Job[tuple[Measurement | None, list[str]]]:
    """Return the table of all that could be measured, and why the others could not."""
    if request.raw and not request.raw.exists():
        raise InputError(f"There is no file or folder at {request.raw}.")
    study, parts, failures = _Study(request), list[Measurement](), []
    sources = yield from as_job(study.sources, "Checking the files")
    for done, source in enumerate(sources):
        span = done / len(sources), (done + 1) / len(sources)
        try:
            parts += yield from part_of(study.measure(source), _STAGE, *span)
        except Exception as error:  # Whatever one file does, the rest are still wanted.
            cause = explain(error)
            failures.append(cause if cause.startswith(source.name) else f"{source.name}: {cause}")
    if not parts:
        return None, failures
    joined = Measurement.joined(parts)
    of_files = (text for files in study.marking for text in files.warnings)
    return replace(joined, warnings=(*dict.fromkeys(of_files), *joined.warnings)), failures


class _Study:
    """Results come first, so that no raw channel is measured again without its own."""

    def __init__(self, request: MeasureRequest) -> None:
        self._request, self._measured = request, set[tuple[object, ...]]()
        self.marking = [RegionFiles(request.regions, REGION_WORDS, request.radius)]
        if request.background:
            self.marking.append(RegionFiles(request.background, BACKGROUND_WORDS, request.radius))
        # Images of one name in several folders are told apart by these.
        files = request.files
        roots = (x.absolute().parents[len(files.subfolder(x).parts)].parts for x in files.inputs)
        shared = takewhile(lambda names: len(set(names)) == 1, zip(*roots, strict=False))
        self._shared_parts = len(list(shared))

    def sources(self) -> list[Path]:
        inputs = dict.fromkeys(self._request.files.inputs)
        images = [path for path in inputs if not any(own.holds(path) for own in self.marking)]
        return sorted(images, key=lambda path: not _holds_a_result(path))

    def measure(self, source: Path) -> Job[list[Measurement]]:
        subfolder, parts = Path(*source.absolute().parent.parts[self._shared_parts :]), []
        found = partial(self._images_in, source, subfolder)
        images = yield from as_job(lambda: list(found()), Progress(_STAGE, 0))
        for done, (name, image) in enumerate(images):
            own_files = [file for own in (image.denoised, image.raw) if own for file in own.files]
            regions, *behind = (
                x.marks(image.stack, name, subfolder, own_files) for x in self.marking
            )
            stack = replace(image.stack, name=(subfolder / image.stack.name).as_posix())
            image = replace(image, stack=stack, detectors=self._request.detectors)
            job = measure_job(image, regions, self._request.settings, next(iter(behind), None))
            span = done / len(images), (done + 1) / len(images)
            parts.append((yield from part_of(job, _STAGE, *span)))
        return parts

    def _images_in(self, source: Path, subfolder: Path) -> Iterator[tuple[str, MeasuredImage]]:
        """Yield each channel, with the name that its masks have."""
        request = self._request
        places = [request.raw / subfolder, request.raw] if request.raw else []
        scenes = list(read_stacks([source], request.files.axes, lazy=True))
        for scene, path in zip(scenes, for_scenes(source, scenes), strict=True):
            name = stem(path).replace(MARK, "")
            if _identity(scene) in self._measured:
                continue
            channels = named_channels(scene)
            chosen = [channels[n] for n in channel_places(scene, request.channels)]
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


def _identity(stack: Stack) -> tuple[object, ...]:
    """Any file of an OME or Micro-Manager set opens the whole set, and gives the scene its name."""
    scene = stack.name.partition(", ")[2]
    return frozenset(stack.files), scene, stack.shape, stack.channel_names


def _is_result(stack: Stack) -> bool:
    return looks_denoised(stack.record, stack.name)


def _holds_a_result(path: Path) -> bool:
    try:
        return any(map(_is_result, read_stacks([path], lazy=True)))
    except (InputError, OSError):
        return False
