"""Calibration and channels as each flavour of TIFF states them, as fields of a `Scene`."""

import math
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from napari_nlbayes.io.layout import DESCRIPTION_KEY, parse_description
from napari_nlbayes.io.scene import check_size
from napari_nlbayes.io.units import hex_colour, micrometres, seconds

_Fields = dict[str, Any]

# Coarser than this, a plain TIFF's resolution is meant for a printer.
_MAX_PLAIN_PIXEL = 20.0
# What ImageJ shows if a composite has no lookup tables.
_COMPOSITE_COLOURS = ("#ff0000", "#00ff00", "#0000ff", "#ffffff", "#00ffff", "#ff00ff", "#ffff00")


def ome_images(file: tifffile.TiffFile) -> list[ElementTree.Element]:
    """Return the OME description of each image, once its claimed size has been checked."""
    if not file.is_ome:
        return []
    images = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image")
    for pixels in (element for image in images for element in image.findall("{*}Pixels")):
        sizes = [int(pixels.get(f"Size{axis}", 1)) for axis in "YXZCT"]
        check_size(sizes[0], sizes[1], math.prod(sizes))
    return [image for image in images if image.find("{*}Pixels/{*}TiffData") is not None]


def of_series(file: tifffile.TiffFile, number: int, images: list[ElementTree.Element]) -> _Fields:
    series = file.series[number]
    if series.kind == "lsm":
        return _lsm(file.lsm_metadata or {})
    if series.kind == "ome":
        return _ome(images[number])
    if series.kind == "mmstack":
        stated = _ome(images[0]) if images else _imagej(file, series.keyframe)
        return stated | _micro_manager((file.micromanager_metadata or {})["Summary"])
    if series.kind == "shaped" and (
        own := (file.shaped_metadata or ())[number].get(DESCRIPTION_KEY)
    ):
        return {
            "axes": own["axes"],
            "sizes": own["pixel_size"],
            "interval": own["frame_interval"],
            "description": own,
        }
    return _imagej(file, series.keyframe) if file.is_imagej else _plain(series.keyframe)


def _ome(image: ElementTree.Element) -> _Fields:
    (pixels,) = image.findall("{*}Pixels")
    channels = pixels.findall("{*}Channel")

    def size(axis: str) -> float | None:
        name = f"PhysicalSize{axis}"
        return micrometres(pixels.get(name), pixels.get(f"{name}Unit", "µm"))

    # A colour is RGBA in one signed integer.
    colours = [channel.get("Color") for channel in channels]
    return {
        "name": image.get("Name", ""),
        "sizes": {axis: size(axis) for axis in "ZYX"},
        "interval": seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")),
        "names": [channel.get("Name") for channel in channels],
        "colours": [rgba and f"#{int(rgba) >> 8 & 0xFFFFFF:06x}" for rgba in colours],
        "description": parse_description(image.findtext("{*}Description", "")),
    }


def _imagej(file: tifffile.TiffFile, page: tifffile.TiffPage) -> _Fields:
    metadata = file.imagej_metadata or {}
    unit, channels = metadata.get("unit"), metadata.get("channels", 1)
    labels = np.atleast_1d(metadata.get("Labels", [])).tolist()
    # Labels that differ from slice to slice name planes, not channels.
    are_names = channels > 1 and labels == labels[:channels] * (len(labels) // channels)
    tables = np.reshape(metadata.get("LUTs", []), (-1, 3, 256))
    colours = [hex_colour(table[:, 254:].max(axis=1)) for table in tables]
    is_composite = metadata.get("mode") == "composite"
    return {
        "sizes": {
            "Z": micrometres(metadata.get("spacing"), metadata.get("zunit", unit)),
            "Y": micrometres(_step(page, "Y"), metadata.get("yunit", unit)),
            "X": micrometres(_step(page, "X"), unit),
        },
        "interval": seconds(metadata.get("finterval"), metadata.get("tunit", "s")),
        "names": labels[:channels] if are_names else (),
        "colours": colours or (_COMPOSITE_COLOURS[:channels] if is_composite else ()),
        "description": parse_description(str(metadata.get("Info", ""))),
    }


def _plain(page: tifffile.TiffPage) -> _Fields:
    unit = {2: 25_400, 3: 10_000}.get(page.tags.valueof("ResolutionUnit"), 0)
    sizes = {axis: _step(page, axis) * unit for axis in "YX"}
    return {"sizes": sizes if max(sizes.values()) < _MAX_PLAIN_PIXEL else {}}


def _step(page: tifffile.TiffPage, axis: str) -> float:
    pixels, length = page.tags.valueof(f"{axis}Resolution", (0, 0))
    return float(pixels and length / pixels)


def _lsm(metadata: _Fields) -> _Fields:
    channels = metadata.get("ChannelColors", {})
    return {
        "sizes": {axis: micrometres(metadata[f"VoxelSize{axis}"], "m") for axis in "ZYX"},
        "interval": seconds(metadata.get("TimeIntervall"), "s"),
        "names": channels.get("ColorNames", ()),
        "colours": [hex_colour(colour) for colour in channels.get("Colors", ())],
    }


def _micro_manager(summary: _Fields) -> _Fields:
    fields: _Fields = {"name": ""}
    if names := summary.get("ChNames"):
        fields["names"] = [str(name) for name in names]
    if colours := summary.get("ChColors"):
        fields["colours"] = [f"#{int(argb) & 0xFFFFFF:06x}" for argb in colours]
    return fields
