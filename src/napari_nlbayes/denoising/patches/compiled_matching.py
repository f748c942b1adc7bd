"""The non-local search of `denoising.matching`, vectorised along rows."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.patches.geometry import Geometry, Offsets
from napari_nlbayes.denoising.patches.matching import (
    LARGEST_DIFFERENCE,
    NO_CANDIDATE,
    NUMBER_MASK,
    Search,
    steps_by_number,
)
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.errors import InputError
from napari_nlbayes.jit import kernel

_Ints = NDArray[np.int32]

# A constant row length lets the compiler prove that the ranks of a row do not overlap.
WIDEST_TILE = 128
_VECTOR = 16


def find_neighbours(window: Window, geometry: Geometry) -> _Ints:
    """Return the flat step from each patch centre to its neighbours, or 0 for none."""
    height, width = window.tile_shape
    if width > WIDEST_TILE:
        raise InputError(f"A tile can be at most {WIDEST_TILE} pixels wide.")
    if not geometry.neighbours:
        return np.zeros((height * width, 0), np.int32)
    search = Search.of(window, geometry)
    # Spare columns let the loops run in whole vectors.
    guide, barred = (np.pad(a, ((0, 0), (0, 2 * _VECTOR))) for a in (search.guide, search.barred))
    best = np.full((height, geometry.neighbours * WIDEST_TILE), NO_CANDIDATE, np.int32)
    rank = _ranking_kernel(search.inner, search.outer, geometry.neighbours)
    rank(guide, barred, geometry.search_offsets(), window.margin, _whole_vectors(width), best)
    keys = best.reshape(height, -1, WIDEST_TILE)[:, :, :width].transpose(0, 2, 1)
    steps: _Ints = steps_by_number(window, geometry).take(keys & NUMBER_MASK)
    return steps.reshape(height * width, -1)


def _whole_vectors(count: int) -> int:
    return -(-count // _VECTOR) * _VECTOR


@cache
def _ranking_kernel(
    inner: int, outer: int, count: int
) -> Callable[[_Ints, _Ints, Offsets, int, int, _Ints], None]:
    """Compile the search with its sizes as constants, so that the short loops unroll."""
    side, band = 2 * outer + 1, outer - inner
    spare = _whole_vectors(2 * outer)

    @kernel
    def rank(
        guide: _Ints, barred: _Ints, offsets: Offsets, margin: int, width: int, best: _Ints
    ) -> None:
        height, span, corner = len(best), width + spare, margin - outer
        # Running sums of the squared differences down each column. They may wrap around:
        # differences between them are still exact.
        sums = np.zeros((height + side, span), np.int32)
        beside, through = np.empty(span, np.int32), np.empty(span, np.int32)
        keys = np.empty(width, np.int32)
        distances = keys.view(np.float32)
        for number in range(len(offsets)):
            down, right = offsets[number, 0], offsets[number, 1]
            for row in range(height + side - 1):
                own = guide[corner + row, corner:]
                other = guide[corner + row + down, corner + right :]
                above, here = sums[row], sums[row + 1]
                for x in range(span):
                    gap = min(np.int32(abs(np.int32(own[x] - other[x]))), _LARGEST)
                    here[x] = above[x] + gap * gap
            for row in range(height):
                top, bottom = sums[row], sums[row + side]
                hole_top, hole_bottom = sums[row + band], sums[row + side - band]
                for x in range(span):
                    beside[x] = bottom[x] - top[x]
                    through[x] = beside[x] - (hole_bottom[x] - hole_top[x])
                for x in range(width):
                    total = np.int32(0)
                    for tap in range(band):
                        total = np.int32(total + beside[x + tap] + beside[x + side - band + tap])
                    for tap in range(band, side - band):
                        total = np.int32(total + through[x + tap])
                    distances[x] = total
                bars, ranks = barred[margin + row + down, margin + right :], best[row]
                for x in range(width):
                    key = np.int32(keys[x] & ~NUMBER_MASK | number | bars[x])
                    for place in range(count):
                        held = ranks[place * WIDEST_TILE + x]
                        ranks[place * WIDEST_TILE + x] = min(held, key)
                        key = max(held, key)

    return rank


_LARGEST = np.int32(LARGEST_DIFFERENCE)
