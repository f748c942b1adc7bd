"""Reading TIFF in all its flavours, Zeiss LSM among them."""

import math
import struct
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.formats import tiff_metadata
from napari_nlbayes.io.scene import (
    CUT_SHORT,
    DETECTOR,
    POSITION,
    UNLABELLED,
    WAVELENGTH,
    Scene,
    check_size,
)
from napari_nlbayes.lazy import BlockReader

_DESCRIPTION = 270
_LETTERS = {
    **{axis: axis for axis in "TZCYXS"},
    **dict.fromkeys("RM", POSITION),
    **dict.fromkeys("QI", UNLABELLED),
    "E": WAVELENGTH,
    "H": DETECTOR,
}


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    file = resources.enter_context(tifffile.TiffFile(path))
    if not file.pages:
        raise InputError("it holds no image")
    page = file.pages.first
    check_size(page.imagelength, page.imagewidth, page.size)
    _check_description(file)
    ome_images = tiff_metadata.ome_images(file)
    if _is_frame_by_frame(file):
        file = resources.enter_context(tifffile.TiffFile(path, is_shaped=False))
    are_thumbnails = [series.keyframe.is_reduced for series in file.series]
    found = [
        replace(_scene(file, series), **tiff_metadata.of_series(file, number, ome_images))
        for number, series in enumerate(file.series)
        if not are_thumbnails[number] or all(are_thumbnails)
    ]
    _check_chain(file, found)
    return found


def _is_frame_by_frame(file: tifffile.TiffFile) -> bool:
    """Recognise planes that tifffile wrote in a loop, and so made a series each."""
    kinds = {(s.kind, s.shape, s.dtype, s.name, len(s)) for s in file.series}
    first = file.series[0]
    return len(file.series) > 1 and kinds == {("shaped", first.shape, first.dtype, "", 1)}


def _scene(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> Scene:
    shape, page = series.shape, series.keyframe
    letters = _LETTERS | ({"P": POSITION} if file.is_lsm else {})
    axes = "".join(letters.get(axis, "N") for axis in series.axes.upper())
    if axes.endswith("SYX") and _is_bare_array(file, series):
        axes = axes.replace("S", UNLABELLED)
    # Samples stored plane by plane are channels.
    is_colour = axes.endswith("S") and shape[-1] in (3, 4)
    is_composite = (file.imagej_metadata or {}).get("channels", 1) > 1 and "C" not in axes
    if not is_colour or is_composite or page.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        axes = axes.replace("S", "N" if "C" in axes else "C")
    split = next((n for n in range(len(shape)) if math.prod(shape[n:]) == page.size), 0)
    plane = "YX" if "Y" in axes else axes.replace("C", "")[-2:]
    dtype = series.dtype
    scene = Scene(axes, shape, dtype, split, lambda _: series.asarray(), plane=plane)

    if (start := series.dataoffset) is not None and series.parent is file:
        if start + series.nbytes > file.filehandle.size:
            raise InputError(CUT_SHORT)
        if not series.is_multifile:
            return replace(scene, read=_contiguous_reader(file, scene, start))
    pages = _complete_pages(series)
    companions = {page.parent.filehandle.path for page in pages if page} - {file.filehandle.path}
    return replace(
        scene,
        read=_page_reader(pages, scene) if split else scene.read,
        companions=tuple(map(Path, sorted(companions))),
    )


def _is_bare_array(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Recognise an array that tifffile saved with no axes: it marks any 3 or 4 planes as RGB."""
    return (
        file.pages.first.software.startswith("tifffile")
        and series.kind in ("shaped", "uniform", "generic")
        and not any("axes" in each for each in file.shaped_metadata or ())
    )


def _contiguous_reader(file: tifffile.TiffFile, scene: Scene, start: int) -> BlockReader:
    """Read by position alone: ImageJ gives the planes of a file over 4 GB no pages."""
    dtype, count = scene.dtype.newbyteorder(file.byteorder), math.prod(scene.shape[scene.split :])

    def read(index: tuple[int, ...]) -> NDArray[Any]:
        offset = start + _page_number(index, scene) * count * dtype.itemsize
        return file.filehandle.read_array(dtype, count, offset)

    return read


def _page_reader(pages: list[Any], scene: Scene) -> BlockReader:
    def read(index: tuple[int, ...]) -> NDArray[Any]:
        page = pages[_page_number(index, scene)]
        if page is None:
            return np.zeros(scene.shape[scene.split :], scene.dtype)
        # The other files of a set are kept closed, as there may be thousands.
        handle = page.parent.filehandle
        with closing(handle) if handle.closed else nullcontext():
            handle.open()
            return np.asarray(page.asarray())

    return read


def _page_number(index: tuple[int, ...], scene: Scene) -> int:
    return int(np.ravel_multi_index(index, scene.shape[: scene.split])) if index else 0


def _complete_pages(series: tifffile.TiffPageSeries) -> list[Any]:
    """List the pages, and refuse missing ones, which tifffile would fill with zeros."""
    pages = list(series)
    # Micro-Manager may skip planes on purpose, as for a channel imaged now and then.
    if series.kind != "mmstack" and (missing := sum(page is None for page in pages)):
        raise InputError(
            f"it lacks {missing} of its {len(pages)} planes; it is cut short, "
            "or the other files of its set are not beside it"
        )
    for page in filter(None, pages):
        end = page.dataoffsets[-1] + page.databytecounts[-1]
        if not page.offset or end > page.parent.filehandle.size:
            raise InputError(CUT_SHORT)
    return pages


def _check_description(file: tifffile.TiffFile) -> None:
    """Refuse a file cut within its description, which tifffile would take for a plain stack."""
    start, layout = file.pages.first.offset, file.tiff
    file.filehandle.seek(start)
    (count,) = struct.unpack(layout.tagnoformat, file.filehandle.read(layout.tagnosize))
    entries = struct.iter_unpack(
        layout.tagheaderformat, file.filehandle.read(count * layout.tagsize)
    )
    if (
        any(code == _DESCRIPTION for code, *_ in entries)
        and _DESCRIPTION not in file.pages.first.tags
    ):
        raise InputError("it is cut short, so its axes and calibration are missing")


def _check_chain(file: tifffile.TiffFile, found: list[Scene]) -> None:
    """Refuse a file whose list of pages was cut short, of which tifffile returns what is left."""
    handle, layout = file.filehandle, file.tiff
    if file.series[0].kind in ("imagej", "ome", "mmstack"):
        return
    handle.seek(file.pages.next_page_offset or 0)
    link = handle.read(layout.offsetsize)
    next_page = int.from_bytes(link, "little" if layout.byteorder == "<" else "big")
    planes = sum(math.prod(scene.shape) for scene in found) // file.pages.first.size
    promised = (file.imagej_metadata or {}).get("images", 1)
    if len(link) < layout.offsetsize or next_page >= handle.size or planes < promised:
        raise InputError(CUT_SHORT)
