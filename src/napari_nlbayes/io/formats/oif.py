"""Olympus OIB, and OIF with its folder of planes."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import oiffile
import tifffile
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.scene import CUT_SHORT, WAVELENGTH, Scene, check_size
from napari_nlbayes.io.units import hex_colour, micrometres, seconds

_LETTERS = {"C": "C", "Z": "Z", "T": "T", "L": WAVELENGTH}


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    file = resources.enter_context(oiffile.OifFile(path))
    if not file.series:
        raise InputError(f"its planes are missing; keep the folder {path.name}.files beside it")
    # Any further series is a reference picture, with no calibration of its own.
    planes = file.series[0]
    if len(planes) < math.prod(planes.shape):
        raise InputError(CUT_SHORT)
    names = dict(zip(map(tuple, planes.indices), planes, strict=True))
    with file.open_file(planes[0]) as handle, tifffile.TiffFile(handle, name=planes[0]) as first:
        page = first.pages.first
        check_size(page.imagelength, page.imagewidth, page.size)

    def read(index: tuple[int, ...]) -> NDArray[Any]:
        return file.asarray(names[index])

    settings = file.mainfile
    by_code = {
        axis["AxisCode"]: axis
        for name, axis in settings.items()
        if name.startswith("Axis") and name.endswith("Parameters Common")
    }
    # Each file holds the two axes scanned first, which are X and Z in an XZ scan.
    rows = next((axis for axis in "YZT" if axis in file.axes and axis not in planes.axes), "Y")
    channels = [
        settings.get(f"Channel {number} Parameters", {})
        for number in range(1, dict(zip(planes.axes, planes.shape, strict=True)).get("C", 1) + 1)
    ]
    return [
        Scene(
            "".join(_LETTERS.get(axis, "N") for axis in planes.axes) + rows + "X",
            (*planes.shape, *page.shape),
            np.dtype(page.dtype),
            len(planes.shape),
            read,
            sizes={axis: micrometres(*_step(by_code[axis])) for axis in "ZYX"},
            interval=seconds(*_step(by_code["T"])),
            names=[_name(channel) for channel in channels],
            colours=[_colour(file, name) for name in sorted(file.glob("*LUT*.lut"))],
            plane=rows + "X",
            companions=tuple(path.parent.resolve() / name for name in planes if not file.is_oib),
        )
    ]


def _step(axis: dict[str, Any]) -> tuple[float, str]:
    steps = axis["MaxSize"] - 1
    length = axis["EndPosition"] - axis["StartPosition"]
    return length / steps if steps > 0 else 0, axis["PixUnit"]


def _name(channel: dict[str, Any]) -> str:
    dye = str(channel.get("DyeName", ""))
    return dye if dye not in ("", "None", "(null)") else str(channel.get("CH Name", ""))


def _colour(file: oiffile.OifFile, name: str) -> str | None:
    with file.open_file(name) as handle:
        table = oiffile.SettingsFile(handle, name).get("ColorLUTData")
    # Each entry is blue, green, red and a spare byte.
    return None if table is None else hex_colour(np.max(table, axis=0)[2::-1])
