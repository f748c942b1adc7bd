"""The nearest usable cores to any core."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from napari_nlbayes.jit import short_loop_kernel

_Indices = NDArray[np.intp]

# A window of 37 cores, and some to spare for those that are not usable.
_LISTED = 52
_FEW = 50


class Neighbourhoods:
    """Lists a core's nearest others when they are first needed, for all later frames too."""

    def __init__(self, positions: NDArray[np.float64]) -> None:
        self._positions, self._tree = positions, _tree(positions)
        self._lists = np.zeros((len(positions), min(_LISTED, len(positions))), np.int32)
        self._is_listed = np.zeros(len(positions), bool)

    def nearest(self, cores: _Indices, count: int, usable: NDArray[np.bool_]) -> _Indices:
        """Return (cores, up to `count`), nearest first. A usable core is its own nearest."""
        if len(new := cores[~self._is_listed[cores]]):
            self._lists[new] = self._tree.query(self._positions[new], self._lists.shape[1])[1]
            self._is_listed[new] = True
        count = min(count, int(usable.sum()))
        nearest = _first_usable(self._lists, cores, count, usable)
        # For a few, a longer list is quicker to make than another tree.
        if 0 < len(short := np.flatnonzero(nearest[:, -1] < 0)) < _FEW:
            length, rows = min(4 * _LISTED, len(usable)), np.arange(len(short))
            longer = self._tree.query(self._positions[cores[short]], length)[1].astype(np.int32)
            nearest[short] = _first_usable(longer, rows, count, usable)
        if len(short := np.flatnonzero(nearest[:, -1] < 0)):
            found = _tree(self._positions[usable]).query(self._positions[cores[short]], count)[1]
            nearest[short] = np.flatnonzero(usable)[found.reshape(len(short), count)]
        return nearest


def _tree(positions: NDArray[np.float64]) -> KDTree:
    return KDTree(positions, balanced_tree=False, compact_nodes=False)


@short_loop_kernel
def _first_usable(
    lists: NDArray[np.int32], cores: _Indices, count: int, usable: NDArray[np.bool_]
) -> _Indices:
    nearest = np.full((len(cores), count), -1, np.intp)
    for n in range(len(cores)):
        found = 0
        for k in range(lists.shape[1]):
            if found < count and usable[lists[cores[n], k]]:
                nearest[n, found] = lists[cores[n], k]
                found += 1
    return nearest
