"""The file that marks an image's regions, and the marks in it."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes.denoising.regions.marks import (
    Marks,
    marks_of_labels,
    marks_of_points,
    marks_of_shapes,
)
from napari_nlbayes.denoising.regions.outlines import Outline
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import is_image, is_plain_folder, stem
from napari_nlbayes.io.regions import SUFFIXES, read_regions
from napari_nlbayes.runs.denoise.targets import MARK
from napari_nlbayes.runs.measure.companions import by_stem
from napari_nlbayes.runs.reading import read_image
from napari_nlbayes.stack import Stack

REGION_WORDS = (
    *("mask", "masks", "cp_masks", "label", "labels"),
    *("region", "regions", "roi", "rois", "shapes", "points"),
)
BACKGROUND_WORDS = ("background", "bg")


class RegionFiles:
    """A file that serves every image, or a folder with one for each, whose names end in `words`."""

    def __init__(self, path: Path, words: Sequence[str]) -> None:
        if not path.exists():
            raise InputError(f"There is no file or folder at {path}.")
        self._path = path.resolve()
        self._endings = tuple(gap + word for word in words for gap in "_-. ")

    def holds(self, path: Path) -> bool:
        """Recognise a mask that lies among the images."""
        is_within = self._path in path.resolve().parents
        is_named = stem(path).casefold().endswith(self._endings)
        return path.resolve() == self._path or (is_within and is_named)

    def file_for(self, name: str, subfolder: Path, own_files: Collection[Path]) -> Path:
        """`name` is the image's without an extension, and `own_files` hold its pixels."""
        path = self._path
        if is_plain_folder(path):
            beside = (file.parent for file in own_files if path in file.parents)
            path = self._named(name, dict.fromkeys([path / subfolder, *beside]), own_files)
        return path

    def _named(self, name: str, folders: Collection[Path], own_files: Collection[Path]) -> Path:
        stems = name.casefold(), name.casefold() + MARK
        for endings in (self._endings, [""]):
            found = [
                path
                for folder in folders
                for key in (own + ending for own in stems for ending in endings)
                for path in by_stem(folder).get(key, ())
                if path.suffix.lower() in SUFFIXES
                # Among the images themselves, only one of the words makes an image a mask.
                or (is_image(path) and (key not in stems or _is_apart(path, own_files)))
            ]
            if len(found) > 1:
                raise InputError(f"Both {found[0].name} and {found[1].name} could be its regions.")
            if found:
                return found[0]
        raise InputError(f"In {next(iter(folders))}, no file is named after {name}.")


@lru_cache(2)
def marks_in(
    path: Path, content: str, axes: str, shape: tuple[int, ...], radius: float
) -> tuple[Marks, tuple[str, ...]]:
    """Return a file's marks on an image, and any warnings. `content` tells if it has changed."""
    stack = Stack(np.broadcast_to(0, shape), axes)
    if path.suffix.lower() not in SUFFIXES:
        return marks_of_labels(_whole_numbers(np.asarray(read_image(path).data)), stack), ()
    drawn, numbers = read_regions(path), [n for n, axis in enumerate(axes) if axis != "S"]
    if drawn.dimensions > len(numbers):
        raise InputError(f"{path.name} has {drawn.dimensions} axes, and the image only {axes}.")
    warnings = tuple(
        f"The column {unused} of {path.name} is not used, so its points apply to every plane. To "
        "place them, name all coordinates axis-0, axis-1 and so on."
        for unused in drawn.unused[:1]
    )
    last = numbers[-drawn.dimensions :]
    if drawn.points is not None:
        return marks_of_points(drawn.points, radius, last, stack), warnings
    return marks_of_shapes([Outline(*own) for own in drawn.shapes], last, stack), warnings


def _is_apart(path: Path, own_files: Collection[Path]) -> bool:
    return all(path.parent != file.parent for file in own_files)


def _whole_numbers(labels: Any) -> Any:
    """Many programs save a mask as floats."""
    is_whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()
    return labels.astype(np.int64) if is_whole else labels
