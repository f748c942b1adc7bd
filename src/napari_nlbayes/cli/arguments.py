"""The options of the `nlbayes` command."""

import argparse
from pathlib import Path

from napari_nlbayes import __version__
from napari_nlbayes.denoising.priors.kinds import DEFAULT_PRESET, presets
from napari_nlbayes.denoising.regions.settings import DEFAULT_RADIUS, SLICES
from napari_nlbayes.denoising.settings import PRECISIONS
from napari_nlbayes.fibres.settings import INTERPOLATIONS, MODELS, OUTLIERS, READOUTS
from napari_nlbayes.io.coordinates import ORDERS


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nlbayes", description="Restore microscopy images.")
    parser.add_argument("--version", action="version", version=__version__)
    # For the commands that do not offer these.
    parser.set_defaults(subfolders=False, match="", series=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("demo", help="open napari and restore the samples")

    denoise = commands.add_parser("denoise", help="denoise image files of any size")
    _add_denoising_options(denoise, "a folder, or a .tif, .ome.tif, .ome.zarr or .png name")
    _add_batch_options(denoise)

    _add_measuring_options(commands.add_parser("measure", help="measure regions, into one table"))
    train = commands.add_parser("train", help="train a prior on noisy images")
    _add_denoising_options(train, "the prior file to write, such as cells.safetensors")
    _add_training_options(train)

    _add_calibration_options(commands.add_parser("calibrate", help="save a detector's calibration"))
    _add_fibre_options(commands.add_parser("fibres", help="count objects in fibre-bundle frames"))
    return parser


def _add_file_options(parser: argparse.ArgumentParser, output_help: str) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, type=Path, help=output_help)
    add("--axes", help="one letter per dimension from TZCYXSN, such as ZYX; default: from the file")
    add("--overwrite", action="store_true", help="replace an existing output")


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--preset",
        type=str.lower,
        choices=presets(),
        default=DEFAULT_PRESET,
        help="default: %(default)s",
    )
    add("--patch", type=int, help="the side of a patch; default: the preset's")
    add("--neighbours", type=int, help="the number of similar patches; default: the preset's")
    add("--from-scratch", action="store_true", help="do not start from the bundled prior")
    add(
        "--checkpoints",
        type=Path,
        metavar="FOLDER",
        help="where the paper's networks save their state to resume; default: the user's cache",
    )


def _add_batch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prior", type=Path, metavar="FILE", help="default: the bundled prior")
    add("--train", action="store_true", help="first adapt the bundled prior to INPUT")
    add(
        "--precision",
        choices=PRECISIONS,
        default="auto",
        help="of the network on the CPU; default: the faster one here",
    )
    add(
        "--format",
        choices=("tiff", "ome-tiff", "ome-zarr"),
        help="of the results in a folder; default: tiff (ImageJ's), or ome-zarr on a cluster",
    )
    add("--keep-type", action="store_true", help="save in the input's number type, not float32")
    add("--keep-defects", action="store_true", help="leave hot and dead pixels as they are")
    add("--error-bars", action="store_true", help="save each pixel's SD too, as NAME_sd")
    add(
        "--no-adjacent-planes",
        dest="adjacent_planes",
        action="store_false",
        help="denoise each plane from its own photons alone",
    )
    add("--summary", type=Path, metavar="FILE", help="also save the summary table as CSV")
    add("--scheduler", metavar="ADDRESS", help="denoise on this dask.distributed cluster")
    _add_selection(parser)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("choosing images").add_argument
    add("--subfolders", action="store_true", help="also take the images in each folder's folders")
    add("--match", default="", metavar="TEXT", help="a part of their names, or a pattern: *.czi")
    add("--channels", default="", metavar="LIST", help="names, or numbers from 1: GFP,3")


def _add_measuring_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="results or raw images, or folders")
    _add_file_options(parser, "the CSV file to write")
    add("--raw", type=Path, metavar="PATH", help="the raw images; default: sought near the results")
    add("--detector", type=Path, metavar="FILE", help="the calibration with the results' maps")
    _add_selection(parser)
    add = parser.add_argument_group("regions").add_argument
    add(
        "--regions",
        required=True,
        type=Path,
        metavar="PATH",
        help="a label image, a CSV file of shapes or points, or a folder with one for each image",
    )
    add("--radius", type=float, default=DEFAULT_RADIUS, help="of a point in pixels; default: 3")
    add(
        "--slices",
        choices=SLICES,
        default=SLICES[0],
        help="a region drawn in one slice is measured in each, summed over all, or in its own",
    )
    add("--own-frames", action="store_true", help="measure regions only in their own time points")
    add = parser.add_argument_group("background and baseline").add_argument
    add("--background", type=Path, metavar="PATH", help="as --regions; its mean is subtracted")
    add("--background-region", type=int, metavar="N", help="or that of this one of the regions")
    add("--ring", type=float, metavar="WIDTH", help="or that of a ring around each, in pixels")
    add("--baseline", type=int, metavar="FRAMES", help="add dF/F, against this many first frames")


