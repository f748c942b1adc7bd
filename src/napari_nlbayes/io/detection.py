"""Which files are images, and of what format."""

import re
from dataclasses import dataclass
from pathlib import Path

from napari_nlbayes.errors import InputError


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
_IMAGES = {
    **dict.fromkeys((".tif", ".tiff", ".btf", ".tf8", ".lsm"), _TIFF),
    ".czi": Format("CZI", "czi", (b"ZISRAWFILE",), "pylibCZIrw"),
    ".lif": Format("LIF", "lif", (b"\x70\0\0\0",)),
    # The oldest ND2 files are JPEG 2000.
    ".nd2": Format("ND2", "nd2", (b"\xda\xce\xbe\x0a", b"\0\0\0\x0cjP")),
    ".oib": Format("OIB", "oif", (b"\xd0\xcf\x11\xe0",)),
    ".oif": Format("OIF", "oif"),
    ".png": Format("PNG", "png", (b"\x89PNG",)),
}
_ALL = _IMAGES | dict.fromkeys((".avi", ".mp4"), Format("video", "video", package="av"))
_NAMES = "TIFF, LSM, CZI, LIF, ND2, OIB, OIF, OME-Zarr or PNG"


def format_of(path: Path) -> Format:
    """Go by the file's name, and refuse a file whose content is something else."""
    if is_zarr(path):
        return _ZARR
    if path.is_dir():
        raise InputError("it is not an OME-Zarr folder, despite its name")
    if (named := _ALL.get(path.suffix.lower())) is None:
        raise InputError(f"it is not a {_NAMES} image, or an AVI or MP4 video")
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise InputError("it is empty")
    if named.signatures and not start.startswith(named.signatures):
        real = [suffix for suffix, other in _ALL.items() if start.startswith(other.signatures)]
        advice = f"; it looks like {_ALL[real[0]].name}, so rename it to {real[0]}" if real else ""
        raise InputError(f"it is not a {named.name} file, despite its name{advice}")
    return named


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup"))


def is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path) and path.suffix.lower() != ".zarr"


def is_image(path: Path) -> bool:
    """Go by the name, and leave out hidden files."""
    is_named = not is_plain_folder(path) if path.is_dir() else path.suffix.lower() in _IMAGES
    return is_named and not path.name.startswith(".")


def images_in(folder: Path) -> list[Path]:
    """List a folder's images, 2 before 10, leaving out hidden ones."""
    if not folder.is_dir():
        raise InputError(f"There is no folder at {folder}.")
    paths = list(filter(is_image, folder.iterdir()))
    if not paths:
        raise InputError(f"The folder {folder} holds no {_NAMES} images.")
    return sorted(
        paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name.lower())
    )


def stem(path: Path) -> str:
    """Return a file's name without its extension, of which ".ome" is a part."""
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)
