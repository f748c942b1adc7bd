"""Result tables as CSV."""

from pathlib import Path
from typing import Any

from napari_nlbayes.atomic import atomic_file


def write_table(path: Path, table: Any) -> None:
    """Write a pandas table atomically."""
    with atomic_file(path) as file:
        table.to_csv(file, index=False, float_format="%.7g")
