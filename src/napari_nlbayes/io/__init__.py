"""Image files, one module a format."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from napari_nlbayes.atomic import atomic_file
from napari_nlbayes.io import png, tiff, video
from napari_nlbayes.stack import Stack

_READERS = {
    ".tif": tiff.read,
    ".tiff": tiff.read,
    ".png": png.read,
    ".avi": video.read,
    ".mp4": video.read,
}
_WRITERS = {".tif": tiff.write, ".tiff": tiff.write, ".png": png.write}
SUFFIXES = tuple(_WRITERS)


def read(path: str | os.PathLike[str]) -> list[Stack]:
    """Read a TIFF, PNG, AVI or MP4 file into one `Stack` for each scene.

    Raises
    ------
    ValueError
        If the file is missing, damaged or of another format.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"There is no file at {path}.")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"{path.name} is not a TIFF, PNG, AVI or MP4 file.")
    try:
        return reader(path)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Decoders raise all kinds of errors on a damaged file.
        raise ValueError(f"{path.name} cannot be read: {str(error).rstrip('.')}.") from error


def write(path: Path, stack: Stack, record: Mapping[str, Any]) -> None:
    """Write a stack atomically, with the record of how it was made where the format allows."""
    with atomic_file(path) as file:
        _WRITERS[path.suffix.lower()](file, stack, record)


def images_in(folder: Path) -> list[Path]:
    """List a folder's TIFF and PNG files, 2 before 10, leaving out hidden ones."""
    if not folder.is_dir():
        raise ValueError(f"There is no folder at {folder}.")
    paths = [
        path
        for path in folder.iterdir()
        if path.suffix.lower() in SUFFIXES and path.is_file() and not path.name.startswith(".")
    ]
    if not paths:
        raise ValueError(f"The folder {folder} holds no TIFF or PNG files.")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))
