"""TIFF, with the axes and calibration of its ImageJ and OME flavours."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import tifffile

from napari_nlbayes.stack import Stack, guess_axes

_MICROMETRES = {
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "um", "micron", "microns"), 1.0),
    "nm": 1e-3,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0, "hr": 3600.0}
_KEY = "napari_nlbayes"
# Readers disagree about larger files unless they are BigTIFF, which ImageJ's flavour cannot be.
_LARGEST_CLASSIC_BYTES = 2**32 - 2**25


def read(path: Path) -> list[Stack]:
    with tifffile.TiffFile(path) as file:
        stacks = [_scene(file, number, path.name) for number in range(len(file.series))]
        _check_complete(file, stacks)
    return stacks


def write(file: BinaryIO, stack: Stack, record: Mapping[str, Any]) -> None:
    """Write an ImageJ hyperstack if the axes allow, or else a plain TIFF that keeps the shape."""
    sizes = stack.pixel_size
    resolution = (1 / sizes["X"], 1 / sizes["Y"]) if "X" in sizes and "Y" in sizes else None
    description = {
        "axes": stack.axes,
        "pixel_size": dict(sizes),
        "channel_names": stack.channel_names,
        "frame_interval": stack.frame_interval,
        "record": record,
    }
    if re.fullmatch("T?Z?C?YX", stack.axes) and stack.data.nbytes < _LARGEST_CLASSIC_BYTES:
        metadata = {
            "axes": stack.axes,
            "unit": "um" if sizes else None,
            "spacing": sizes.get("Z"),
            "finterval": stack.frame_interval,
            "Info": json.dumps({_KEY: description}, indent=1),
        }
        metadata = {key: value for key, value in metadata.items() if value is not None}
        tifffile.imwrite(file, stack.data, imagej=True, resolution=resolution, metadata=metadata)
        return
    tifffile.imwrite(
        file,
        stack.data,
        photometric="rgb" if stack.axes.endswith("YXS") else "minisblack",
        resolution=resolution and (resolution[0] * 1e4, resolution[1] * 1e4),
        resolutionunit="centimeter" if resolution else None,
        metadata={_KEY: description},
    )


def _scene(file: tifffile.TiffFile, number: int, name: str) -> Stack:
    series = file.series[number]
    stack = Stack(series.asarray(), _axes(series), name=name)
    if series.kind == "shaped" and (own := (file.shaped_metadata or ())[number].get(_KEY)):
        names = tuple(own["channel_names"])
        return Stack(stack.data, own["axes"], own["pixel_size"], names, name, own["frame_interval"])
    if series.kind == "ome":
        return _with_ome_metadata(stack, file.ome_metadata or "", number)
    if file.imagej_metadata:
        return _with_imagej_metadata(stack, file.imagej_metadata, series.keyframe)
    return stack


def _axes(series: tifffile.TiffPageSeries) -> str:
    axes = series.axes
    # Samples stored plane by plane are channels: tifffile saves any 3 or 4 planes that way.
    if not axes.endswith("S") or series.keyframe.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        axes = axes.replace("S", "N" if "C" in axes else "C")
    letters = ""
    for axis, guess in zip(axes, guess_axes(series.shape, rgb=axes.endswith("S")), strict=True):
        unlabelled = guess if guess not in axes + letters and axis in "QI" else "N"
        letters += axis if axis in "TZCYXS" else unlabelled
    return letters


def _with_imagej_metadata(stack: Stack, metadata: dict[str, Any], page: tifffile.TiffPage) -> Stack:
    unit = metadata.get("unit")
    sizes = {"Z": _convert(metadata.get("spacing"), metadata.get("zunit", unit), _MICROMETRES)}
    for axis, own_unit in (("Y", metadata.get("yunit", unit)), ("X", unit)):
        pixels, length = page.tags.valueof(f"{axis}Resolution", (0, 0))
        sizes[axis] = _convert(pixels and length / pixels, own_unit, _MICROMETRES)
    interval = _convert(metadata.get("finterval"), metadata.get("tunit", "s"), _SECONDS)
    return _calibrated(stack, sizes, interval)


def _with_ome_metadata(stack: Stack, xml: str, number: int) -> Stack:
    pixels = _as_list(tifffile.xml2dict(xml)["OME"]["Image"])[number]["Pixels"]
    sizes = {
        axis: _convert(
            pixels.get(f"PhysicalSize{axis}"),
            pixels.get(f"PhysicalSize{axis}Unit", "µm"),
            _MICROMETRES,
        )
        for axis in "ZYX"
    }
    interval = _convert(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"), _SECONDS)
    channels = _as_list(pixels.get("Channel", []))
    if "C" in stack.axes and all("Name" in channel for channel in channels):
        stack = replace(stack, channel_names=tuple(str(channel["Name"]) for channel in channels))
    return _calibrated(stack, sizes, interval)


def _calibrated(stack: Stack, sizes: dict[str, float | None], interval: float | None) -> Stack:
    known = {axis: size for axis, size in sizes.items() if size and axis in stack.axes}
    return replace(stack, pixel_size=known, frame_interval=interval if "T" in stack.axes else None)


def _convert(value: Any, unit: Any, factors: Mapping[str, float]) -> float | None:
    factor = factors.get(str(unit).lower())
    return abs(float(value)) * factor if value and factor else None


def _as_list(element: Any) -> list[dict[str, Any]]:
    return element if isinstance(element, list) else [element]


def _check_complete(file: tifffile.TiffFile, stacks: list[Stack]) -> None:
    """Refuse a file that was cut short, of which tifffile returns what is left."""
    if not stacks:
        raise ValueError("it holds no image")
    handle, layout = file.filehandle, file.tiff
    handle.seek(file.pages.next_page_offset or 0)
    link = handle.read(layout.offsetsize)
    next_page = int.from_bytes(link, "little" if layout.byteorder == "<" else "big")
    planes = sum(1 for stack in stacks for _ in stack.planes())
    promised = (file.imagej_metadata or {}).get("images", 1)
    if len(link) < layout.offsetsize or next_page >= handle.size or planes < promised:
        raise ValueError("it is cut short, so some planes are missing")
