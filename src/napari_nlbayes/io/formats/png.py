"""PNG: one grey or colour plane of 8 or 16 bits."""

import struct
from contextlib import ExitStack
from pathlib import Path

import imagecodecs
import numpy as np

from napari_nlbayes.core.files import atomic_file
from napari_nlbayes.io.scene import Scene, check_size
from napari_nlbayes.stack import Stack


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    encoded = path.read_bytes()
    columns, rows = struct.unpack_from(">II", encoded, 16)
    check_size(rows, columns, rows * columns)
    pixels = imagecodecs.png_decode(encoded)
    return [
        Scene.of(pixels, "YX" if pixels.ndim == 2 else "YXC" if pixels.shape[2] == 2 else "YXS")
    ]


def can_hold(stack: Stack) -> bool:
    is_picture = stack.axes in ("YX", "YXS")
    return is_picture and stack.data.dtype.kind == "u" and stack.data.dtype.itemsize <= 2


def write(path: Path, stack: Stack) -> None:
    with atomic_file(path) as file:
        file.write(imagecodecs.png_encode(np.ascontiguousarray(stack.data)))
