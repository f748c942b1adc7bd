"""Reading the planes of a TIFF, or of a set of them."""

import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_nlbayes.io.formats.tiff_integrity import check_page
from napari_nlbayes.io.scene import Scene


def by_position(scene: Scene, file: tifffile.TiffFile, start: int) -> Scene:
    """Read planes that lie in a row: ImageJ gives those of a file over 4 GB no pages."""
    dtype, count = scene.dtype.newbyteorder(file.byteorder), math.prod(scene.shape[scene.split :])

    def read(index: tuple[int, ...]) -> NDArray[Any]:
        offset = start + _page_number(index, scene) * count * dtype.itemsize
        return file.filehandle.read_array(dtype, count, offset)

    return replace(scene, read=read)


def by_page(scene: Scene, file: tifffile.TiffFile, pages: Sequence[Any]) -> Scene:
    """Read a page for each block. None stands for one that was not acquired."""
    present = [page for page in pages if page is not None]
    for page in present:
        check_page(page)

    def read(index: tuple[int, ...]) -> NDArray[Any]:
        page = pages[_page_number(index, scene)]
        # The other files of a set are kept closed, as there may be thousands.
        handle = page.parent.filehandle
        with closing(handle) if handle.closed else nullcontext():
            handle.open()
            return np.asarray(page.asarray())

    others = {page.parent.filehandle.path for page in present} - {file.filehandle.path}
    return replace(
        scene,
        read=read,
        companions=tuple(map(Path, sorted(others))),
        acquired=np.reshape([page is not None for page in pages], scene.shape[: scene.split]),
    )


def _page_number(index: tuple[int, ...], scene: Scene) -> int:
    return int(np.ravel_multi_index(index, scene.shape[: scene.split])) if index else 0
