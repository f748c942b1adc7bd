"""Result tables as CSV."""

from pathlib import Path
from typing import Any

from napari_nlbayes.storage import atomic_file


def write_table(path: Path, table: Any) -> None:
    """Write a pandas table atomically."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: column.map(_as_text) for name, column in texts.items()})
    with atomic_file(path) as file:
        table.to_csv(file, index=False, float_format="%.7g")


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
