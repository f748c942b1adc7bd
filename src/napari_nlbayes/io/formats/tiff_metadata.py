"""Calibration and channels as each flavour of TIFF states them, as fields of a `Scene`."""

import math
from typing import Any

import numpy as np
import tifffile

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.formats import metamorph, micro_manager
from napari_nlbayes.io.formats.ome_xml import OmeImage
from napari_nlbayes.io.layout import DESCRIPTION_KEY, parse_description
from napari_nlbayes.io.scene import CUT_SHORT, Scene
from napari_nlbayes.io.units import hex_colour, micrometres, seconds

_Fields = dict[str, Any]

# Coarser than this, a plain TIFF's resolution is meant for a printer.
_MAX_PLAIN_PIXEL = 20.0
# What ImageJ shows if a composite has no lookup tables.
_COMPOSITE_COLOURS = ("#ff0000", "#00ff00", "#0000ff", "#ffffff", "#00ffff", "#ff00ff", "#ffff00")


def of_series(
    file: tifffile.TiffFile, number: int, scene: Scene, images: list[OmeImage]
) -> _Fields:
    series = file.series[number]
    if series.kind == "lsm":
        return _lsm(file.lsm_metadata or {})
    if series.kind == "mmstack":
        stated = images[0].fields() if images else _imagej(file, series.keyframe)
        stages = {"stage_positions": [image.stage_position() for image in images]}
        return stated | stages | micro_manager.of_stack(file)
    if series.kind == "ndtiff":
        return micro_manager.of_ndtiff(file)
    if series.kind == "stk":
        return metamorph.of_stk(file, scene)
    if file.is_metaseries and not file.is_imagej:
        return metamorph.of_tiff(series, scene)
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


def out_of_date(file: tifffile.TiffFile, images: list[OmeImage]) -> tuple[dict[str, int], _Fields]:
    """Return the pages along each axis that a description claims, and what still holds of it."""
    page = file.pages.first
    if images:
        first, *others = images
        fields = first.fields()
        # Planes of another size may have been scaled as well as cropped.
        is_same_size = (first.size("Y"), first.size("X")) == (page.imagelength, page.imagewidth)
        sizes = {axis: fields["sizes"][axis] for axis in "YX" if is_same_size}
        return ({"R": len(images)} if others else {}) | first.layout(), {"sizes": sizes}
    if metadata := file.imagej_metadata:
        names = {"T": "frames", "Z": "slices", "C": "channels"}
        layout = {axis: metadata[name] for axis, name in names.items() if name in metadata}
        sizes = _imagej(file, page)["sizes"]
        return layout or {"I": metadata.get("images", 1)}, {"sizes": sizes | {"Z": None}}
    if page.shaped_description is None:
        raise InputError(CUT_SHORT)
    counts, axes = (shaped(file).get(key, "")[: -page.ndim] for key in ("shape", "axes"))
    is_named = len(set(axes)) == len(counts)
    layout = dict(zip(axes, counts, strict=True)) if is_named else {"I": math.prod(counts)}
    return layout, _plain(page)


def shaped(file: tifffile.TiffFile) -> _Fields:
    """Return what tifffile wrote of the first array."""
    return tifffile.tifffile.shaped_description_metadata(file.pages.first.shaped_description or "")


def _imagej(file: tifffile.TiffFile, page: tifffile.TiffPage) -> _Fields:
    metadata = file.imagej_metadata or {}
    unit, channels = metadata.get("unit"), metadata.get("channels", 1)
    labels = np.atleast_1d(metadata.get("Labels", [])).tolist()
    # Labels that differ from slice to slice name planes, not channels.
    are_names = channels > 1 and labels == labels[:channels] * (len(labels) // channels)
    tables = np.reshape(metadata.get("LUTs", []), (-1, 3, 256))
    colours = [hex_colour(table[:, 254:].max(axis=1)) for table in tables]
    is_composite = metadata.get("mode") == "composite"
    sizes = {
        # ImageJ leaves out a step of 1.
        "Z": micrometres(metadata.get("spacing", 1), metadata.get("zunit", unit)),
        "Y": micrometres(_step(page, "Y"), metadata.get("yunit", unit)),
        "X": micrometres(_step(page, "X"), unit),
    }
    origins = {axis: metadata.get(f"{axis.lower()}origin", 0) for axis in sizes}
    return {
        "sizes": sizes,
        "translation": {a: -origins[a] * size for a, size in sizes.items() if size and origins[a]},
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
