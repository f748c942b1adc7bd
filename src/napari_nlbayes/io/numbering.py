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
    "C": "c ch channel w wave cy",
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
_MICRO_MANAGER = re.compile(r"img_[0-9]{9}_.+_[0-9]{3}\.tiff?")
_NUMBER = re.compile(r"[0-9]+")
# The x of 40x_001 is the magnification's, and says nothing of the next number.
_WORD_BEFORE = re.compile(r"(?<=[0-9])[a-z]+[-_ =]+$|([a-z]*)[-_ =]*$")
# MetaXpress ends each name with one.
_IDENTIFIER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_WELL = re.compile(
    r"(?:(?<![a-z0-9])|(?<=well))([a-p])( - |-)?([0-9]{1,2})(?![a-eg-z0-9]|f\D)", re.IGNORECASE
)
_MAX_COLUMN = 48


@dataclass(frozen=True)
class Number:
    """A number that changes from name to name. `axis` is empty if the names do not tell it.

    `is_doubtful` tells that they can be read in another way too.
    """

    word: str
    axis: str
    values: tuple[int, ...]
    is_doubtful: bool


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
    places = list(_NUMBER.finditer(name))
    words = [_WORD_BEFORE.findall(name[: own.start()].lower())[0] for own in places]
    axes = _stated_axes(name, words, places)
    columns = list(zip(*(map(int, _NUMBER.findall(_plain(own))) for own in paths), strict=True))

    is_plate, ends, doubts = False, [place.end() for place in places], [False] * len(places)
    for well in _WELL.finditer(name):
        column, (letter, dash, digits) = ends.index(well.end()), well.groups()
        if is_plate or max(columns[column]) > _MAX_COLUMN:
            continue
        is_certain = (
            has_other_rows or dash == " - " or name[: well.start()].lower().endswith("well")
        )
        # A lone P7 or c01 is far more often an age or a channel.
        is_changing = len(set(columns[column])) > 1
        is_padded = len(digits) == 2
        is_likely = is_padded or is_changing if letter.isupper() else is_padded and not axes[column]
        # C03 is a channel, unless another number is.
        is_channel = axes[column] == "C" and axes.count("C") == 1
        doubts[column] = (
            is_likely and not is_certain and (is_padded if is_channel else not axes[column])
        )
        if is_certain or (is_likely and not is_channel):
            axes[column], is_plate = POSITION, True

    numbers = (Number(*own) for own in zip(words, axes, columns, doubts, strict=True))
    changing = [number for number in numbers if len(set(number.values)) > 1]
    kept = list(changing)
    # Of two that change together, the one with a name stays, or else the first.
    changing.sort(key=lambda own: not own.axis)
    for number in reversed(changing):
        others = [own for own in kept if own is not number]
        if number.axis != POSITION and _combinations(others) == _combinations(kept):
            kept = others
    return Numbering(paths, kept, is_plate or any(re.search(own, name.lower()) for own in _SCHEMES))


def _stated_axes(name: str, words: list[str], places: list[re.Match[str]]) -> list[str]:
    if _MICRO_MANAGER.fullmatch(name):
        return ["T", *"C" * (len(places) - 2), "Z"]
    by_word = dict(_AXIS_BY_WORD)
    for pattern, own in _SCHEMES.items():
        by_word |= own if re.search(pattern, name.lower()) else {}
    return [
        by_word.get(word, "C" if re.match(" ?nm", name[place.end() :]) else "")
        for word, place in zip(words, places, strict=True)
    ]


def _combinations(numbers: list[Number]) -> int:
    return len(set(zip(*(own.values for own in numbers), strict=True))) or 1


def _plain(path: Path) -> str:
    """Return a name without an identifier, and without the extension, which may hold a digit."""
    return _IDENTIFIER.sub("", path.stem) + _NUMBER.sub("", path.suffix)


def _without_row(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(_WELL.sub("#", name, count=1).lower()))
