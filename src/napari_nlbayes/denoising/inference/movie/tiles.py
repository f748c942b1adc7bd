"""The overlapping square tiles in which a movie is modelled, and the sum of their models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# Each pixel lies in up to four tiles. A tile holds a few cells of the size that a neuron has.
STEP = 16
SIDE = 2 * STEP
WINDOW = np.outer(*[np.hanning(SIDE + 2)[1:-1]] * 2).astype(np.float32)

_Floats = NDArray[np.float32]


def covering_shape(shape: NDArray[Any]) -> list[int]:
    """Return the smallest shape that tiles cover exactly, and that holds this one."""
    return [max(size + -size % STEP, SIDE) for size in shape.tolist()]


def tile_counts(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[-2] // STEP - 1, shape[-1] // STEP - 1


def tile_box(row: int, column: int) -> tuple[slice, slice]:
    return slice(row * STEP, row * STEP + SIDE), slice(column * STEP, column * STEP + SIDE)


def overlaid(tiles: _Floats) -> _Floats:
    """Add up (rows, columns, SIDE, SIDE) into one plane."""
    rows, columns = tiles.shape[:2]
    quarters = tiles.reshape(rows, columns, 2, STEP, 2, STEP).transpose(2, 4, 0, 3, 1, 5)
    plane = np.zeros((rows + 1, STEP, columns + 1, STEP), np.float32)
    for y, x in np.ndindex(2, 2):
        plane[y : y + rows, :, x : x + columns] += quarters[y, x]
    return plane.reshape((rows + 1) * STEP, -1)


def blended(values: NDArray[Any]) -> _Floats:
    """Spread one value for each tile smoothly over the plane."""
    windows = np.broadcast_to(WINDOW, (*values.shape, SIDE, SIDE))
    return overlaid(windows * values.astype(np.float32)[..., None, None]) / overlaid(windows)


@dataclass(frozen=True)
class Products:
    """A movie in which each tile is a sum of pictures, each times its time course.

    Attributes
    ----------
    pictures, courses
        (components, SIDE²) and (frames, components), tile by tile.
    counts
        The number of components in each tile, as (rows, columns).
    """

    pictures: _Floats
    courses: _Floats
    counts: NDArray[np.intp]

    def at(self, frame: int) -> _Floats:
        starts = np.append(0, self.counts.cumsum())
        shape = self.counts.size, len(self.pictures)
        factors = sparse.csr_array((self.courses[frame], np.arange(shape[1]), starts), shape)
        return overlaid((factors @ self.pictures).reshape(*self.counts.shape, SIDE, SIDE))
