"""Choosing a batch's files, and their channels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.detection import (
    entries_in,
    images_in,
    is_image,
    is_plain_folder,
    is_video,
    why_unsupported,
)
from napari_nlbayes.io.protection import real_path
from napari_nlbayes.runs.files import Files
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
        inputs, subfolders, skipped = [], dict[Path, Path](), dict[Path, str]()
        for path in paths:
            found, others = self._in_folder(path, output) if is_plain_folder(path) else ([path], {})
            inputs += found
            skipped |= others
            subfolders |= {p: p.parent.relative_to(path) for p in (*found, *others) if p != path}
        return Files(inputs, output, axes, overwrite, subfolders, skipped)

    def _in_folder(self, root: Path, output: Path) -> tuple[list[Path], dict[Path, str]]:
        """Return the images, and why each other entry whose name matches is none."""
        folders, images, skipped = [root], list[Path](), dict[Path, str]()
        while folders:
            folder, inner = folders.pop(), []
            try:
                entries = [(path, is_image(path)) for path in entries_in(folder)]
            except OSError as error:
                if folder == root:
                    raise
                skipped[folder] = explain(error)
                continue
            for path, is_an_image in entries:
                if is_an_image:
                    images.append(path)
                elif not is_plain_folder(path):
                    skipped[path] = _why_not_an_image(path)
                elif self.subfolders and _is_searched(path, output):
                    if path.is_symlink():
                        skipped[path] = "It is a link to a folder, which is not followed."
                    else:
                        inner.append(path)
            folders += reversed(inner)
        # Without any, listing the folder says what it should hold.
        images = images or images_in(root)
        candidates = dict.fromkeys(path.parent for path in images) if self.is_series else images
        if not (chosen := list(filter(self._matches, candidates))):
            raise InputError(f"No image in {root} has a name that matches {self.match!r}.")
        return chosen, {path: why for path, why in skipped.items() if self._matches(path)}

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


def _is_searched(folder: Path, output: Path) -> bool:
    return not folder.name.lower().endswith(_NOT_SEARCHED) and real_path(folder) != real_path(
        output
    )


def _why_not_an_image(path: Path) -> str:
    if not path.exists():
        return "It is a link that leads to no file."
    if is_video(path):
        return "It is a video, which is denoised only if it is named as an input."
    return f"It was not read: {why_unsupported(path)}."
