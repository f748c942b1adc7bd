"""The files that a job reads, and the checks on those that it writes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_nlbayes import io
from napari_nlbayes.atomic import check_writable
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
        check_writable(target)
        if not target.exists():
            return
        if any(target.samefile(source) for source in self.inputs):
            raise ValueError(f"{target} is one of the inputs; choose another output.")
        if not self.overwrite:
            raise ValueError(f"{target} already exists; choose another name or use --overwrite.")


def list_images(paths: Iterable[Path]) -> list[Path]:
    """Replace each folder by the images inside it."""
    return [file for path in paths for file in (io.images_in(path) if path.is_dir() else [path])]


def read_stacks(paths: Iterable[Path], axes: str | None = None) -> Iterator[Stack]:
    """Read one file at a time. `axes` replaces what the files state."""
    for path in paths:
        for stack in io.read(path):
            try:
                yield Stack.of(stack, axes)
            except ValueError as error:
                raise ValueError(f"{path.name}: {error}") from error