def _add_fibre_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="FRAMES",
        help="an image or video file, a folder of frames, or several videos or a folder of them",
    )
    _add_file_options(parser, "a folder")
    add("--seed", type=int, default=0, help="default: 0")
    add("--pixel-size", type=float, metavar="UM", help="at the tissue; default: from the file")
    add("--scheduler", metavar="ADDRESS", help="share the videos out on this dask cluster")

    add = parser.add_argument_group("pictures").add_argument
    add(
        "--pictures",
        action=argparse.BooleanOptionalAction,
        help="save three of each frame; default: for one video, but not for a study",
    )
    add("--super-resolve", type=int, metavar="FRAME", help="draw this one, from 0, more sharply")

    add = parser.add_argument_group("counting").add_argument
    add("--threshold", type=float, help="the probability above which to count; default: 0.5")
    add("--control", type=Path, metavar="FILE", help="frames with no objects, to set the threshold")
    add("--false-per-frame", type=float, metavar="N", help="that the control may give; default: 1")
    add("--region", type=Path, metavar="FILE", help="an image that is not 0 where to count")

    add = parser.add_argument_group("calibration", "default: cores found in FRAMES").add_argument
    add("--flat", type=Path, metavar="FILE", help="an evenly lit field")
    add("--dark", type=Path, metavar="FILE", help="a frame with no light")
    add("--centres", type=Path, metavar="FILE", help="a CSV file of core centres")
    add("--field", type=Path, metavar="FILE", help="an image that is not 0 where the bundle is")
    add("--spacing", type=float, metavar="PX", help="of an export's cores; default: measured")
    add("--order", choices=ORDERS, help="of the CSV's coordinates; default: from its header")
    add("--origin", type=float, help="the CSV's first pixel: 0, 0.5 for ImageJ or 1 for MATLAB")
    add("--bundle", type=Path, metavar="FILE", help="a saved calibration, in place of the above")

    add = parser.add_argument_group("method", "the first choice is the default").add_argument
    for name, choices in (
        ("--model", MODELS),
        ("--outliers", OUTLIERS),
        ("--readout", READOUTS),
        ("--interpolation", INTERPOLATIONS),
    ):
        add(name, choices=choices, default=choices[0])
    add("--clustered", action="store_true", help="make the published model expect clusters")
    add("--sweeps", type=int, help="of each chain")
    add("--no-align", dest="align", action="store_false", help="do not follow a shifted bundle")


def _add_denoising_options(parser: argparse.ArgumentParser, output_help: str) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="image files, or folders of them")
    add("--series", action="store_true", help="read each folder's numbered images as one stack")
    _add_file_options(parser, output_help)
    add("--seed", type=int, default=0, help="default: 0")
    add("--steps", type=int, help="training steps; default: as many as the data supports")
    add("--device", default="auto", help="auto, cpu, cuda or mps; default: auto")
    add(
        "--detector",
        type=Path,
        metavar="FILE",
        help="from nlbayes calibrate; default: the noise is fitted to each channel",
    )
    _add_entered_noise(parser)


def _add_calibration_options(parser: argparse.ArgumentParser) -> None:
    _add_file_options(parser, "the calibration to write, such as camera.safetensors")
    add = parser.add_argument_group("from frames", "files, or folders of frames").add_argument
    add("--dark", type=Path, metavar="FILE", help="frames with no light")
    add("--movie", type=Path, metavar="FILE", help="frames of something that does not move")
    add("--no-maps", action="store_true", help="treat all pixels alike, to serve any image size")
    add = parser.add_argument_group("from a camera's maps").add_argument
    add("--offset-map", type=Path, metavar="FILE", help="each pixel's mean with no light")
    add("--gain-map", type=Path, metavar="FILE", help="each pixel's grey levels per photon")
    add("--variance-map", type=Path, metavar="FILE", help="each pixel's variance with no light")
    _add_entered_noise(parser)


def _add_entered_noise(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "known noise", "one value for all channels, or one for each, such as 2.1,3.4"
    ).add_argument
    add("--gain", type=_numbers, help="grey levels per photon")
    add("--offset", type=_numbers, help="the grey level with no light")
    add("--read-noise", type=_numbers, help="the standard deviation with no light, in grey levels")


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number or a list of them") from None
