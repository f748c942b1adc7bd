"""Result tables as CSV, and their numbers as they are shown."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from napari_nlbayes.core.storage import atomic_file


def write_table(path: Path, table: Any) -> None:
    """Write a pandas table atomically."""
    write_parts(path, [table])


def write_parts(path: Path, parts: Iterable[Any]) -> None:
    """Write tables with the same columns as one."""
    with atomic_file(path) as file:
        for number, table in enumerate(parts):
            file.write(as_csv(table, header=not number).encode())


def as_csv(table: Any, header: bool = True) -> str:
    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: column.map(_as_text) for name, column in texts.items()})
    return str(table.to_csv(index=False, header=header, float_format="%.7g"))


def rounded(value: float, digits: int = 4) -> str:
    """Write at least this many significant digits, with no exponent unless it is extreme."""
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".") if decimals else f"{value:.0f}"


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
