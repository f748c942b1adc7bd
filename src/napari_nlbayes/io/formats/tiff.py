"""Reading TIFF in all its flavours, Zeiss LSM and MetaMorph STK among them."""

import glob
import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tifffile

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import ndtiff_in
from napari_nlbayes.io.formats import (
    micro_manager,
    ome_xml,
    scanimage,
    tiff_integrity,
    tiff_metadata,
)
from napari_nlbayes.io.formats.ome_xml import OmeImage
from napari_nlbayes.io.formats.tiff_pages import by_page, by_position
from napari_nlbayes.io.scene import (
    CUT_SHORT,
    DETECTOR,
    POSITION,
    UNLABELLED,
    WAVELENGTH,
    Scene,
    check_size,
)

_LETTERS = {
    **{axis: axis for axis in "TZCYXS"},
    **dict.fromkeys("RMJK", POSITION),
    **dict.fromkeys("QI", UNLABELLED),
    "E": WAVELENGTH,
    "H": DETECTOR,
}
_UNDESCRIBED = ("generic", "uniform")
# These find their planes through an index of their own, and may never finish their list of pages.
_INDEXED = ("mmstack", "ndtiff")
_OUT_OF_DATE = "The file's description does not fit its planes, so check the axes."


class _Mismatch(InputError):
    """The description does not fit the pages: it is out of date, or some of them are lost."""


def scenes(path: Path, resources: ExitStack, companion: Path | None = None) -> list[Scene]:
    path = ndtiff_in(path) or path

    def opened(**options: Any) -> tifffile.TiffFile:
        # tifffile finds a Micro-Manager set by a pattern, which brackets in the path would break.
        is_mmstack = False if glob.has_magic(str(path)) else None
        options |= {"is_scanimage": False, "is_mmstack": is_mmstack}
        return resources.enter_context(tifffile.TiffFile(path, **options))

    if not (file := opened()).pages:
        raise InputError("it holds no image")
    page = file.pages.first
    check_size(page.imagelength, page.imagewidth, page.size)
    tiff_integrity.check_description(file)
    if scanimage.is_recording(file):
        return [scanimage.scene(file, path)]
    ome = ome_xml.description_of(file, path, companion)
    if ome.xml:
        file = opened(omexml=ome.xml, is_shaped=False)
    if (file.micromanager_metadata or {}).get("MajorVersion", 0) >= 2:
        micro_manager.check_index(path.with_name("NDTiff.index"))
    if _is_frame_by_frame(file):
        file = opened(is_shaped=False)
    with suppress(_Mismatch):
        beside = (ome.path.resolve(),) if ome.path != path else ()
        found = _as_described(file, ome.images)
        return [replace(scene, companions=scene.companions + beside) for scene in found]
    bare = opened(is_shaped=False, is_imagej=False, is_ome=False)
    return _as_stored(bare, *tiff_metadata.out_of_date(file, ome.images))


