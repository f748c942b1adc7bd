"""The `nlbayes` command. Heavy imports wait until a job needs them, so help is instant."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from napari_nlbayes.cli.arguments import parser
from napari_nlbayes.cli.bars import ProgressBars, report
from napari_nlbayes.errors import InputError, explain, is_interruption
from napari_nlbayes.io.protection import check_free, still_free

if TYPE_CHECKING:
    from napari_nlbayes.runs.files import Files

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected on Windows, it cannot encode every file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    commands = {
        "demo": _demo,
        "denoise": _denoise,
        "measure": _measure,
        "train": _train,
        "fibres": _fibres,
        "calibrate": _calibrate,
    }
    try:
        commands[options.command](options)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, Exception) and not is_interruption(error):
            print(f"nlbayes: {explain(error)}", file=sys.stderr)
            return 1
        print("nlbayes: Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _demo(options: argparse.Namespace) -> None:
    try:
        from napari_nlbayes.plugin.demo import run_demo
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f'The demo needs Qt; pip install "napari[pyqt6]" ({cause}).') from error
    run_demo()


def _denoise(options: argparse.Namespace) -> None:
    from napari_nlbayes.cli.detectors import known_noise
    from napari_nlbayes.denoising.settings import DenoiseSettings
    from napari_nlbayes.io.tables import write_table
    from napari_nlbayes.runs.denoise.task import BatchRequest, denoise_files
    from napari_nlbayes.runs.outcomes import (
        DENOISED,
        FAILED,
        Outcome,
        as_table,
        check_summary,
        is_summary,
        totals,
    )
    from napari_nlbayes.runs.report import report_path
    from napari_nlbayes.runs.selection import comma_list

    settings = DenoiseSettings(
        prior=options.prior,
        train=options.train,
        training_steps=options.steps,
        seed=options.seed,
        noise=known_noise(options),
        device=options.device,
        precision=options.precision,
        keep_defects=options.keep_defects,
        uncertainty=options.error_bars,
        adjacent_planes=options.adjacent_planes,
    )
    files, bars = _files(options), ProgressBars()
    if options.summary:
        check_summary(options.summary, files)

    def announce(outcome: Outcome) -> None:
        bars.close()
        if outcome.status == DENOISED and outcome.result:
            report(outcome.result, outcome.details)
        elif outcome.status == FAILED:
            print(f"nlbayes: {outcome.explanation}", file=sys.stderr)

    channels = comma_list(options.channels)
    request = BatchRequest(
        files, settings, options.format, options.keep_type, options.scheduler, channels
    )
    outcomes = bars.watch(denoise_files(request, announce))
    table = as_table(outcomes)
    print(f"\n{table.drop(columns='details').to_string(index=False)}\n{totals(outcomes)}")
    if page := report_path(files.output):
        report(page, ())
    if options.summary:
        options.summary.parent.mkdir(parents=True, exist_ok=True)
        summary = still_free(options.summary, files.overwrite or is_summary(options.summary))
        write_table(summary, table)
        report(summary, ())
    if failures := [outcome.image for outcome in outcomes if outcome.status == FAILED]:
        raise InputError(f"{len(failures)} of {len(outcomes)} images failed.")


def _measure(options: argparse.Namespace) -> None:
    from napari_nlbayes.denoising.noise.detector import load_detector
    from napari_nlbayes.denoising.regions.settings import PUBLISH, MeasureSettings
    from napari_nlbayes.io.tables import write_table
    from napari_nlbayes.runs.measure.task import MeasureRequest, measure_files
    from napari_nlbayes.runs.selection import comma_list

    settings = MeasureSettings(
        all_frames=not options.own_frames,
        slices=options.slices,
        background_region=options.background_region,
        ring=options.ring,
        baseline=options.baseline,
    )
    files, marks = _files(options), filter(None, (options.regions, options.background))
    if files.output.suffix.lower() != ".csv":
        raise InputError(f"The table {files.output.name} must end in .csv.")
    check_free(files.output, [*files.inputs, *marks], files.overwrite)
    request = MeasureRequest(
        files,
        options.regions,
        settings,
        options.radius,
        options.background,
        options.raw,
        comma_list(options.channels),
        [load_detector(options.detector)] if options.detector else [],
    )
    measured, failures = ProgressBars().watch(measure_files(request))
    for failure in failures:
        print(f"nlbayes: {failure}", file=sys.stderr)
    if measured is None:
        raise InputError("Nothing was measured.")
    write_table(target := still_free(files.output, files.overwrite), measured.table)
    report(target, [*measured.warnings, *measured.notes])
    if measured.table.raw_mean.notna().any():
        print(PUBLISH)
    if failures:
        raise InputError(f"The table lacks {len(failures)} of the files.")


def _fibres(options: argparse.Namespace) -> None:
    from napari_nlbayes.cli.fibres import count_objects

    count_objects(options)


def _train(options: argparse.Namespace) -> None:
    from napari_nlbayes.cli.detectors import known_noise
    from napari_nlbayes.denoising.run.trial import ConfirmedStack
    from napari_nlbayes.denoising.settings import TrainingSettings
    from napari_nlbayes.denoising.training.job import train_job
    from napari_nlbayes.runs.files import read_stacks

    files = _files(options)
    files.check_free(files.output)
    settings = TrainingSettings(
        preset=options.preset,
        patch=options.patch,
        neighbours=options.neighbours,
        steps=options.steps,
        seed=options.seed,
        noise=known_noise(options),
        device=options.device,
        from_scratch=options.from_scratch,
        checkpoints=options.checkpoints,
    )
    images = (
        ConfirmedStack(stack, settings.noise) for stack in read_stacks(files.inputs, files.axes)
    )
    prior = ProgressBars().watch(train_job(images, settings))
    prior.save(target := still_free(files.output, files.overwrite))
    print(prior.provenance["assessment"])
    report(target, prior.provenance["notes"])


def _calibrate(options: argparse.Namespace) -> None:
    from napari_nlbayes.cli.detectors import calibrate
    from napari_nlbayes.denoising.noise.detector import describe

    detector = calibrate(options)
    detector.save(target := still_free(options.output, options.overwrite))
    print(describe(detector))
    report(target, detector.notes)


def _files(options: argparse.Namespace) -> "Files":
    from napari_nlbayes.runs.selection import Selection

    selection = Selection(options.subfolders, options.match, options.series)
    return selection.files(options.inputs, options.output, options.axes, options.overwrite)
