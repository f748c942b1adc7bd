"""Finding and counting the objects in fibre-bundle files."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.batch.files import Files, read_video
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.calibration.bundle import Bundle, calibrate_bundle, load_bundle
from napari_nlbayes.fibres.images import Frames, as_picture, checked_mask
from napari_nlbayes.fibres.run import restore_job
from napari_nlbayes.fibres.settings import FrameSettings, check_threshold
from napari_nlbayes.io.centres import CentreTable
from napari_nlbayes.io.tables import write_table
from napari_nlbayes.io.write import write
from napari_nlbayes.jobs import Job, as_job
from napari_nlbayes.stack import Stack
from napari_nlbayes.storage import check_writable

_PICTURES = ("restored.tif", "scene.tif", "probability.tif")
_TABLES = ("objects.csv", "outliers.csv", "counts.csv")
_BUNDLE = "bundle.safetensors"


@dataclass(frozen=True)
class ProbeFiles:
    """What calibrates the bundle: any of the first four, or else a saved calibration."""

    flat: Path | None
    dark: Path | None
    centres: CentreTable | None
    field: Path | None
    bundle: Path | None

    def calibrate(self, frames: Stack) -> Bundle:
        if self.bundle:
            if self.flat or self.dark or self.field or self.centres is not None:
                raise InputError(
                    "A saved bundle holds its own flat field, dark frame, field and centres."
                )
            return load_bundle(self.bundle)
        flat, dark = (read_video([path]) if path else None for path in (self.flat, self.dark))
        field = _read_mask(self.field, frames, "field")
        is_flat = flat is not None
        centres = self.centres(Frames(frames).pixel_size) if self.centres else None
        return calibrate_bundle(flat or frames, dark, centres, is_flat=is_flat, field=field)


@dataclass(frozen=True)
class CountingFiles:
    """Which objects are counted: those above a threshold or a control's, and within a region."""

    threshold: float | None
    control: Path | None
    region: Path | None

    def __post_init__(self) -> None:
        if self.threshold is not None:
            check_threshold(self.threshold)
            if self.control:
                raise InputError("A control sets the threshold, so give only one of the two.")


def restore_files(
    files: Files, probe: ProbeFiles, settings: FrameSettings, counting: CountingFiles
) -> Job[tuple[str, tuple[str, ...]]]:
    """Write the results for one video into a folder, and return a summary and the notes."""
    others = probe.flat, probe.dark, probe.field, counting.control, counting.region
    references = [path.resolve() for path in (probe.flat, probe.dark, counting.control) if path]
    if any(path.resolve() in references for path in files.inputs):
        raise InputError("The frames cannot be their own flat field, dark frame or control.")
    names = [*_PICTURES, *_TABLES, *([] if probe.bundle else [_BUNDLE])]
    _check_folder(replace(files, inputs=[*files.inputs, *filter(None, others)]), names)
    frames = yield from as_job(lambda: read_video(list(files.inputs), files.axes), "Reading")
    control = None
    if counting.control:
        control = yield from as_job(partial(read_video, [counting.control]), "Reading")
    region = _read_mask(counting.region, frames, "region")
    bundle = yield from as_job(lambda: probe.calibrate(frames), "Calibrating the bundle")
    restored = yield from restore_job(frames, bundle, settings, control)

    findings = restored.findings.within(region)
    threshold = findings.threshold if counting.threshold is None else counting.threshold
    cores = findings.table(threshold)
    counts = findings.counts(cores)
    maps = np.stack([restored.probability_map(frame) for frame in range(len(counts))])
    pictures = (
        replace(frames, data=restored.image),
        replace(frames, data=restored.scene),
        replace(frames, data=maps, axes="TYX", channel_names=(), channel_colours=()),
    )
    record = {**restored.record, "threshold": threshold, "in_region": region is not None}
    files.output.mkdir(parents=True, exist_ok=True)
    for name, picture in zip(_PICTURES, pictures, strict=True):
        write(files.output / name, replace(picture, record=record), overwrite=True)
    for name, table in zip(_TABLES, (findings.objects(threshold), cores, counts), strict=True):
        write_table(files.output / name, table)
    if not probe.bundle:
        bundle.save(files.output / _BUNDLE)
    chosen = f" The control sets the threshold to {threshold:.7g}." if control else ""
    return f"{findings.summary(counts)}{chosen} {restored.verdict}", restored.notes


def _check_folder(files: Files, names: list[str]) -> None:
    if files.output.is_dir():
        for name in names:
            files.check_free(files.output / name)
    elif files.output.exists():
        raise InputError(f"The output {files.output} must be a folder.")
    else:
        check_writable(next(p for p in (files.output, *files.output.parents) if p.parent.exists()))


def _read_mask(path: Path | None, frames: Stack, role: str) -> NDArray[np.bool_] | None:
    if path is None:
        return None
    return checked_mask(as_picture(read_video([path]), role).any(axis=2), frames.plane_shape, role)
