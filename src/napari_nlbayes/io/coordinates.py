"""Pixel coordinates from a table, as napari, ImageJ, MATLAB or a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError

ORDERS = ("xy", "yx")
# The coordinate of the first pixel's centre.
ORIGINS = {"napari, Python": 0.0, "ImageJ": 0.5, "MATLAB": 1.0}

# The names of the row's and the column's coordinate, the preferred ones first.
_NAMES = (
    *((f"axis{n}", f"axis{n + 1}") for n in (3, 2, 1, 0)),
    ("y", "x"),
    ("ym", "xm"),
    ("row", "column"),
    ("row", "col"),
    ("centroid0", "centroid1"),
    ("centrey", "centrex"),
    ("centery", "centerx"),
)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# Neither a spreadsheet's error value nor NumPy's "# x y" header is a comment.
_COMMENT = re.compile(r"#(?!\s*[xy]\W+[xy]\s*$)(\s|#|$)", re.IGNORECASE)
_SUMMARIES = {"total", "sum", "mean", "average", "sd", "min", "max"}
_GROUPED = re.compile(r"\d{1,3}[.,\s']\d{3}[.,]\d+")
_PIXELS = ("", "px", "pix", "pixel", "pixels")

Row = tuple[int, list[str]]


@contextmanager
def coordinate_table(path: Path, role: str) -> Iterator[tuple[list[str], list[Row]]]:
    """Give a file's header and numbered rows. An `InputError` within gains the file's name."""
    if not path.exists():
        raise InputError(f"There is no file at {path}.")
    # Only ASCII matters in the table, so a title in another encoding does no harm.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        if "\0" in text:
            raise InputError("it is not UTF-8 text; save it as CSV UTF-8")
        yield _header_and_rows(text.splitlines())
    except (InputError, csv.Error) as error:
        raise InputError(f"{path.name} cannot be read as {role}: {error}.") from error


def positions(
    header: list[str], rows: list[Row], order: str | None, origin: float | None
) -> NDArray[np.float64]:
    """Return each row's (row, column) in the image, counted from 0."""
    found = numbers(rows, _coordinate_columns(header, rows, order))
    if origin is None:
        # ImageJ numbers its rows from 1, in a column with no name.
        numbering = (cells[header.index("")] for _, cells in rows[:1] if "" in header[: len(cells)])
        is_imagej = bool(re.fullmatch(r"1([.,]0*)?", next(numbering, "")))
        origin = ORIGINS["ImageJ"] if is_imagej else 0.0
    return found - origin


def column_names(header: list[str]) -> list[str]:
    """Return them in lower case, without units, spaces or punctuation."""
    return [re.sub(r"[(\[].*|[\W_]|(?<=[ _])px$", "", cell.lower()) for cell in header]


def _header_and_rows(lines: list[str]) -> tuple[list[str], list[Row]]:
    """Split the lines at the separator that gives the most rows of numbers."""
    tables = [_split(lines, separator) for separator in ";\t|, "]
    # With equal counts the first wins, so that "1,5;2,5" is split at its semicolon.
    table = max(tables, key=lambda rows: sum(_is_data(cells) for _, cells in rows))
    first = next((n for n, (_, cells) in enumerate(table) if _is_data(cells)), None)
    if first is None:
        raise InputError("it has no rows of two or more numbers")
    named = [n for n, (_, cells) in enumerate(table) if _named_columns(cells)]
    if named:
        header = table[named[0]][1]
        return header, [row for row in table[named[0] + 1 :] if row[1] != header]
    return [], table[first:]


def _split(lines: list[str], separator: str) -> list[Row]:
    rows = []
    for number, line in enumerate(lines, 1):
        if not _COMMENT.match(line):
            line = line.strip("# ") if separator == " " else re.sub(r"^#(?=\s*[xXyY])", "", line)
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((number, cells))
    return rows


def _is_data(cells: list[str]) -> bool:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 2


def _named_columns(header: list[str]) -> tuple[int, int] | None:
    names = column_names(header)
    for row, column in _NAMES:
        if row in names and column in names:
            if names.count(row) > 1 or names.count(column) > 1:
                raise InputError(f"two columns are named {row} or {column}")
            return names.index(row), names.index(column)
    return None


def _coordinate_columns(header: list[str], rows: list[Row], order: str | None) -> tuple[int, int]:
    """Return the column of the image's rows, then that of its columns."""
    if columns := _named_columns(header):
        unit = re.search(r"[(\[](.*)[)\]]", header[columns[0]])
        if unit and unit[1].strip().lower() not in _PIXELS:
            raise InputError(f"its coordinates are in {unit[1]}, and must be in pixels")
        for line, cells in rows:
            if any(cells[len(header) :]):
                raise InputError(
                    f"line {line} has more values than the header; with decimal commas, "
                    "separate the values by semicolons"
                )
        if order is None:
            return columns
        filled = sorted(columns)
    else:
        filled = sorted({n for _, cells in rows for n, cell in enumerate(cells) if cell})
        if len(filled) != 2:
            raise InputError(f"it has {len(filled)} columns and no header that names x and y")
        if order is None:
            raise InputError("no header names x and y, so choose the axis order")
    return (filled[0], filled[1]) if order == "yx" else (filled[1], filled[0])


def numbers(rows: list[Row], columns: Sequence[int]) -> NDArray[np.float64]:
    values: list[float] = []
    first_lines: dict[str, int] = {}
    for line, cells in rows:
        if label := _SUMMARIES.intersection(cell.lower().rstrip(":") for cell in cells):
            raise InputError(f"line {line} is a summary ({label.pop()}), not a position; delete it")
        for column in columns:
            cell = cells[column] if column < len(cells) else ""
            if _GROUPED.fullmatch(cell):
                raise InputError(f"line {line} has {cell!r}; remove the thousands separators")
            if not _NUMBER.fullmatch(cell):
                raise InputError(f"line {line} has {cell[:30]!r} where a coordinate should be")
            for mark in set(cell) & set(".,"):
                first_lines.setdefault(mark, line)
            values.append(float(cell.replace(",", ".")))
    if len(first_lines) > 1:
        raise InputError(
            f"line {first_lines['.']} has a decimal point and line {first_lines[',']} a comma; "
            "remove any thousands separators"
        )
    return np.reshape(values, (-1, len(columns)))
