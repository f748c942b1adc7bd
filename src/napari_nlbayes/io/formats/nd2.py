"""Nikon ND2."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import nd2
import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.io.scene import POSITION, Scene
from napari_nlbayes.io.units import hex_colour, seconds

_LETTERS = {**{axis: axis for axis in "TZCYXS"}, "P": POSITION}


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    with nd2.ND2File(path) as file:
        if file.is_legacy:
            channels, sizes = [], {}
        else:
            channels, sizes = file.metadata.channels or [], _voxel_size(file)
        axes, shape, dtype, interval = "".join(file.sizes), file.shape, file.dtype, _interval(file)
    loops = [size for axis, size in zip(axes, shape, strict=True) if axis not in "CYXS"]

    def read(index: tuple[int, ...]) -> NDArray[Any]:
        # Open for one frame at a time, or its memory map would keep all that was read resident.
        with file:
            return file.read_frame(np.ravel_multi_index(index, loops) if index else 0).copy()

    return [
        Scene(
            "".join(_LETTERS.get(axis, "N") for axis in axes),
            shape,
            dtype,
            len(loops),
            read,
            sizes=sizes,
            interval=interval,
            names=[each.channel.name for each in channels],
            colours=[hex_colour(each.channel.color[:3]) for each in channels],
        )
    ]


def _voxel_size(file: nd2.ND2File) -> dict[str, float]:
    """Leave out the axes that are not calibrated, whose size nd2 reports as 1."""
    if not file.metadata.channels:
        return {}
    volume = file.metadata.channels[0].volume
    stated = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
    return {axis: size for axis, size, is_calibrated in stated if is_calibrated}


def _interval(file: nd2.ND2File) -> float | None:
    for loop in file.experiment:
        if loop.type in ("TimeLoop", "NETimeLoop"):
            phases = getattr(loop.parameters, "periods", [loop.parameters])
            # The measured period, since the one asked for is zero for "as fast as possible".
            periods = [phase.periodDiff.avg or phase.periodMs for phase in phases]
            if periods and max(periods) <= 1.01 * min(periods):
                return seconds(periods[0], "ms")
    return None
