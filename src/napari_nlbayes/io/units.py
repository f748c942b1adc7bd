"""The spellings of length, time and colour that files use."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def _by_spelling(factors: Mapping[str, float]) -> dict[str, float]:
    return {word: factor for words, factor in factors.items() for word in words.split()}


_MICROMETRES = _by_spelling(
    {
        "pm picometer": 1e-6,
        "å angstrom": 1e-4,
        "nm nanometer nanometers nanometre nanometres": 1e-3,
        # ImageJ writes the escape as text.
        "µm μm \\u00b5m um micron microns micrometer micrometers micrometre micrometres": 1.0,
        "mm millimeter millimeters millimetre millimetres": 1e3,
        "cm centimeter centimetre": 1e4,
        "m meter metre": 1e6,
    }
)
_SECONDS = _by_spelling(
    {
        "ns nanosecond": 1e-9,
        "µs μs us microsecond": 1e-6,
        "ms msec millisecond": 1e-3,
        "s sec second seconds": 1.0,
        "min minute minutes": 60.0,
        "h hr hour hours": 3600.0,
        "d day": 86400.0,
    }
)


def micrometres(value: Any, unit: Any) -> float | None:
    """Convert a length; None stands for one that is absent, zero or in no known unit."""
    return _convert(value, unit, _MICROMETRES)


def seconds(value: Any, unit: Any) -> float | None:
    return _convert(value, unit, _SECONDS)


def coordinates(values: Mapping[str, tuple[Any, Any]]) -> dict[str, float]:
    """Convert a (value, unit) for each axis letter, keeping its sign. The unknown are left out."""
    found = {}
    for axis, (value, unit) in values.items():
        factor = seconds(1, unit) if axis == "T" else micrometres(1, unit)
        if factor and value not in (None, "") and math.isfinite(float(value)):
            found[axis] = float(value) * factor
    return found


def hex_colour(rgb: Iterable[int]) -> str:
    return "#" + bytes(int(level) for level in rgb)[:3].hex()


def _convert(value: Any, unit: Any, factors: Mapping[str, float]) -> float | None:
    converted = abs(float(value or 0)) * factors.get(str(unit).lower(), 0)
    return converted if 0 < converted < math.inf else None
