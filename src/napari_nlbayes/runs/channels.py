"""Choosing an image's channels by their names or numbers."""

import re

from napari_nlbayes.errors import InputError
from napari_nlbayes.stack import Stack


def comma_list(text: str) -> list[str]:
    return [word for part in text.replace(";", ",").split(",") if (word := part.strip())]


def channel_places(stack: Stack, chosen: str) -> list[int]:
    """Return the entries along C whose names, or numbers from 1, are in this list."""
    names = list(map(stack.channel_name, range(stack.length("C"))))
    is_subset = any(
        re.fullmatch(r"Channel \d+", x) and x != f"Channel {n}" for n, x in enumerate(names, 1)
    )
    places = set[int]()
    for word in comma_list(chosen):
        # A file of some channels keeps their numbers as their names.
        spellings = word.casefold(), f"channel {word}"
        named = {n for n, name in enumerate(names) if name.casefold() in spellings}
        numbered = {n for n in range(len(names)) if word == str(n + 1) and not is_subset}
        if not (named or numbered):
            raise InputError(f"{stack.name} has no channel {word}; it has {', '.join(names)}.")
        places |= named or numbered
    return sorted(places or range(len(names)))
