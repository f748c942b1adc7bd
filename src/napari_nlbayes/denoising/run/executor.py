"""The one way in which planes are denoised: a plan is run into a sink, which gives reports."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import numpy as np

from napari_nlbayes.denoising.inference.plane import DenoisedPlane
from napari_nlbayes.denoising.inference.tiling import STAGE
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.denoising.run.result import Denoised, Reports, add_report, result_from
from napari_nlbayes.jobs import Job, Progress, part_of
from napari_nlbayes.stack import PlaneIndex

Sink = Callable[[PlaneIndex, DenoisedPlane], None]
# Gives a job for each of these planes, in order. Closing it drops the work that it began ahead.
Computer = Callable[[Plan, Sequence[PlaneIndex]], Generator[Job[DenoisedPlane], None, None]]


def this_computer(
    plan: Plan, planes: Sequence[PlaneIndex]
) -> Generator[Job[DenoisedPlane], None, None]:
    return (plan.denoiser.job(plan.task(index)) for index in planes)


def execute(
    plan: Plan, planes: Sequence[PlaneIndex], sink: Sink, computer: Computer = this_computer
) -> Job[Reports]:
    reports: Reports = {}
    with closing(computer(plan, planes)) as jobs:
        for done, index in enumerate(planes):
            start, end = done / len(planes), (done + 1) / len(planes)
            yield Progress(STAGE, start)
            plane = yield from part_of(next(jobs), STAGE, start, end)
            sink(index, plane)
            add_report(reports, plan, index, plane.report)
    return reports


class MemorySink:
    def __init__(self, shape: tuple[int, ...], uncertainty: bool) -> None:
        self.image = np.empty(shape, np.float32)
        self.std = np.empty(shape, np.float32) if uncertainty else None

    def __call__(self, index: PlaneIndex, plane: DenoisedPlane) -> None:
        self.image[index] = plane.image
        if self.std is not None:
            self.std[index] = plane.std


def into_memory(plan: Plan, sink: MemorySink) -> Job[Denoised]:
    reports = yield from execute(plan, plan.planes(), sink)
    return result_from(plan, sink.image, sink.std, reports)
