"""Comparing, reading and adding up the blocks that `grouping` filters."""

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.jit import kernel

_Floats = NDArray[np.float32]
_Corners = NDArray[np.int64]

BLOCK = 8
RADIUS = 16
SPAN = 2 * RADIUS + 1


@kernel
def block_distances(guide: _Floats, top: int, left: int, rows: int, columns: int) -> _Floats:
    """Compare each block of a grid, starting at `top` and `left`, with all within `RADIUS`."""
    distances = np.empty((rows, columns, SPAN * SPAN), np.float32)
    line = np.empty(BLOCK * columns, np.float32)
    pixels, width = guide.ravel(), guide.shape[1]
    for row in range(rows):
        own = (top + BLOCK * row) * width + left
        for number in range(SPAN * SPAN):
            other = own + (number // SPAN - RADIUS) * width + number % SPAN - RADIUS
            for x in range(len(line)):
                total = np.float32(0)
                for y in range(BLOCK):
                    at = y * width + x
                    total += (pixels[np.uint64(own + at)] - pixels[np.uint64(other + at)]) ** 2
                line[x] = total
            for column in range(columns):
                total = np.float32(0)
                for x in range(BLOCK):
                    total += line[np.uint64(BLOCK * column + x)]
                distances[row, column, number] = total
    return distances.reshape(rows * columns, -1)


@kernel
def read_deviations(
    estimate: _Floats, noisy: _Floats, corners: _Corners
) -> tuple[_Floats, _Floats, _Floats]:
    """Return each group's estimated and noisy blocks minus the estimates' mean, and that mean."""
    groups, members = corners.shape
    clean = np.empty((groups, members, BLOCK * BLOCK), np.float32)
    raw, means = np.empty_like(clean), np.zeros((groups, BLOCK * BLOCK), np.float32)
    first, second, width = estimate.ravel(), noisy.ravel(), noisy.shape[1]
    for group in range(groups):
        mean = means[group]
        for member in range(members):
            own_clean, own_raw = clean[group, member], raw[group, member]
            for y in range(BLOCK):
                start = corners[group, member] + y * width
                for x in range(BLOCK):
                    own_clean[y * BLOCK + x] = first[np.uint64(start + x)]
                for x in range(BLOCK):
                    own_raw[y * BLOCK + x] = second[np.uint64(start + x)]
            for i in range(BLOCK * BLOCK):
                mean[i] += own_clean[i]
        mean /= np.float32(members)
        for member in range(members):
            for i in range(BLOCK * BLOCK):
                clean[group, member, i] -= mean[i]
            for i in range(BLOCK * BLOCK):
                raw[group, member, i] -= mean[i]
    return clean, raw, means


@kernel
def noise_shares(scatters: _Floats, variances: _Floats, members: int) -> None:
    """Turn each group's scatter matrix ``n C`` into ``σ² (C + σ² I)⁻¹``, by Gauss-Jordan steps."""
    pivot_row = np.empty(BLOCK * BLOCK, np.float32)
    for group in range(len(scatters)):
        matrix = scatters[group]
        matrix /= np.float32(members) * variances[group]
        # The trace's share keeps it positive definite in float32 where contrast dwarfs the noise.
        diagonal = np.float32(1 + 1e-5 * np.trace(matrix))
        for i in range(BLOCK * BLOCK):
            matrix[i, i] += diagonal
        for k in range(BLOCK * BLOCK):
            inverse = np.float32(1) / matrix[k, k]
            matrix[k, k] = 1
            for j in range(BLOCK * BLOCK):
                pivot_row[j] = matrix[k, j] * inverse
            factors = matrix[:, k].copy()
            matrix[:, k] = 0
            for i in range(BLOCK * BLOCK):
                row, factor = matrix[i], factors[i]
                for j in range(BLOCK * BLOCK):
                    row[j] -= factor * pivot_row[j]
            for j in range(BLOCK * BLOCK):
                matrix[k, j] = pivot_row[j]


@kernel
def add_residual(
    residual: _Floats, lost: _Floats, variances: _Floats, corners: _Corners, sums: _Floats
) -> None:
    """Add the blocks' residual to `sums[0]`, and count them in `sums[1]`.

    `lost` is what the same filter takes from the first estimate. Where that exceeds the noise it
    is a detail that the group lacks, such as a spot, and is given back.
    """
    totals, counts, width = sums[0].ravel(), sums[1].ravel(), sums.shape[2]
    block = np.empty(BLOCK * BLOCK, np.float32)
    for group in range(len(corners)):
        limit = variances[group] ** 2
        for member in range(corners.shape[1]):
            own_residual, own_lost = residual[group, member], lost[group, member]
            for i in range(BLOCK * BLOCK):
                fourth = own_lost[i] ** 2 * own_lost[i] ** 2
                block[i] = own_residual[i] - own_lost[i] * fourth / (fourth + limit)
            for y in range(BLOCK):
                start = corners[group, member] + y * width
                for x in range(BLOCK):
                    totals[np.uint64(start + x)] += block[y * BLOCK + x]
                for x in range(BLOCK):
                    counts[np.uint64(start + x)] += 1
