"""How well two frames' pairs of half pictures match, to a fraction of a pixel."""

import math

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.jit import kernel

_Floats = NDArray[np.float64]
_Picture = NDArray[np.float32]

CORES_PER_SAMPLE, _MIN_MATCH_SDS = 8, 7


def refined(
    reference: _Picture, view: _Picture, field: NDArray[np.bool_], whole: NDArray[np.intp]
) -> tuple[_Floats, float]:
    """Fit a paraboloid to the correlation at the nine nearest shifts, over the same pixels.

    It returns the best shift, and the correlation there or 0.
    """
    starts, stops = np.maximum(1 - whole, 0), np.minimum(field.shape, field.shape - whole - 1)
    if (stops <= starts).any():
        return whole.astype(np.float64), 0.0
    matches, details, detail, shared = _products(reference, view, field, whole, starts, stops)
    both = details.clip(0) * max(detail, 0)
    scores = matches / 2 / np.sqrt(np.where(both > 0, both, np.inf))
    slope = np.array([scores[2, 1] - scores[0, 1], scores[1, 2] - scores[1, 0]]) / 2
    mixed = (scores[2, 2] + scores[0, 0] - scores[0, 2] - scores[2, 0]) / 4
    curvature = [[np.diff(scores[:, 1], 2)[0], mixed], [mixed, np.diff(scores[1], 2)[0]]]
    fraction = -np.linalg.lstsq(np.array(curvature), slope)[0]
    # Unrelated scenes match somewhere by chance, and the better the less they overlap.
    by_chance = math.tanh(_MIN_MATCH_SDS * math.sqrt(CORES_PER_SAMPLE / (shared or 1)))
    fraction = fraction.clip(-1, 1)
    match = float(scores[1, 1] + max(slope @ fraction, 0) / 2)
    return whole + fraction, match if match > by_chance else 0


@kernel
def _products(
    reference: _Picture,
    view: _Picture,
    field: NDArray[np.bool_],
    shift: NDArray[np.intp],
    starts: NDArray[np.intp],
    stops: NDArray[np.intp],
) -> tuple[_Floats, _Floats, float, int]:
    """Sum products of halves over the shared pixels, and count those.

    At the 3×3 shifts around this one, they are of the two frames' opposite halves, and of the
    reference's own. Then comes that of the view's own.
    """
    top, left, bottom, right = starts[0], starts[1], stops[0], stops[1]
    down, across = shift[0], shift[1]
    matches, details, detail, pixels = np.zeros((3, 3)), np.zeros((3, 3)), 0.0, 0
    own = np.empty((3, right - left), np.float32)
    for y in range(top, bottom):
        for x in range(right - left):
            here, there = np.uintp(left + x), np.uintp(left + across + x)
            shared = np.float32(field[y, here] & field[y + down, there])
            own[0, x], own[1, x] = shared * view[1, y, here], shared * view[0, y, here]
            own[2, x] = shared
            detail, pixels = detail + own[0, x] * own[1, x], pixels + int(shared)
        for k in range(3):
            for m in range(3):
                match = other = np.float32(0)
                for x in range(right - left):
                    row, there = y + down + k - 1, np.uintp(left + across + m - 1 + x)
                    first, second = reference[0, row, there], reference[1, row, there]
                    match += own[0, x] * first + own[1, x] * second
                    other += own[2, x] * first * second
                matches[k, m] += match
                details[k, m] += other
    return matches, details, detail, pixels
