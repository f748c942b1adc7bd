"""Which files are images, and of what format."""

import re
from dataclasses import dataclass
from pathlib import Path

from napari_nlbayes.errors import InputError, UnsupportedFile


@dataclass(frozen=True)
class Format:
    """A format's name, its module in `formats`, and the bytes that its files begin with.

    `package` is its library, if that is one that an installation may lack.
    """

    name: str
    module: str
    signatures: tuple[bytes, ...] = ()
    package: str | None = None


_TIFF = Format("TIFF", "tiff", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))
_ZARR = Format("OME-Zarr", "ome_zarr")
_VIDEO = Format("video", "video", package="av")
_IMAGES = {
    **dict.fromkeys((".tif", ".tiff", ".btf", ".tf8", ".tf2", ".lsm", ".stk"), _TIFF),
    ".czi": Format("CZI", "czi", (b"ZISRAWFILE",), "pylibCZIrw"),
    ".lif": Format("LIF", "lif", (b"\x70\0\0\0",)),
    # The oldest ND2 files are JPEG 2000.
    ".nd2": Format("ND2", "nd2", (b"\xda\xce\xbe\x0a", b"\0\0\0\x0cjP")),
    ".oib": Format("OIB", "oif", (b"\xd0\xcf\x11\xe0",)),
    ".oif": Format("OIF", "oif"),
    ".png": Format("PNG", "png", (b"\x89PNG",)),
    **dict.fromkeys((".dv", ".r3d", ".mrc", ".mrcs"), Format("MRC", "mrc")),
    ".ims": Format("Imaris", "imaris"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), Format("HDF5", "hdf5")),
}
_ALL = {
    **_IMAGES,
    **dict.fromkeys((".avi", ".mp4", ".mov", ".mkv", ".mpg", ".mpeg"), _VIDEO),
    ".ome": Format("OME companion", "ome_companion"),
}
_UNSUPPORTED = {
    suffix: name
    for suffixes, name in {
        ".vsi .ets": "Olympus cellSens",
        ".oir .poir .mpoir": "Olympus FluoView OIR",
        ".zvi": "Zeiss AxioVision",
        ".lei .lof .xlef .xlif .lifext": "Leica LEI, LOF or XLEF",
        ".nd": "MetaMorph ND",
        ".ics .ids": "ICS",
        ".sld .sldy": "SlideBook",
        ".svs .ndpi .scn .mrxs .qptiff": "whole-slide",
        ".dm3 .dm4": "Gatan",
        ".ptu .sdt": "photon-counting",
        ".sif .spe .dcimg .cxd": "camera",
        ".dcm": "DICOM",
        ".nii .nrrd": "NIfTI or NRRD",
    }.items()
    for suffix in suffixes.split()
}
_NAMES = "TIFF, LSM, STK, CZI, LIF, ND2, OIB, OIF, DeltaVision, MRC, Imaris, HDF5, OME-Zarr or PNG"


def format_of(path: Path) -> Format:
    """Go by the file's name, and refuse a file whose content is something else."""
    if is_zarr(path):
        return _ZARR
    if ndtiff_in(path):
        return _TIFF
    if path.is_dir():
        raise UnsupportedFile("it is not an OME-Zarr folder, despite its name")
    if (named := _ALL.get(path.suffix.lower())) is None:
        advice = "" if path.suffix.lower() in _UNSUPPORTED else f"; it is not a {_NAMES} image"
        raise UnsupportedFile(why_unsupported(path) + advice)
    if not path.is_file():
        raise InputError("it is not an ordinary file")
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise InputError("it is empty")
    if named.signatures and not start.startswith(named.signatures):
        if not any(start):
            raise InputError("it is damaged or not fully copied, as it begins with zeros")
        real = [suffix for suffix, other in _ALL.items() if start.startswith(other.signatures)]
        advice = f"; it looks like {_ALL[real[0]].name}, so rename it to {real[0]}" if real else ""
        raise UnsupportedFile(f"it is not a {named.name} file, despite its name{advice}")
    return named


def why_unsupported(path: Path) -> str:
    if name := _UNSUPPORTED.get(path.suffix.lower()):
        return f"it is in a format that is not supported ({name}); export it as OME-TIFF"
    return "its format is not supported"


def is_video(path: Path) -> bool:
    return _ALL.get(path.suffix.lower()) is _VIDEO


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def ndtiff_in(path: Path) -> Path | None:
    """Return the first file of an NDTiff set whose top folder this is."""
    if not (folder := path / "Full resolution").joinpath("NDTiff.index").is_file():
        return None
    return next(filter(is_image, entries_in(folder)), None)


def is_plain_folder(path: Path) -> bool:
    """Tell a folder of files from one that is an image itself."""
    if not path.is_dir():
        return False
    return not (is_zarr(path) or path.suffix.lower() == ".zarr" or ndtiff_in(path))


def is_image(path: Path) -> bool:
    """Go by the name, and leave out hidden files."""
    is_named = not is_plain_folder(path) if path.is_dir() else path.suffix.lower() in _IMAGES
    return is_named and not path.name.startswith(".")


def entries_in(folder: Path) -> list[Path]:
    """List what a folder holds, 2 before 10, leaving out what is hidden."""
    if not folder.is_dir():
        raise InputError(f"There is no folder at {folder}.")
    return sorted((path for path in folder.iterdir() if path.name[0] != "."), key=natural_order)


def images_in(folder: Path) -> list[Path]:
    entries = entries_in(folder)
    if not (images := list(filter(is_image, entries))):
        others = [path for path in entries if path.suffix.lower() in _UNSUPPORTED]
        cause = f" {others[0].name} is left out: {why_unsupported(others[0])}." if others else ""
        raise InputError(f"The folder {folder} holds no {_NAMES} images.{cause}")
    return images


def natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name.lower())


def stem(path: Path) -> str:
    """Return a file's name without its extension, of which ".ome" is a part."""
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def without_extensions(name: str) -> str:
    """Take the extension off each file's name in a stack's name."""
    endings = "|".join(map(re.escape, [*_ALL, ".zarr"]))
    return re.sub(rf"(?<=.)(\.ome)?({endings})(?=$|, | \+)", "", name, flags=re.IGNORECASE)