def _as_described(file: tifffile.TiffFile, images: list[OmeImage]) -> list[Scene]:
    kind = file.series[0].kind
    if kind in _UNDESCRIBED and (file.is_shaped or file.is_imagej or images):
        raise _Mismatch
    if kind == "shaped" and file.series[0].size != math.prod(tiff_metadata.shaped(file)["shape"]):
        raise _Mismatch
    # tifffile leaves out the images that it cannot read, as when their files are elsewhere.
    at_hand = (image for image in images if any(map(Path.exists, image.files())))
    found = []
    for number, series in _without_thumbnails(file):
        image = _image_of(series, at_hand) if kind == "ome" else None
        scene = _scene(file, series, image)
        stated = image.fields() if image else tiff_metadata.of_series(file, number, scene, images)
        smaller = partial(_smaller_levels, file, series, image)
        found.append(replace(scene, smaller=smaller, **stated))
    if kind == "imagej" and file.series[0].dataoffset is not None:
        tiff_integrity.check_second_page(file)
    elif kind not in _INDEXED and (kind != "ome" or len(found) < len(images)):
        tiff_integrity.check_chain(file)
    if kind in _UNDESCRIBED:
        tiff_integrity.check_no_plane_follows(file)
    if kind == "imagej" and _holds_page(file, file.series[0].size // file.pages.first.size):
        raise _Mismatch
    return found


def _as_stored(
    file: tifffile.TiffFile, layout: dict[str, int], stated: dict[str, Any]
) -> list[Scene]:
    """Go by the pages alone, if the file is whole. `layout` is what the description gives."""
    tiff_integrity.check_chain(file)
    if math.prod(layout.values()) > len(file.pages):
        tiff_integrity.check_all_is_listed(file)
    found = []
    for _, series in _without_thumbnails(file):
        scene = _scene(file, series, None)
        if len(series) == math.prod(layout.values()):
            # Only the size of the planes has changed.
            letters, counts = "".join(_LETTERS.get(a, "N") for a in layout), tuple(layout.values())
        else:
            # Planes that may be of several channels must not share a noise fit.
            long = [_LETTERS.get(axis, "N") for axis, size in layout.items() if size > 1]
            letters = long[0] if len(long) == 1 else "N" if "C" in long else UNLABELLED
            counts = (len(series),)
        inner = slice(-series.keyframe.ndim, None)
        axes, shape = letters + scene.axes[inner], counts + scene.shape[inner]
        notes = (_OUT_OF_DATE,) if len(series) > 1 else ()
        scene = Scene(axes, shape, scene.dtype, len(counts), scene.read, notes=notes, **stated)
        found.append(by_page(scene, file, list(series)))
    return found


def _smaller_levels(
    file: tifffile.TiffFile, series: tifffile.TiffPageSeries, image: OmeImage | None
) -> list[Scene]:
    return [_scene(file, level, image) for level in series.levels[1:]]


def _without_thumbnails(file: tifffile.TiffFile) -> list[tuple[int, tifffile.TiffPageSeries]]:
    numbered = list(enumerate(file.series))
    return [pair for pair in numbered if not pair[1].keyframe.is_reduced] or numbered


def _image_of(series: tifffile.TiffPageSeries, images: Iterator[OmeImage]) -> OmeImage:
    size = series.keyframe.imagelength, series.keyframe.imagewidth
    for image in images:
        if (image.size("Y"), image.size("X")) == size or "Y" not in series.axes:
            return image
    raise _Mismatch


def _holds_page(file: tifffile.TiffFile, number: int) -> bool:
    """Tell whether there is such a page, and like the first, without listing all of a long file."""
    first = file.pages.first
    if first.is_final and file.filehandle.size < (number + 1) * first.nbytes:
        return False
    return len(file.pages) > number and file.pages.get(number).aspage().shape == first.shape


def _is_frame_by_frame(file: tifffile.TiffFile) -> bool:
    """Recognise planes that tifffile wrote in a loop, and so made a series each."""
    kinds = {(s.kind, s.shape, s.dtype, s.name, len(s)) for s in file.series}
    first = file.series[0]
    return len(file.series) > 1 and kinds == {("shaped", first.shape, first.dtype, "", 1)}


def _scene(
    file: tifffile.TiffFile, series: tifffile.TiffPageSeries, image: OmeImage | None
) -> Scene:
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
    scene = Scene(axes, shape, series.dtype, split, lambda _: series.asarray(), plane=plane)

    tiff_integrity.check_page(page)
    if (start := series.dataoffset) is not None and page.parent is file and not series.is_multifile:
        if start + series.nbytes > file.filehandle.size:
            raise _Mismatch(CUT_SHORT)
        return by_position(scene, file, start)
    try:
        pages = list(series)
    except IndexError as error:
        raise _Mismatch(CUT_SHORT) from error
    _check_count(series, pages, image)
    if len(pages) > 1 and not split:
        for own in filter(None, pages):
            tiff_integrity.check_page(own)
        return scene
    if len(pages) != math.prod(shape[:split]):
        raise _Mismatch(CUT_SHORT)
    return by_page(scene, file, pages)


def _check_count(series: tifffile.TiffPageSeries, pages: list[Any], image: OmeImage | None) -> None:
    """Refuse planes that are lost, as opposed to those that were never acquired."""
    present = sum(page is not None for page in pages)
    stored = image.stored_planes() if image else present if series.kind in _INDEXED else len(pages)
    if present < min(stored, len(pages)):
        if image and len(image.files()) > 1:
            raise InputError(
                f"it lacks {stored - present} of its {stored} planes; "
                "the other files of its set are cut short or not beside it"
            )
        raise _Mismatch(CUT_SHORT)


def _is_bare_array(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Recognise an array that tifffile saved with no axes: it marks any 3 or 4 planes as RGB."""
    return (
        file.pages.first.software.startswith("tifffile")
        and series.kind in ("shaped", *_UNDESCRIBED)
        and not any("axes" in each for each in file.shaped_metadata or ())
    )
