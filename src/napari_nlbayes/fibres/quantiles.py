"""Quantiles by vectorised sorting. NumPy's own take several times as long on a frame."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_nlbayes.jit import kernel
from napari_nlbayes.lanes import LaneArray, Lanes, where, zero_like


def quantile(values: NDArray[Any], shares: ArrayLike) -> Any:
    """As `np.quantile` over all axes, for finite values."""
    ranked, places = np.sort(values, axis=None), np.multiply(shares, values.size - 1)
    below, above = ranked[places.astype(np.intp)], ranked[np.ceil(places).astype(np.intp)]
    return below + places % 1 * (above - below)


def median(values: NDArray[Any]) -> float:
    return float(quantile(values, 0.5))


@kernel
def median_of_lanes(values: LaneArray, fewest: int) -> Lanes:
    """Leave out NaN, and give NaN if fewer are left than this. It reorders the values."""
    count, kept = zero_like(values[0]), len(values) // 2 + 1
    for k in range(len(values)):
        is_number = values[k] == values[k]
        count, carried = where(is_number, count + 1, count), where(is_number, values[k], np.inf)
        for place in range(min(k, kept)):
            held = values[place]
            values[place] = where(held < carried, held, carried)
            carried = where(held > carried, held, carried)
        values[k] = carried
    low = high = values[0]
    for k in range(1, kept):
        low, high = where(count > 2 * k, values[k], low), where(count > 2 * k - 1, values[k], high)
    return where(count < fewest, np.nan, (low + high) * 0.5)
