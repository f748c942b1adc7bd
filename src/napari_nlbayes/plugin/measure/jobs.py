"""The Measure widget's job."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from napari_nlbayes.core.jobs import Job, as_job, part_of
from napari_nlbayes.denoising.regions.marks import Marks
from napari_nlbayes.denoising.regions.settings import MeasureSettings
from napari_nlbayes.plugin.common.loading import load_measuring
from napari_nlbayes.plugin.measure.images import ChosenImage

if TYPE_CHECKING:
    from napari_nlbayes.denoising.regions.table import Measurement


@dataclass(frozen=True)
class MarkedImage:
    chosen: ChosenImage
    regions: Marks
    background: Marks | None


def measure(images: Sequence[MarkedImage], settings: MeasureSettings) -> "Job[Measurement]":
    yield from load_measuring()
    from napari_nlbayes.denoising.regions.table import Measurement, measure_job
    from napari_nlbayes.runs.measure.companions import companions

    parts = []
    for done, own in enumerate(images):
        image = own.chosen.image
        others = chain(own.chosen.candidates, companions(image))
        image = yield from as_job(partial(image.completed, others), "Finding the raw image")
        job = measure_job(image, own.regions, settings, own.background)
        span = done / len(images), (done + 1) / len(images)
        parts.append((yield from part_of(job, "Measuring", *span)))
    return Measurement.joined(parts)
