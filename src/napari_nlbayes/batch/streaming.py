"""Denoising one stack straight into a file, so that memory does not grow with its length."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes import __version__
from napari_nlbayes.batch.files import files_in
from napari_nlbayes.batch.targets import is_png
from napari_nlbayes.denoising.inference.plane import DenoisedPlane
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.inference.tiling import STAGE
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.run.executor import Computer, execute, memory_sink, this_computer
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.denoising.run.result import record_of
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.io.formats import png
from napari_nlbayes.io.layout import convert
from napari_nlbayes.io.write import open_output
from napari_nlbayes.jobs import Job, part_of
from napari_nlbayes.stack import PlaneIndex, Stack


def denoise_to_file(
    plan: Plan, target: Path, keep_type: bool, job: str = "", computer: Computer = this_computer
) -> Job[Report]:
    """Write the result with its record. A `job_id` lets an interrupted file be continued."""
    stack, planes = plan.stack, list(plan.stack.planes())
    if is_png(target):
        image = np.empty(stack.shape, np.float32)
        report = yield from execute(plan, planes, memory_sink(image, None), computer)
        png.write(target, replace(stack, data=convert(image, stack.data.dtype)))
        return report

    def record(report: Report) -> dict[str, Any]:
        return record_of(plan, report) | ({"job": job} if job else {})

    def put(index: PlaneIndex, plane: DenoisedPlane) -> None:
        output.put(index, plane.image, asdict(Report(**output.report) + plane.report))

    described = replace(stack, record=record(Report()))
    dtype = stack.data.dtype if keep_type else np.float32
    # A prior that is trained again may differ, as when the inputs have changed.
    with open_output(target, described, dtype, job and job + plan.prior.checksum) as output:
        earlier = Report(**output.report)
        rest = execute(plan, planes[output.done :], put, computer)
        report = earlier + (yield from part_of(rest, STAGE, output.done / len(planes), 1))
        output.record = record(report)
    return report


def job_id(stack: Stack, prior: Prior | None, settings: DenoiseSettings, keep_type: bool) -> str:
    """Digest all that decides a result: the input's files, the version and the settings."""
    parts = [part for file in stack.files for part in files_in(file)]
    identity: list[Any] = [
        __version__,
        [(part.name, part.stat().st_size, part.stat().st_mtime_ns) for part in parts],
        (stack.name, stack.axes, keep_type),
        (prior.checksum, asdict(prior.geometry), prior.architecture.stored()) if prior else None,
        repr(settings.noise),
        settings.training and (settings.training_steps, settings.seed),
    ]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
