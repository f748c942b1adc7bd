"""Finding the outliers in fibre-bundle files."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.atomic import check_writable
from napari_nlbayes.batch.files import Files, Written, list_images, read_video
from napari_nlbayes.fibres.api import restore_job
from napari_nlbayes.fibres.calibration.bundle import Bundle, calibrate_bundle, load_bundle
from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.fibres.tables import check_threshold
from napari_nlbayes.io.table import write_table
from napari_nlbayes.io.writing import write
from napari_nlbayes.progress import Job, as_job
from napari_nlbayes.stack import Stack


@dataclass(frozen=True)
class ProbeFiles:
    """What calibrates the bundle: any of the first three, or else a saved calibration."""

    flat: Path | None
    dark: Path | None
    centres: NDArray[np.float64] | None
    bundle: Path | None

    def calibrate(self, frames: Stack) -> Bundle:
        if self.bundle:
            if self.flat or self.dark or self.centres is not None:
                raise ValueError("A saved bundle holds its own flat field, dark frame and centres.")
            return load_bundle(self.bundle)
        flat, dark = (read_video(list_images([p])) if p else None for p in (self.flat, self.dark))
        return calibrate_bundle(flat or frames, dark, self.centres, is_flat=flat is not None)


def restore_files(
    files: Files, probe: ProbeFiles, settings: FrameSettings, threshold: float
) -> Job[str]:
    """Write the results for one video into a folder, and return a summary."""
    check_threshold(threshold)
    names = ["restored.tif", "probability.tif", "outliers.csv", "counts.csv"]
    targets = [files.output / name for name in names + ["bundle.safetensors"] * (not probe.bundle)]
    if files.output.is_dir():
        corrections = [path for path in (probe.flat, probe.dark) if path]
        for target in targets:
            replace(files, inputs=[*files.inputs, *corrections]).check_free(target)
    elif files.output.exists():
        raise ValueError(f"The output {files.output} must be a folder.")
    else:
        check_writable(next(p for p in (files.output, *files.output.parents) if p.parent.exists()))
    frames = yield from as_job(lambda: read_video(list(files.inputs), files.axes), "Reading")
    bundle = yield from as_job(lambda: probe.calibrate(frames), "Calibrating the bundle")
    restored = yield from restore_job(frames, bundle, settings)

    table = restored.findings.table(threshold)
    counts = restored.findings.counts(table)
    maps = np.stack([restored.probability_map(frame) for frame in range(len(counts))])
    probability = Stack(maps, "TYX", frames.pixel_size, frame_interval=frames.frame_interval)
    record = {**restored.record, "threshold": threshold}
    files.output.mkdir(parents=True, exist_ok=True)
    write(targets[0], replace(frames, data=restored.image, record=record), overwrite=True)
    write(targets[1], replace(probability, record=record), overwrite=True)
    write_table(targets[2], table)
    write_table(targets[3], counts)
    if not probe.bundle:
        bundle.save(targets[4])
    yield Written("Saving", path=files.output, notes=restored.notes)
    return f"{restored.findings.summary(table, counts)} {restored.verdict}"
