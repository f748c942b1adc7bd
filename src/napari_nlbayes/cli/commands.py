"""The `nlbayes` command. Heavy imports wait until a job needs them, so help is instant."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Never, TypeVar

from tqdm import tqdm

from napari_nlbayes.cli.arguments import parser
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.jobs import Job, Progress, finish

if TYPE_CHECKING:
    from napari_nlbayes.batch.files import Files
    from napari_nlbayes.denoising.run.plan import DenoiseSettings

T = TypeVar("T")

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected on Windows, it cannot encode every file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    commands = {"demo": _demo, "denoise": _denoise, "train": _train, "fibres": _fibres}
    try:
        commands[options.command](options)
    except Exception as error:
        print(f"nlbayes: {explain(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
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
    from napari_nlbayes.batch.denoise import Batch, denoise_files
    from napari_nlbayes.batch.outcomes import FAILED, as_table, check_summary, totals
    from napari_nlbayes.denoising.priors.prior import load_prior
    from napari_nlbayes.io.tables import write_table

    files, prior = _files(options), load_prior(options.prior) if options.prior else None
    if options.summary:
        check_summary(options.summary, files)
    settings = replace(_settings(options), train=options.train, precision=options.precision)
    if prior and options.train:
        raise InputError("Give --prior or --train, not both.")
    if prior and options.steps:
        print("nlbayes: --steps has no effect with --prior.", file=sys.stderr)
    batch = Batch(files, prior, settings, options.format, options.keep_type, options.scheduler)
    outcomes = _watch(denoise_files(batch))
    table = as_table(outcomes)
    print(f"\n{table.drop(columns='details').to_string(index=False)}\n{totals(outcomes)}")
    if options.summary:
        options.summary.parent.mkdir(parents=True, exist_ok=True)
        write_table(options.summary, table)
    if failures := [outcome.image for outcome in outcomes if outcome.status == FAILED]:
        raise InputError(f"{len(failures)} of {len(outcomes)} images failed.")


def _fibres(options: argparse.Namespace) -> None:
    from napari_nlbayes.batch.fibres import CountingFiles, ProbeFiles, restore_files
    from napari_nlbayes.io.centres import read_centres

    sampler = SamplerSettings(
        options.model, options.outliers, options.clustered, options.seed, sweeps=options.sweeps
    )
    settings = FrameSettings(sampler, options.readout, options.interpolation, options.align)
    if options.false_per_frame is not None:
        if not options.control:
            raise InputError("--false-per-frame needs a --control.")
        settings = replace(settings, false_per_frame=options.false_per_frame)
    centres = options.centres and read_centres(options.centres, options.order, options.origin)
    probe = ProbeFiles(options.flat, options.dark, centres, options.field, options.bundle)
    counting = CountingFiles(options.threshold, options.control, options.region)
    print(_watch(restore_files(_files(options), probe, settings, counting)))


def _train(options: argparse.Namespace) -> None:
    from napari_nlbayes.batch.files import read_stacks
    from napari_nlbayes.denoising.training.job import train_job

    files = _files(options)
    files.check_free(files.output)
    settings = _settings(options).training()
    settings = settings.with_preset(options.preset, options.patch, options.neighbours)
    settings = replace(settings, from_scratch=options.from_scratch, checkpoints=options.checkpoints)
    prior = _watch(train_job(read_stacks(files.inputs, files.axes), settings))
    prior.save(files.output)
    _report(files.output, prior.provenance["notes"])


def _files(options: argparse.Namespace) -> "Files":
    from napari_nlbayes.batch.files import Files, list_images

    inputs = options.inputs if getattr(options, "series", False) else list_images(options.inputs)
    return Files(inputs, options.output, options.axes, options.overwrite)


def _settings(options: argparse.Namespace) -> "DenoiseSettings":
    from napari_nlbayes.denoising.noise.model import NoiseModel
    from napari_nlbayes.denoising.run.plan import DenoiseSettings

    detector = (options.gain, options.offset, options.read_noise)
    if 0 < detector.count(None) < len(detector):
        raise InputError("Give --gain, --offset and --read-noise together, or none of them.")
    return DenoiseSettings(
        noise=None if None in detector else NoiseModel(*detector),
        device=options.device,
        seed=options.seed,
        training_steps=options.steps,
    )


def _watch(job: Job[T]) -> T:
    from napari_nlbayes.batch.files import Written
    from napari_nlbayes.batch.outcomes import DENOISED, Outcome

    with closing(_Bars()) as bars:

        def show(progress: Progress) -> None:
            if isinstance(progress, Written):
                bars.close()
                _report(progress.path, progress.notes)
            elif isinstance(progress, Outcome):
                bars.close()
                if progress.status == DENOISED and progress.result:
                    _report(progress.result, progress.details)
                elif progress.details:
                    print(f"nlbayes: {progress.explanation}", file=sys.stderr)
            else:
                bars.show(progress)

        return finish(job, show)


def _report(path: Path, notes: Sequence[str]) -> None:
    print(f"Wrote {path}")
    for note in notes:
        print(f"  {note}", file=sys.stderr)


class _Bars:
    """One progress bar for each stage, cleared when the stage ends."""

    def __init__(self) -> None:
        self._bar: tqdm[Never] | None = None
        self._showing: tuple[str, bool] | None = None

    def show(self, progress: Progress) -> None:
        timed = progress.fraction is not None
        if self._bar is None or self._showing != (progress.stage, timed):
            self.close()
            layout = "{l_bar}{bar}| {remaining} left" if timed else "{desc}..."
            self._bar = tqdm(desc=progress.stage, total=1000, bar_format=layout, leave=False)
            self._showing = (progress.stage, timed)
        self._bar.update(round(1000 * (progress.fraction or 0)) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
