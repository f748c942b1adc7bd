"""Telling a whole TIFF from a damaged one, of which tifffile returns what it can."""

import math
import mmap
import re
import struct
from typing import Any

import tifffile

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.scene import CUT_SHORT

_DESCRIPTION, _PRIVATE, _IMAGEJ = 270, 32768, 50838
# Writers align what they append.
_MAX_PADDING = 64
_OME_START = r"(?s)\s*(<\?xml.*?\?>\s*)?(<!--.*?-->\s*)*<OME\b"
_BROKEN_LIST = "it is cut short or damaged, as its list of planes breaks off"


def check_description(file: tifffile.TiffFile) -> None:
    """Refuse a file that lost its description, which tifffile would take for a plain stack."""
    page = file.pages.first
    codes, _ = _directory(file, page.offset)
    if _DESCRIPTION in codes and _DESCRIPTION not in page.tags:
        raise InputError("it is cut short, so its axes and calibration are missing")
    if 0 in codes:
        raise InputError(_BROKEN_LIST)
    # Other programs do reserve room for a description and leave it blank.
    is_ome = ".ome." in file.filename.lower()
    is_long = _DESCRIPTION in codes and page.tags[_DESCRIPTION].count > _MAX_PADDING
    is_blank = is_long and not page.description.partition("\0")[0]
    was_ome = re.match(_OME_START, page.description) or (is_ome and page.description[:1] == "<")
    is_due = is_ome or page.software.startswith("tifffile") or _IMAGEJ in codes
    if (is_blank and is_due) or (was_ome and not page.is_ome):
        raise InputError("it is cut short or damaged, so its axes and calibration are missing")


def check_page(page: Any) -> None:
    """Refuse a page that lacks strips, for which tifffile would give zeros."""
    key, offsets, counts = page.keyframe, page.dataoffsets, page.databytecounts
    if not offsets or _end_of_pixels(page) > page.parent.filehandle.size:
        raise InputError(CUT_SHORT)
    stored = key.size * key.bitspersample // 8 if isinstance(key.bitspersample, int) else 0
    if key.is_tiled:
        # A tile may be left out on purpose.
        is_whole = len(offsets) >= math.prod(key.chunked)
    elif key.compression == tifffile.COMPRESSION.NONE and not key.is_subsampled:
        # Some writers leave the length of a single strip at zero.
        is_whole = all(offsets) and (sum(counts) >= stored or tuple(counts) == (0,))
    else:
        is_whole = all(offsets) and all(counts) and len(offsets) >= math.prod(key.chunked)
    if not is_whole:
        raise InputError("it is cut short or damaged, so a plane lacks some of its rows")


def check_chain(file: tifffile.TiffFile, may_stop: bool = False) -> None:
    """Refuse a list of pages that does not end properly.

    With `may_stop`, its last link may point to the file's end, where a recording was stopped.
    """
    handle, layout = file.filehandle, file.tiff
    handle.seek(file.pages.next_page_offset or 0)
    if len(link := handle.read(layout.offsetsize)) < layout.offsetsize:
        raise InputError(CUT_SHORT)
    (following,) = struct.unpack(layout.offsetformat, link)
    if may_stop and following == handle.size:
        return
    if following >= handle.size:
        raise InputError(CUT_SHORT)
    # A link that tifffile did not follow leads to no page. Zeros pass for a page with no tags.
    if (
        following
        or not (last := _last_page(file)).dataoffsets
        or 0 in _directory(file, last.offset)[0]
    ):
        raise InputError(_BROKEN_LIST)


def check_second_page(file: tifffile.TiffFile) -> None:
    """ImageJ lists its pages after all pixels, so zeros there mean that a copy never finished."""
    _, following = _directory(file, file.pages.first.offset)
    is_listed = 0 < following < file.filehandle.size - file.tiff.tagnosize < 2**32
    if is_listed:
        file.filehandle.seek(following)
        if not any(file.filehandle.read(file.tiff.tagnosize)):
            raise InputError(_BROKEN_LIST)


def check_all_is_listed(file: tifffile.TiffFile) -> None:
    """Refuse bytes that belong to no page: they are planes that the list no longer reaches."""
    pages = [page.aspage() for page in file.pages]
    owned = sum(
        sum(page.databytecounts) + sum(tag.valuebytecount + file.tiff.tagsize for tag in page.tags)
        for page in pages
    )
    spare = file.filehandle.size - owned - len(pages) * _MAX_PADDING
    trailing = file.filehandle.size - _end_of_last_page(file)
    if spare >= sum(pages[0].databytecounts) or trailing > _MAX_PADDING:
        raise InputError(CUT_SHORT)


def check_no_plane_follows(file: tifffile.TiffFile) -> None:
    """For a file that states no length: refuse a page like the last that the list does not reach.

    A plane's worth of zeros is a copy that stopped. Other bytes may follow, as from an editor, and
    a private tag may own any.
    """
    first, last = file.pages.first, _last_page(file)
    if first.subifds or any(tag.code >= _PRIVATE for tag in first.tags):
        return
    handle = file.filehandle
    handle.seek(last.tags["ImageWidth"].offset)
    width_and_height = handle.read(2 * file.tiff.tagsize)
    end, plane = _end_of_last_page(file), max(sum(first.databytecounts), _MAX_PADDING)
    with mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[end : end + plane] == bytes(plane) or content.find(width_and_height, end) >= 0:
            raise InputError(_BROKEN_LIST)


def _end_of_last_page(file: tifffile.TiffFile) -> int:
    ends = [(file.pages.next_page_offset or 0) + file.tiff.offsetsize]
    for page in (file.pages.first, _last_page(file)):
        ends += [_end_of_pixels(page), *(t.valueoffset + t.valuebytecount for t in page.tags)]
    return int(max(ends))


def _last_page(file: tifffile.TiffFile) -> tifffile.TiffPage:
    try:
        return file.pages[-1].aspage()
    except (tifffile.TiffFileError, RuntimeError, struct.error) as error:
        raise InputError(_BROKEN_LIST) from error


def _end_of_pixels(page: Any) -> int:
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0))


def _directory(file: tifffile.TiffFile, start: int) -> tuple[list[int], int]:
    """Return the codes of a page's tags, and where the next page begins."""
    handle, layout = file.filehandle, file.tiff
    handle.seek(start)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    entries = struct.iter_unpack(layout.tagheaderformat, handle.read(count * layout.tagsize))
    (following,) = struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))
    return [code for code, *_ in entries], following
