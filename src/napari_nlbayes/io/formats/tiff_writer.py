"""Writing ImageJ TIFF and OME-TIFF: uncompressed, so that planes can come in any order."""

import math
import os
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_nlbayes import __version__
from napari_nlbayes.io.layout import Layout
from napari_nlbayes.stack import PlaneIndex, Stack

# Beyond this, the pages of a classic TIFF cannot be addressed.
_LARGEST_CLASSIC_BYTES = 2**32 - 2**25
_PAGE_BYTES = 256
_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_OME_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"


class TiffWriter:
    """Makes the whole file at once, empty, and then fills in its planes."""

    def __init__(self, path: Path, stack: Stack, dtype: np.dtype[Any], ome: bool) -> None:
        samples = "S" * ("S" in stack.axes)
        is_rgb24 = dtype == np.uint8 and stack.length("S") == 3 and "C" not in stack.axes
        self._is_imagej = not ome and dtype.name in _IMAGEJ_TYPES and (is_rgb24 or not samples)
        own_order = dict.fromkeys(a for a in stack.axes.replace("N", "T") if a in "TZC")
        order = "".join(axis for axis in "TZC" if axis not in own_order) + "".join(own_order)
        # OME has no 64-bit integers and no half floats.
        dtype = np.dtype({"i8": "f8", "u8": "f8", "f2": "f4"}.get(dtype.str[1:], dtype.str[1:]))
        self._layout = Layout(stack, ("TZC" if self._is_imagej else order) + "YX" + samples, dtype)
        if not path.exists():
            self._create(path)
        with tifffile.TiffFile(path, is_ome=False, is_imagej=False) as file:
            self._start = file.pages.first.dataoffsets[0]
        self._file = path.open("r+b")

    def put(self, index: PlaneIndex, plane: NDArray[Any]) -> None:
        position, pixels = self._layout.place(index, plane)
        sample, shape = position.pop("S", None), self._layout.shape
        page = int(np.ravel_multi_index(tuple(position.values()), shape[:3]))
        offset = self._start + page * math.prod(shape[3:]) * pixels.itemsize
        if sample is not None:
            self._file.seek(offset)
            picture = np.empty(shape[3:], pixels.dtype)
            self._file.readinto(picture.data)
            picture[..., sample] = pixels
            pixels = picture
        self._file.seek(offset)
        self._file.write(pixels.data)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def finish(self) -> None:
        self.sync()

    def close(self) -> None:
        self._file.close()

    def _create(self, path: Path) -> None:
        layout = self._layout
        size = math.prod(layout.shape) * layout.dtype.itemsize
        is_large = size + math.prod(layout.shape[:3]) * _PAGE_BYTES > _LARGEST_CLASSIC_BYTES
        photometric = "rgb" if "S" in layout.axes else "minisblack"
        # ImageJ itself saves a large stack with one page, and finds the planes by position.
        flavour = _imagej(layout, is_large) if self._is_imagej else _ome(layout, is_large)
        # The samples are spelt out, or planes of one column would be taken for them.
        shape = (*layout.shape, 1)[: 5 + (self._is_imagej or "S" in layout.axes)]
        tifffile.imwrite(path, shape=shape, dtype=layout.dtype, photometric=photometric, **flavour)


def _imagej(layout: Layout, is_large: bool) -> dict[str, Any]:
    sizes, counts = layout.stack.pixel_size, layout.sizes
    names, colours = zip(*layout.channels(), strict=True)
    units = {axis: "um" if axis in sizes else "pixel" for axis in "ZYX"}
    metadata = {
        "axes": "TZCYXS",
        "unit": units["X"] if sizes else None,
        "yunit": units["Y"] if units["Y"] != units["X"] else None,
        "zunit": units["Z"] if units["Z"] != units["X"] and counts["Z"] > 1 else None,
        "spacing": sizes.get("Z"),
        "finterval": layout.frame_interval,
        "mode": "composite" if counts["C"] > 1 else None,
        "Info": layout.description_text(),
        "Labels": list(names) * (counts["T"] * counts["Z"]) if all(names) else None,
        "LUTs": [_lookup_table(colour) for colour in colours] if all(colours) else None,
    }
    return {
        "imagej": True,
        "truncate": is_large,
        "resolution": (1 / sizes.get("X", 1), 1 / sizes.get("Y", 1)),
        "metadata": {key: value for key, value in metadata.items() if value is not None},
    }


def _lookup_table(colour: str) -> NDArray[np.uint8]:
    table: NDArray[np.uint8] = np.linspace(0, list(bytes.fromhex(colour[1:])), 256).T.astype("u1")
    return table


def _ome(layout: Layout, is_large: bool) -> dict[str, Any]:
    counts, samples = layout.sizes, layout.sizes.get("S", 1)
    root = ElementTree.Element("OME", xmlns=_OME_NAMESPACE, Creator=f"napari-nlbayes {__version__}")
    image = _add(root, "Image", ID="Image:0")
    _add(image, "Description").text = layout.description_text()
    pixels = _add(
        image,
        "Pixels",
        ID="Pixels:0",
        DimensionOrder=layout.axes[4::-1],
        Type={"float32": "float", "float64": "double"}.get(layout.dtype.name, layout.dtype.name),
        Interleaved="true" if samples > 1 else None,
        TimeIncrement=layout.frame_interval,
        **{f"Size{axis}": counts[axis] * (samples if axis == "C" else 1) for axis in "XYZCT"},
        **{f"PhysicalSize{axis}": size for axis, size in layout.stack.pixel_size.items()},
    )
    for number, (name, colour) in enumerate(layout.channels()):
        _add(
            pixels,
            "Channel",
            ID=f"Channel:0:{number}",
            Name=name,
            SamplesPerPixel=samples,
            Color=colour and int.from_bytes(bytes.fromhex(f"{colour[1:]}ff"), signed=True),
        )
    _add(pixels, "TiffData", IFD=0, PlaneCount=math.prod(layout.shape[:3]))
    xml = ElementTree.tostring(root, "UTF-8", xml_declaration=True)
    return {"description": xml, "metadata": None, "ome": False, "bigtiff": is_large}


def _add(parent: ElementTree.Element, tag: str, **attributes: Any) -> ElementTree.Element:
    known = {name: str(value) for name, value in attributes.items() if value is not None}
    return ElementTree.SubElement(parent, tag, known)
