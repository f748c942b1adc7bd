"""The `nlbayes` command. Heavy imports wait until a job needs them, so help is instant."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Never

from tqdm import tqdm

from napari_nlbayes import __version__
from napari_nlbayes.errors import explain
from napari_nlbayes.progress import Progress, finish

if TYPE_CHECKING:
    from napari_nlbayes.batch import Files
    from napari_nlbayes.denoising.pipeline import DenoiseSettings

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    command: Callable[[argparse.Namespace], None] = options.command
    try:
        command(options)
    except (ValueError, OSError, MemoryError) as error:
        print(f"nlbayes: {explain(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nlbayes: Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nlbayes", description="Restore microscopy images.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="open napari and restore a sample").set_defaults(command=_demo)

    denoise = commands.add_parser("denoise", help="denoise TIFF and PNG files")
    denoise.set_defaults(command=_denoise)
    _add_shared_options(denoise, "a .tif or .png file, or a folder")
    denoise.add_argument("--prior", type=Path, metavar="FILE", help="default: train one on INPUT")

    train = commands.add_parser("train", help="train a prior on noisy images")
    train.set_defaults(command=_train)
    _add_shared_options(train, "the prior file to write, such as cells.safetensors")
    return parser


def _add_shared_options(parser: argparse.ArgumentParser, output_help: str) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="TIFF or PNG files, or folders")
    add("-o", "--output", required=True, type=Path, help=output_help)
    add("--axes", help="one letter a dimension from TZCYXSN, such as ZYX; default: from the file")
    add("--overwrite", action="store_true", help="replace an existing output")
    add("--steps", type=int, help="training steps; default: as many as the data supports")
    add("--seed", type=int, default=0, help="for training; default: 0")
    add("--device", default="auto", help="auto, cpu, cuda or mps; default: auto")
    add = parser.add_argument_group(
        "known detector", "default: fitted to each channel"
    ).add_argument
    add("--gain", type=float, help="grey levels a photon")
    add("--offset", type=float, help="the grey level with no light")
    add("--read-noise", type=float, help="the standard deviation with no light, in grey levels")


def _demo(options: argparse.Namespace) -> None:
    try:
        from napari_nlbayes.plugin.demo import run_demo
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f'The demo needs Qt; pip install "napari[pyqt6]" ({cause}).') from error
    run_demo()


def _denoise(options: argparse.Namespace) -> None:
    from napari_nlbayes.batch import Written, denoise_files
    from napari_nlbayes.denoising.prior import load_prior

    prior = load_prior(options.prior) if options.prior else None
    job = denoise_files(_files(options), prior, _settings(options))
    with closing(_Bars()) as bars:

        def watch(progress: Progress) -> None:
            if isinstance(progress, Written):
                bars.close()
                _report(progress.path, progress.notes)
            else:
                bars.show(progress)

        finish(job, watch)


def _train(options: argparse.Namespace) -> None:
    from napari_nlbayes.batch import read_stacks
    from napari_nlbayes.denoising.training import train_job

    files = _files(options)
    files.check_free(files.output)
    job = train_job(read_stacks(files.inputs, files.axes), _settings(options).training())
    with closing(_Bars()) as bars:
        prior = finish(job, bars.show)
    prior.save(files.output)
    _report(files.output, prior.provenance["notes"])


def _files(options: argparse.Namespace) -> "Files":
    from napari_nlbayes.batch import Files, list_images

    return Files(list_images(options.inputs), options.output, options.axes, options.overwrite)


def _settings(options: argparse.Namespace) -> "DenoiseSettings":
    from napari_nlbayes.denoising.noise import NoiseModel
    from napari_nlbayes.denoising.pipeline import DenoiseSettings

    detector = (options.gain, options.offset, options.read_noise)
    if 0 < detector.count(None) < len(detector):
        raise ValueError("Give --gain, --offset and --read-noise together, or none of them.")
    return DenoiseSettings(
        noise=None if None in detector else NoiseModel(*detector),
        device=options.device,
        seed=options.seed,
        training_steps=options.steps,
    )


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
