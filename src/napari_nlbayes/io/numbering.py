"""What the numbers in the names of a folder's files mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_nlbayes.io.scene import POSITION

_WORDS = {
    "T": "t tp time timepoint frame",
    "Z": "z slice plane zstep",
    "C": "c ch channel w wave",
    POSITION: "s p pos position xy x y series scene tile m stage well row col column "
    "f fld field fov site point view",
}
_AXIS_BY_WORD = {word: axis for axis, words in _WORDS.items() for word in words.split()}
# The plate imagers that give some of these words another meaning.
_SCHEMES = {
    # Opera and Operetta
    r"r\d+c\d+f\d+p\d+": {"r": POSITION, "c": POSITION, "p": "Z", "sk": "T"},
    # ScanR and CQ1
    r"w\d{4,}(--p|f)\d{4,}": {"w": POSITION},
    # Cellomics and EVOS
    r"[a-p]\d\df\d+d\d": {"d": "C"},
}
_NUMBER = re.compile(r"[0-9]+")
# MetaXpress ends each name with one.
_IDENTIFIER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_WELL = re.compile(r"(?<![a-z0-9])([a-p])(?: - |-)?[0-9]{1,2}(?![a-eg-z0-9]|f\D)", re.IGNORECASE)
_MAX_COLUMN = 48


@dataclass(frozen=True)
class Number:
    """A number that changes from name to name. `axis` is empty if the names do not tell it."""

    word: str
    axis: str
    values: tuple[int, ...]


@dataclass(frozen=True)
class Numbering:
    """Files whose names differ only in their numbers.

    `is_plate` tells that the names hold a well. A number that follows from the others is left out.
    """

    paths: list[Path]
    numbers: list[Number]
    is_plate: bool


def numberings(paths: Sequence[Path]) -> list[Numbering]:
    groups = defaultdict(list)
    for path in paths:
        groups[tuple(_NUMBER.split(_plain(path).lower()))].append(path)
    # Names that are alike but for a well's letter are the rows of a plate.
    rows = Counter(_without_row(_plain(group[0])) for group in groups.values())
    return [_numbering(own, rows[_without_row(_plain(own[0]))] > 1) for own in groups.values()]


def _numbering(paths: list[Path], has_other_rows: bool) -> Numbering:
    name = _plain(paths[0])
    by_word = dict(_AXIS_BY_WORD)
    for pattern, own in _SCHEMES.items():
        by_word |= own if re.search(pattern, name.lower()) else {}
    places = list(_NUMBER.finditer(name))
    words = [re.findall(r"([a-z]*)[-_ =]*$", name[: own.start()].lower())[0] for own in places]
    axes = [by_word.get(word, "") for word in words]
    columns = list(zip(*(map(int, _NUMBER.findall(_plain(own))) for own in paths), strict=True))

    is_plate, ends = False, [place.end() for place in places]
    for well in _WELL.finditer(name):
        column, letter = ends.index(well.end()), well[1]
        # C03 is a channel, unless another number is.
        is_channel = axes[column] == "C" and axes.count("C") == 1
        is_column = letter.isupper() and not is_channel and max(columns[column]) <= _MAX_COLUMN
        if not is_plate and (has_other_rows or is_column):
            axes[column], is_plate = POSITION, True

    changing = [
        Number(*own) for own in zip(words, axes, columns, strict=True) if len(set(own[2])) > 1
    ]
    kept = list(changing)
    # Of two that change together, the one with a name stays, or else the first.
    changing.sort(key=lambda own: not own.axis)
    for number in reversed(changing):
        others = [own for own in kept if own is not number]
        if number.axis != POSITION and _combinations(others) == _combinations(kept):
            kept = others
    return Numbering(paths, kept, is_plate or any(re.search(own, name.lower()) for own in _SCHEMES))


def _combinations(numbers: list[Number]) -> int:
    return len(set(zip(*(own.values for own in numbers), strict=True))) or 1


def _plain(path: Path) -> str:
    """Return a name without an identifier, and without the extension, which may hold a digit."""
    return _IDENTIFIER.sub("", path.stem) + _NUMBER.sub("", path.suffix)


def _without_row(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(_WELL.sub("#", name, count=1).lower()))
