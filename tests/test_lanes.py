"""Arithmetic on lanes, against NumPy's on the same arrays."""

import numba
import numpy as np
import pytest

from napari_nlbayes.lanes import LANES, by_lane, sqrt, where, zero_lanes, zero_like


@numba.njit
def on_lanes(first, second, result):
    a, b, out = by_lane(first), by_lane(second), by_lane(result)
    for row in range(len(a)):
        total = zero_like(a[row])
        total += 2 - a[row] / b[row] * 3
        mask = (a[row] < 0.5) & (b[row] > 0.5) | (a[row] == b[row])
        out[row] = where(mask, sqrt(a[row]), total)


@pytest.mark.parametrize("dtypes", ["fff", "fdd", "ddf"])
def test_lanes_compute_as_arrays_do(dtypes):
    values = np.random.default_rng(0).random((3, 5, LANES))
    values[:2, 0], values[0, 1, 3] = 0.75, np.nan
    a, b, result = (own.astype(dtype) for own, dtype in zip(values, dtypes, strict=True))
    on_lanes(a, b, result)
    expected = np.where((a < 0.5) & (b > 0.5) | (a == b), np.sqrt(a), 2 - a / b * 3)
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_new_lanes_start_on_a_cache_line(dtype):
    for array in [zero_lanes((length, 3), dtype) for length in range(1, 9)]:
        assert (array.shape[1:], array.any(), array.ctypes.data % 64) == ((3, LANES), False, 0)
