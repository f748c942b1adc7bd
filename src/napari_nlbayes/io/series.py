"""Numbered files as one stack."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.opening import LAZY_ABOVE_BYTES, open_stacks
from napari_nlbayes.io.scene import POSITION, Scene
from napari_nlbayes.lazy import is_lazy, lazy_array
from napari_nlbayes.stack import Stack

_WORDS = {
    "T": "t tp time frame",
    "Z": "z slice plane",
    "C": "c ch channel w",
    POSITION: "s p pos position xy series scene tile",
}
_AXIS_BY_WORD = {word: axis for axis, words in _WORDS.items() for word in words.split()}


def open_folder(paths: Sequence[Path], name: str, lazy: bool | None) -> list[Stack]:
    """Join the files whose names differ only in their numbers; the rest open as they are."""
    groups: dict[tuple[str, ...], list[Path]] = {}
    for path in paths:
        groups.setdefault(tuple(re.split(r"\d+", path.name.lower())), []).append(path)
    stacks = []
    for group in groups.values():
        own_name = name if len(groups) == 1 else f"{name}, {group[0].name}"
        stacks += _join(group, _numbered_axes(group), own_name, lazy)
    return stacks


def open_list(paths: Sequence[Path], lazy: bool | None) -> list[Stack]:
    """Join files along one new axis, in the order given."""
    return _join(paths, [("", len(paths))], paths[0].name, lazy)


def _numbered_axes(paths: Sequence[Path]) -> list[tuple[str, int]]:
    """Return the axis, if the names tell it, and the length of each number that changes."""
    numbers = [tuple(map(int, re.findall(r"\d+", path.name))) for path in paths]
    words = re.findall(r"([a-z]*)[-_ =]?\d+", paths[0].name.lower())
    axes = []
    for word, column in zip(words, zip(*numbers, strict=True), strict=True):
        values = sorted(set(column))
        steps = [after - before for before, after in pairwise(values)]
        axis = _AXIS_BY_WORD.get(word, "")
        if len(set(steps)) > 1 and axis not in ("C", POSITION):
            gap = values[steps.index(max(steps))]
            raise InputError(
                f"The series of {paths[0].name} has a gap after number {gap}; "
                "restore the missing file, or select the files and open them as a stack."
            )
        axes += [(axis, len(values))] if steps else []
    expected = math.prod(length for _, length in axes)
    if len(set(numbers)) != expected or len(paths) != expected:
        raise InputError(
            f"The numbers in the series of {paths[0].name} call for {expected} files, "
            f"but there are {len(paths)}."
        )
    return axes


def _meaning(stack: Stack) -> tuple[Any, ...]:
    sizes = {axis: f"{size:.4g}" for axis, size in stack.pixel_size.items()}
    # Files of one channel each may be the channels of the series.
    return stack.axes, sizes, stack.channel_names if "C" in stack.axes else ()


def _join(
    paths: Sequence[Path], numbered: list[tuple[str, int]], name: str, lazy: bool | None
) -> list[Stack]:
    first, *others = open_stacks(paths[0], lazy=True)
    # Any file of an OME or Micro-Manager set opens the whole set.
    if {path.resolve() for path in paths} <= {f for s in (first, *others) for f in s.files}:
        return open_stacks(paths[0], lazy)
    axes = ""
    for stated, _ in numbered:
        taken = axes + first.axes + ("" if stated else "".join(axis for axis, _ in numbered))
        axes += next((axis for axis in stated or "ZT" if axis not in taken), "N")
    counts = tuple(length for _, length in numbered)

    @lru_cache(1)
    def member(number: int) -> Any:
        stack, *rest = open_stacks(paths[number], lazy=None)
        if rest:
            raise InputError(f"{paths[number].name} holds several scenes, so it joins no series.")
        if (stack.shape, stack.data.dtype) != (first.shape, first.data.dtype):
            raise InputError(
                f"{paths[number].name} holds {stack.data.dtype} of shape {stack.shape}, but "
                f"{paths[0].name} holds {first.data.dtype} of shape {first.shape}, "
                "so they are not one series."
            )
        if _meaning(stack) != _meaning(first):
            raise InputError(
                f"{paths[number].name} and {paths[0].name} differ in axes, pixel size or channels, "
                "so they are not one series; open them one by one."
            )
        return stack.data

    def read(index: tuple[int, ...]) -> NDArray[Any]:
        pixels = member(int(np.ravel_multi_index(index[: len(counts)], counts)))
        block = pixels[index[len(counts) :]]
        return np.asarray(block.compute(scheduler="synchronous") if is_lazy(block) else block)

    scene = Scene(
        axes + first.axes,
        counts + first.shape,
        first.data.dtype,
        len(counts) + min(map(first.axes.index, "YX")),
        read,
        first.pixel_size,
        first.frame_interval,
        first.channel_names,
        first.channel_colours,
        name,
    )
    data = lazy_array(scene.shape, scene.dtype, scene.split, read)
    if not (scene.nbytes > LAZY_ABOVE_BYTES if lazy is None else lazy):
        data = data.compute(scheduler="synchronous")
    files = tuple(path.resolve() for path in paths)
    return [replace(stack, files=files) for stack in scene.stacks(data)]
