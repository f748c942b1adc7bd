"""`nlbayes fibres`, for one video or a study."""

import argparse
import sys
from dataclasses import replace

from napari_nlbayes.cli.bars import ProgressBars, report
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.io.centres import read_centre_table
from napari_nlbayes.runs.count import summary
from napari_nlbayes.runs.count.finding import one_video
from napari_nlbayes.runs.count.one import VideoTask
from napari_nlbayes.runs.count.request import CountingFiles, Pictures, ProbeFiles, VideoRequest
from napari_nlbayes.runs.count.study import study_job
from napari_nlbayes.runs.outcomes import FAILED, SKIPPED

_SHOWN = ["video", "status", "frames", "bright_per_frame", "bright_low", "bright_high"]
_SHOWN += ["bright_tracks", "bright_per_mm2"]


def count_objects(options: argparse.Namespace) -> None:
    request, paths = _request(options), [path.expanduser() for path in options.inputs]
    files = one_video(paths, [options.output, *request.references])
    if files is None or options.scheduler:
        _study(options, request)
        return
    pictures = replace(request.pictures, of_each_frame=options.pictures is not False)
    task = VideoTask(files, options.output, replace(request, pictures=pictures))
    restored = ProgressBars().watch(task.run())
    findings = restored.findings
    report(options.output, restored.notes)
    chosen = f" The control sets the threshold to {findings.threshold:.7g}."
    print(restored.headline)
    print(f"{findings.summary(restored.counts)}{chosen if options.control else ''}")


def _request(options: argparse.Namespace) -> VideoRequest:
    sampler = SamplerSettings(
        options.model, options.outliers, options.clustered, options.seed, sweeps=options.sweeps
    )
    settings = FrameSettings(sampler, options.readout, options.interpolation, options.align)
    if options.false_per_frame is not None:
        if not options.control:
            raise InputError("--false-per-frame needs a --control.")
        settings = replace(settings, false_per_frame=options.false_per_frame)
    centres = options.centres and read_centre_table(options.centres, options.order, options.origin)
    return VideoRequest(
        ProbeFiles(
            options.flat, options.dark, centres, options.field, options.bundle, options.spacing
        ),
        settings,
        CountingFiles(options.threshold, options.control, options.region),
        Pictures(bool(options.pictures), options.super_resolve),
        options.axes,
        options.pixel_size,
        options.overwrite,
    )


def _study(options: argparse.Namespace, request: VideoRequest) -> None:
    bars, paths = ProgressBars(), [path.expanduser() for path in options.inputs]

    def announce(row: summary.Row) -> None:
        bars.close()
        if row["status"] == summary.COUNTED:
            report(options.output / row["results"], [row["notes"]] if row["notes"] else [])
        elif row["status"] == FAILED:
            print(f"nlbayes: {row['video']}: {row['notes']}", file=sys.stderr)

    rows, path = bars.watch(study_job(paths, options.output, request, options.scheduler, announce))
    table = summary.as_table(rows)[_SHOWN].dropna(axis=1, how="all")
    text = table.to_string(index=False, na_rep="", float_format="{:.4g}".format)
    print(f"\n{text}\n{summary.totals(rows)}")
    report(path, ())
    if failed := sum(row["status"] == FAILED for row in rows):
        tried = sum(row["status"] != SKIPPED for row in rows)
        raise InputError(f"{failed} of {tried} videos failed.")
