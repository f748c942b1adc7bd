"""Finding the raw image and the error bars of a saved result."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from napari_nlbayes.batch.targets import MARK, for_error_bars
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import is_image, stem
from napari_nlbayes.io.read import read
from napari_nlbayes.records import split_with_records
from napari_nlbayes.stack import Stack

_MAX_DEPTH = 6


def companions(result: Stack, places: Sequence[Path] = ()) -> Iterator[Stack]:
    """Yield the stacks of the files whose names suit. Only their pixels can tell which belongs.

    `places` are files and folders to try before those around the result.
    """
    source = str(result.record.get("source", ""))
    for file in result.files[:1]:
        made_from = stem(file).rpartition(MARK)[0]
        named = (
            path
            for folder in (*filter(Path.is_dir, places), *_folders_near(file))
            for path in _entries(folder)
            if path.name == source
            or (is_image(path) and (path.name in source or stem(path) == made_from))
        )
        for path in (for_error_bars(file), *filter(Path.is_file, places), *dict.fromkeys(named)):
            with suppress(InputError, OSError):
                for scene in read(path, lazy=True):
                    yield from [scene] if "C" in result.axes else split_with_records(scene)


def _folders_near(file: Path) -> list[Path]:
    """A batch's results lie in a folder within that of its images, with the same subfolders."""
    parts = file.parent.parts
    skipped = range(len(parts) - 1, max(len(parts) - 1 - _MAX_DEPTH, 0), -1)
    return [file.parent, *(Path(*parts[:n], *parts[n + 1 :]) for n in skipped)]


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []
