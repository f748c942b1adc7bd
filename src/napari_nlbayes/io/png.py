"""PNG: one grey or colour plane of 8 or 16 bits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from napari_nlbayes.stack import Stack


def read(path: Path) -> list[Stack]:
    pixels = imagecodecs.png_decode(path.read_bytes())
    axes = "YX" if pixels.ndim == 2 else "YXC" if pixels.shape[2] == 2 else "YXS"
    return [Stack(pixels, axes, name=path.name)]


def can_hold(stack: Stack) -> bool:
    is_picture = stack.axes in ("YX", "YXS")
    return is_picture and stack.data.dtype.kind == "u" and stack.data.dtype.itemsize <= 2


def write(file: BinaryIO, stack: Stack, record: Mapping[str, Any]) -> None:
    file.write(imagecodecs.png_encode(np.ascontiguousarray(stack.data)))
