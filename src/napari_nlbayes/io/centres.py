"""Core centres from a CSV file."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.coordinates import ORDERS, coordinate_table, positions


def read_centres(
    path: str | os.PathLike[str], order: str | None = None, origin: float | None = None
) -> NDArray[np.float64]:
    """Read a CSV file of pixel coordinates into (cores, 2) rows and columns, counted from 0.

    Parameters
    ----------
    order
        "xy" or "yx": which coordinate comes first. It is needed if no header names them, and
        it overrides a header that does.
    origin
        The coordinate of the first pixel's centre: 0, or 1 for MATLAB. By default it is 0, or
        0.5 in a table with ImageJ's unnamed column of row numbers.
    """
    if order not in (None, *ORDERS):
        raise InputError(f"The axis order must be xy or yx, not {order!r}.")
    with coordinate_table(Path(path).expanduser(), "centres") as (header, rows):
        return positions(header, rows, order, origin)
