"""Bright areas that are too large to be one object, such as bacteria stuck together.

A clump stands out from the tissue 8 to 12 core spacings away: it is far brighter than nearly all
of that, both against its brightness and against how much it varies. Its outline at half its
height is closed, and holds more cores than one object can.
"""

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.graph import CoreGraph, components, local_mean
from napari_nlbayes.fibres.bundle.neighbourhoods import RING_STARTS
from napari_nlbayes.fibres.quantiles import quantile

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

MAX_CORES = 12
# A clump exceeds the bright end of its surroundings by these shares of that end's brightness, and
# of the surroundings' range. With less, several gaps between the fibres of `tissue_half` count.
_MIN_CONTRAST, _MIN_RANGES = 1.0, 1.5
# The dim end, the middle and the bright end of the surroundings, as ranks among 42 samples.
_DIM, _MEDIAN, _BRIGHT = 6, 21, 35


def find_clumps(graph: CoreGraph, values: _Floats, rest: _Floats, step: float) -> list[_Indices]:
    """Return the cores of each clump.

    `rest` is the values with the objects taken out. A clump must stand out there, so that a group
    of objects that can be told apart is still counted one by one.
    """
    if graph.coarse is None:
        return []
    coarse, picked = graph.coarse
    smooth = (rest + 6 * local_mean(rest[:, None], graph.adjacent)[:, 0]) / 7
    samples, tops = smooth[picked], smooth[graph.adjacent[picked]].max(axis=1)
    peaks = np.flatnonzero(tops >= tops[coarse.adjacent].max(axis=1))
    rings = coarse.neighbourhoods.rings(peaks)[0]
    ranked = np.sort(samples[rings[:, RING_STARTS[2] :]], axis=1)
    dim, bright, black = ranked[:, _DIM], ranked[:, _BRIGHT], quantile(samples, 0.003)
    # The last term keeps noise on an even field from counting.
    noise = max(quantile(np.abs(rest - smooth)[picked], 0.5), step)
    needed = np.maximum(_MIN_CONTRAST * (bright - black), _MIN_RANGES * (bright - dim)) + 5 * noise
    clumps, is_taken = [], np.zeros(len(graph), bool)
    for row in np.flatnonzero(tops[peaks] - bright > needed):
        nodes = picked[np.append(rings[row, : RING_STARTS[2]], peaks[row])]
        window: _Indices = np.unique(np.append(graph.neighbourhoods.rings(nodes)[0], nodes))
        middle = np.append(graph.adjacent[nodes[-1]], nodes[-1])
        half = (values[middle].max() + ranked[row, _MEDIAN]) / 2
        island = _island(graph, window[values[window] > half], middle)
        # One that goes on beyond the window is a part of the scene.
        is_closed = (values[np.setdiff1d(graph.adjacent[island], window)] <= half).all()
        if is_closed and len(island) > MAX_CORES and not is_taken[island].any():
            clumps.append(island)
            is_taken[island] = True
    return clumps


def _island(graph: CoreGraph, cores: _Indices, seeds: _Indices) -> _Indices:
    """Return those of the sorted `cores` that are connected with a seed through others of them."""
    rows, columns = np.nonzero(np.isin(links := graph.links[cores], cores))
    pairs = np.column_stack([rows, cores.searchsorted(links[rows, columns])])
    groups = components(pairs, len(cores))
    return cores[np.isin(groups, groups[np.isin(cores, seeds)])]
