"""The files that a job reads, and the checks on those that it writes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_nlbayes.io.formats import images_in, is_plain_folder
from napari_nlbayes.io.reading import read
from napari_nlbayes.io.writing import check_free
from napari_nlbayes.progress import Progress
from napari_nlbayes.stack import Stack


@dataclass(frozen=True, kw_only=True)
class Written(Progress):
    """Progress that announces a finished file."""

    path: Path
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Files:
    """Images to read, where the result goes, and whether it may replace an earlier one."""

    inputs: Sequence[Path]
    output: Path
    axes: str | None = None
    overwrite: bool = False

    def check_free(self, target: Path) -> None:
        check_free(target, self.inputs, self.overwrite)


def list_images(paths: Iterable[Path]) -> list[Path]:
    """Replace each folder by the images inside it."""
    return [file for p in paths for file in (images_in(p) if is_plain_folder(p) else [p])]


def read_stacks(
    paths: Iterable[Path], axes: str | None = None, *, lazy: bool | None = None
) -> Iterator[Stack]:
    """Read one file at a time. `axes` replaces what the files state."""
    companions: set[Path] = set()
    for path in paths:
        # Any file of an OME or Micro-Manager set opens the whole set.
        if path.resolve() in companions:
            continue
        for stack in read(path, lazy=lazy):
            companions.update(stack.files[1:])
            try:
                yield Stack.of(stack, axes)
            except ValueError as error:
                raise ValueError(f"{path.name}: {error}") from error


def read_video(paths: list[Path], axes: str | None = None) -> Stack:
    """Read one file, or join files of one frame each."""
    first, *others = stacks = list(read_stacks(paths, axes, lazy=False))
    if not others:
        return first
    for stack in stacks:
        if stack.shape != first.shape or set(stack.axes) - set("YXCS"):
            raise ValueError(
                f"{stack.name} is not a single frame of {first.name}'s size; "
                "give one video at a time."
            )
    return replace(first, data=np.stack([stack.data for stack in stacks]), axes="T" + first.axes)
