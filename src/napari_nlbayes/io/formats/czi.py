"""Zeiss CZI."""

import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from pylibCZIrw import czi

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.scene import CUT_SHORT, DETECTOR, Scene
from napari_nlbayes.io.units import micrometres, seconds

# Blocks, views, illuminations and rotations are separate acquisitions.
_LETTERS = {**dict.fromkeys("BVIR", "N"), "T": "T", "C": "C", "H": DETECTOR, "Z": "Z"}
_TYPES = {
    "Gray8": np.uint8,
    "Gray16": np.uint16,
    "Gray32Float": np.float32,
    "Bgr24": np.uint8,
    "Bgr48": np.uint16,
    "Bgr96Float": np.float32,
}
_SEGMENT = struct.Struct("<16sQQ")
_DIMENSIONS = "Metadata/Information/Image/Dimensions"


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    _check_complete(path)
    file = resources.enter_context(czi.open_czi(str(path)))
    root = ElementTree.fromstring(file.raw_metadata)
    box = file.total_bounding_box_no_pyramid
    counts = {axis: box[axis][1] for axis in _LETTERS if axis in box}
    types = set(file.pixel_types.values())
    if unknown := types - set(_TYPES):
        raise InputError(f"its pixels are of the unsupported type {unknown.pop()}")
    dtype = np.result_type(*(_TYPES[name] for name in types))
    samples = (3,) if any(name.startswith("Bgr") for name in types) else ()
    metadata = _calibration(root) | _channels(root)
    names = {e.get("Index"): e.get("Name") for e in root.iterfind(f"{_DIMENSIONS}/S/Scenes/Scene")}

    def scene(number: int | None, region: czi.Rectangle) -> Scene:
        def read(index: tuple[int, ...]) -> NDArray[Any]:
            bgr = file.read(region, dict(zip(counts, index, strict=True)), number)
            return np.broadcast_to(bgr[..., ::-1], (region.h, region.w, *(samples or (1,))))

        axes = "".join(_LETTERS[axis] for axis in counts) + "YX" + "S" * len(samples)
        shape = (*counts.values(), region.h, region.w, *samples)
        # An XZ or a line scan is stored as planes of one row.
        scanned = [axis for axis in "ZT" if counts[axis] > 1 and region.h == 1]
        plane, name = f"{(*scanned, 'Y')[0]}X", names.get(str(number)) or ""
        return Scene(axes, shape, dtype, len(counts), read, name=name, plane=plane, **metadata)

    regions = sorted(file.scenes_bounding_rectangle_no_pyramid.items())
    return [scene(*pair) for pair in regions] or [
        scene(None, file.total_bounding_rectangle_no_pyramid)
    ]


def _check_complete(path: Path) -> None:
    """Follow the chain of segments to the end: the library finds a cut only when it gets there."""
    start, size = 0, path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while start + _SEGMENT.size <= size:
            file.seek(start)
            name, allocated, used = _SEGMENT.unpack(file.read(_SEGMENT.size))
            if not name.startswith((b"ZISRAW", b"DELETED")):
                return
            if start + _SEGMENT.size + used > size:
                raise InputError(CUT_SHORT)
            start += _SEGMENT.size + allocated


def _calibration(root: ElementTree.Element) -> dict[str, Any]:
    distances = root.iterfind("Metadata/Scaling/Items/Distance")
    times = f"{_DIMENSIONS}/T/Positions"
    steps = np.diff([float(time) for time in root.findtext(f"{times}/List/Offsets", "").split()])
    interval = np.median(steps) if len(steps) else root.findtext(f"{times}/Interval/Increment")
    return {
        "sizes": {e.get("Id", ""): micrometres(e.findtext("Value"), "m") for e in distances},
        "interval": seconds(interval, "s"),
    }


def _channels(root: ElementTree.Element) -> dict[str, Any]:
    acquired = root.findall(f"{_DIMENSIONS}/Channels/Channel")
    shown = root.findall("Metadata/DisplaySetting/Channels/Channel")
    colours = [e.findtext("Color") for e in (shown if len(shown) >= len(acquired) else acquired)]
    return {
        "names": [element.get("Name") for element in acquired or shown],
        "colours": [argb and f"#{argb[-6:].lower()}" for argb in colours],
    }
