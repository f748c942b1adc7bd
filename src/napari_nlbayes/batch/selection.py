"""Choosing a batch's files, and their channels."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from napari_nlbayes.batch.files import Files
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import images_in, is_image, is_plain_folder
from napari_nlbayes.stack import Stack

# An unfinished result, and the planes of an Olympus OIF.
_NOT_SEARCHED = (".partial", ".files")


@dataclass(frozen=True)
class Selection:
    """Which images of a folder to take. A file that is named itself is always taken.

    Attributes
    ----------
    match
        Parts of a name, or patterns with * and ?, with commas between. Letter case is ignored.
    is_series
        Whether each folder's images are one stack. It is then the folder's name that must match.
    """

    subfolders: bool = False
    match: str = ""
    is_series: bool = False

    def files(
        self, paths: Iterable[Path], output: Path, axes: str | None, overwrite: bool
    ) -> Files:
        """List the images. A subfolder that is the output is not searched."""
        inputs, subfolders = [], dict[Path, Path]()
        for path in paths:
            found = self._in_folder(path, output) if is_plain_folder(path) else [path]
            inputs += found
            subfolders |= {own: own.parent.relative_to(path) for own in found if own != path}
        return Files(inputs, output, axes, overwrite, subfolders)

    def _in_folder(self, root: Path, output: Path) -> list[Path]:
        folders = list(_folders(root, output)) if self.subfolders else [root]
        filled = [folder for folder in folders if any(map(is_image, folder.iterdir()))]
        # Without any, listing the folder says what it should hold.
        images = [image for folder in filled or [root] for image in images_in(folder)]
        if not (chosen := list(filter(self._matches, filled if self.is_series else images))):
            raise InputError(f"No image in {root} has a name that matches {self.match!r}.")
        return chosen

    def _matches(self, path: Path) -> bool:
        name, patterns = path.name.casefold(), comma_list(self.match.casefold())
        return not patterns or any(own in name or fnmatchcase(name, own) for own in patterns)


def comma_list(text: str) -> list[str]:
    return [word for part in text.replace(";", ",").split(",") if (word := part.strip())]


def channel_places(stack: Stack, chosen: Sequence[str]) -> list[int]:
    """Return the entries along C that have these names, or these numbers from 1."""
    names = list(map(stack.channel_name, range(stack.length("C"))))
    is_subset = any(
        re.fullmatch(r"Channel \d+", x) and x != f"Channel {n}" for n, x in enumerate(names, 1)
    )
    places = set[int]()
    for word in chosen:
        # A file of some channels keeps their numbers as their names.
        spellings = word.casefold(), f"channel {word}"
        named = {n for n, name in enumerate(names) if name.casefold() in spellings}
        numbered = {n for n in range(len(names)) if word == str(n + 1) and not is_subset}
        if not (named or numbered):
            raise InputError(f"{stack.name} has no channel {word}; it has {', '.join(names)}.")
        places |= named or numbered
    return sorted(places or range(len(names)))


def _folders(folder: Path, output: Path) -> Iterator[Path]:
    yield folder
    for inner in sorted(filter(is_plain_folder, folder.iterdir())):
        is_hidden = inner.name.startswith(".") or inner.name.lower().endswith(_NOT_SEARCHED)
        if not (is_hidden or inner.is_symlink() or inner.resolve() == output.resolve()):
            yield from _folders(inner, output)
