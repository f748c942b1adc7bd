"""What a stack's record says that it is, and each channel's part of that record."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from napari_nlbayes.stack import Stack

Record = Mapping[str, Any]

_STANDARD_DEVIATION = "standard deviation"
_BY_CHANNEL = (
    "noise",
    "noise_by_slice",
    "zoom",
    "row_offset",
    "mosaic",
    "checks",
    "raw_fingerprints",
)


def is_from_denoising(record: Record) -> bool:
    """Recognise a denoised image, its error bars and its residual."""
    return "noise_source" in record


def is_denoised(record: Record) -> bool:
    return is_from_denoising(record) and "quantity" not in record


def looks_denoised(record: Record, name: str) -> bool:
    """Also go by the name of a result that lost its record, as in a PNG or another program."""
    has_mark = re.search(r"[ _]denoised(?![a-z])", name, re.IGNORECASE)
    return is_denoised(record) or bool(has_mark and not record.keys() - {"version"})


def is_error_bars(record: Record) -> bool:
    return record.get("quantity") == _STANDARD_DEVIATION


def as_error_bars(record: Record) -> dict[str, Any]:
    return {**record, "quantity": _STANDARD_DEVIATION}


def split_with_records(stack: Stack) -> list[Stack]:
    """Return a stack for each entry along C, with its own part of the record."""
    channels = stack.split_channels()
    if "C" not in stack.axes:
        return channels
    return [replace(own, record=_channel_record(stack, n)) for n, own in enumerate(channels)]


def named_channels(stack: Stack) -> list[Stack]:
    """Split as `split_with_records` does, and give each part its name or else its number."""
    return [
        replace(own, channel_names=(stack.channel_name(place),))
        for place, own in enumerate(split_with_records(stack))
    ]


def _channel_record(stack: Stack, place: int) -> Record:
    record, groups = stack.record, stack.channels()
    # Layers that were saved together keep a record each.
    if len(separate := record.get("channels", ())) == stack.length("C"):
        own: Record = separate[place]
        return own
    if len(record.get("noise", ())) != len(groups):
        return record
    numbers = [n for n, group in enumerate(groups) if stack.position(group[0], "C") == place]
    part = {key: [record[key][n] for n in numbers] for key in _BY_CHANNEL if key in record}
    checks = part.get("checks", ())
    verdict = {"verdict": checks[0] and checks[0]["verdict"]} if len(checks) == 1 else {}
    return {**record, **part, **verdict, "axes": stack.axes.replace("C", "")}
