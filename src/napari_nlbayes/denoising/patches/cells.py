"""Sums over the square cells of a plane."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def cell_sums(plane: NDArray[Any], side: int) -> NDArray[np.float64]:
    """The last cells may overhang the plane, and hold what there is."""
    plane = np.pad(plane, [(0, -size % side) for size in plane.shape])
    rows = plane.reshape(-1, side, plane.shape[1]).sum(axis=1)
    sums: NDArray[np.float64] = rows.reshape(len(rows), -1, side).sum(axis=2, dtype=np.float64)
    return sums
