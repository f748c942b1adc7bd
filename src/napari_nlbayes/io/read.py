"""Reading a file, a folder or a list of files."""

import os
from collections.abc import Sequence
from pathlib import Path

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import images_in, is_plain_folder
from napari_nlbayes.io.opening import open_stacks
from napari_nlbayes.io.series import open_folder, open_list
from napari_nlbayes.stack import Stack

_Path = str | os.PathLike[str]


def read(path: _Path | Sequence[_Path], *, lazy: bool | None = None) -> list[Stack]:
    """Read a microscope's file into one `Stack` for each scene or position.

    Parameters
    ----------
    path
        An image file, an OME-Zarr folder or a video. A folder of numbered images is read as one
        stack for each well, field or position, and a list of images as one stack.
    lazy
        Whether `Stack.data` is a dask array, which reads planes as they are needed, or a NumPy
        array. By default, files of more than 64 MiB of pixels are lazy.

    Raises
    ------
    InputError
        If the file is missing, damaged or of another format.
    """
    if not isinstance(path, str | os.PathLike):
        names = list(path)
        if not names or not all(isinstance(name, str | os.PathLike) for name in names):
            raise InputError("There are no files to read; give a path or a list of them.")
        return open_list([Path(name).expanduser() for name in names], lazy)
    path = Path(path).expanduser()
    if is_plain_folder(path):
        return open_folder(images_in(path), path.resolve().name, lazy)
    return open_stacks(path, lazy)
