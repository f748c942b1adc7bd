"""Points and shapes from a CSV file, as napari saves them. Points may come from other programs."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.coordinates import naming, positions, read_table
from napari_nlbayes.io.delimited import Row, numbers

SUFFIXES = (".csv", ".tsv", ".txt")
_OTHER_COORDINATES = ("z", "t", "slice", "frame")
# The fewest and the most vertices of each kind of shape.
_VERTICES = {
    "rectangle": (4, 4),
    "ellipse": (4, 4),
    "polygon": (3, np.inf),
    "line": (2, 2),
    "path": (2, np.inf),
}


@dataclass(frozen=True)
class DrawnRegions:
    """Coordinates along an image's last axes. It holds either points or shapes.

    `unused` names the columns that look like further coordinates.
    """

    dimensions: int
    points: NDArray[np.float64] | None = None
    shapes: tuple[tuple[str, NDArray[np.float64]], ...] = ()
    unused: tuple[str, ...] = ()


def read_regions(path: Path) -> DrawnRegions:
    with naming(path, "regions"):
        table = read_table(path)
        names, rows = table.names, table.rows
        if not names:
            raise InputError("no header names its coordinates; call them x and y")
        stated = positions(table, None, None)
        if unit := next(filter(None, stated.units), ""):
            raise InputError(f"its coordinates are in {unit}, and must be in pixels")
        vertices = stated.in_pixels()
        if len(axes := sorted(name for name in names if re.fullmatch(r"axis\d", name))) > 2:
            vertices = numbers(rows, [names.index(axis) for axis in axes])
        if "shapetype" not in names:
            unused = tuple(name for name in names if name in _OTHER_COORDINATES)
            return DrawnRegions(vertices.shape[1], vertices, unused=unused)
        if not {"index", "vertexindex"} <= set(names):
            raise InputError("a table of shapes needs the columns index and vertex-index")
        shape, vertex = numbers(rows, [names.index("index"), names.index("vertexindex")]).T
        shapes = []
        for number in np.unique(shape):
            own = sorted(np.flatnonzero(shape == number), key=vertex.__getitem__)
            if not np.array_equal(vertex[own], range(len(own))):
                raise InputError(f"the shape at line {rows[own[0]][0]} lacks or repeats a vertex")
            shapes.append((_kind(rows[own[0]], names.index("shapetype"), len(own)), vertices[own]))
        return DrawnRegions(vertices.shape[1], shapes=tuple(shapes))


def _kind(row: Row, column: int, vertices: int) -> str:
    line, cells = row
    kind = "".join(cells[column : column + 1]).lower()
    if kind not in _VERTICES:
        raise InputError(f"line {line} has the unknown shape {kind[:30]!r}")
    if not _VERTICES[kind][0] <= vertices <= _VERTICES[kind][1]:
        raise InputError(f"the {kind} at line {line} has {vertices} vertices")
    return kind
