"""Denoising one stack straight into a file, so that memory does not grow with its length."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes.core.digests import digest
from napari_nlbayes.core.jobs import Job, Progress, as_job, part_of
from napari_nlbayes.core.records import as_error_bars
from napari_nlbayes.denoising.inference.plane import DenoisedPlane
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.priors.solver import STAGE
from napari_nlbayes.denoising.run.executor import Computer, MemorySink, execute, this_computer
from napari_nlbayes.denoising.run.plan import MOVIE_STAGES, Plan
from napari_nlbayes.denoising.run.result import Reports, add_report, record_of
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.formats import png
from napari_nlbayes.io.protection import check_free
from napari_nlbayes.io.rounding import keeping_light
from napari_nlbayes.io.write import open_output
from napari_nlbayes.runs.denoise.targets import for_error_bars, is_png
from napari_nlbayes.runs.identity import InputState
from napari_nlbayes.runs.settings import SavingSettings
from napari_nlbayes.stack import PlaneIndex


def denoise_to_file(
    plan: Plan,
    target: Path,
    saving: SavingSettings,
    *,
    replaceable: Collection[Path] = (),
    source: InputState | None = None,
    job: str = "",
    computer: Computer = this_computer,
) -> Job[Reports]:
    """Write the result with its record, and return the reports.

    Error bars go to a file beside it. A `job`, which identifies the work, lets an interrupted
    file be continued. `source` is the state of the stack's files when they were opened.
    """
    stack, planes = plan.stack, plan.planes()
    source = source or InputState(stack.files)
    if is_png(target):
        sink = MemorySink(stack.shape, uncertainty=False)
        reports = yield from execute(plan, planes, sink, computer)
        picture = np.empty(stack.shape, stack.data.dtype)
        for index in planes:
            picture[index], notes = keeping_light(sink.image[index], picture.dtype)
            add_report(reports, plan, index, Report(incidents=notes))
        source.check_unchanged()
        check_free(target, (), overwrite=target in replaceable)
        png.write(target, replace(stack, data=picture))
        return reports

    def record(reports: Reports) -> dict[str, Any]:
        return record_of(plan, reports) | ({"job": job} if job else {})

    def put(index: PlaneIndex, plane: DenoisedPlane) -> None:
        image = plane.image
        if plan.settings.stabilise and np.dtype(dtype).kind != "f":
            # Whole numbers have no NaN for what a frame did not show.
            image = np.nan_to_num(image)
        pixels, notes = keeping_light(image, np.dtype(dtype))
        add_report(reports, plan, index, plane.report + Report(incidents=notes))
        if error_bars and plane.std is not None:
            error_bars.put(index, plane.std)
        output.put(index, pixels, [(number, vars(own)) for number, own in reports.items()])

    described, error_bars = replace(stack, record=record({})), None
    dtype = stack.data.dtype if saving.keep_type else np.float32
    # A prior that is trained again may differ, as when the inputs have changed. If an input was
    # modified meanwhile, even back to the same content, the planes so far may be of other pixels.
    work = job and digest(job, plan.prior, [own[1:] for own in source.stamps])
    with ExitStack() as files:
        if plan.settings.uncertainty:
            bars = replace(stack, record=as_error_bars(described.record))
            path = for_error_bars(target)
            error_bars = files.enter_context(
                open_output(path, bars, np.float32, work, path in replaceable)
            )
        output = files.enter_context(
            open_output(target, described, dtype, work, target in replaceable)
        )
        if error_bars:
            output.keep_in_step(error_bars)
        reports = {number: Report(**own) for number, own in output.remarks or ()}
        rest = execute(plan, planes[output.done :], put, computer)
        yield from part_of(rest, STAGE, output.done / len(planes), 1, MOVIE_STAGES)
        if plan.motion:
            # A run that was resumed has not measured the frames that were done before.
            yield from plan.motion.job()
        try:
            yield from as_job(source.check_unchanged, Progress(STAGE, 1))
        except InputError:
            output.discard()
            raise
        output.record = record(reports)
        if error_bars:
            error_bars.record = as_error_bars(output.record)
    return reports
