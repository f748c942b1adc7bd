"""Fitting patches of 1 to 12 cores, each with its own amplitude, to a batch of peaks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.sampler.kriging import Batch
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES, MIN_SIGNIFICANCE, Fits
from napari_nlbayes.jit import kernel, short_loop_kernel
from napari_nlbayes.lanes import (
    LANES,
    LaneArray,
    Lanes,
    by_lane,
    sqrt,
    where,
    zero_lanes,
    zero_like,
)

_Floats = NDArray[np.float64]
_Links = NDArray[np.int32]


@kernel
def fit_patches(
    batch: Batch,
    freedom: _Floats,
    links: _Links,
    values: _Floats,
    signs: NDArray[np.int8],
    fits: Fits,
    start: int,
) -> None:
    """The batch's first window is row `start` of `signs` and the fits. Its pulls are used up."""
    members, amplitudes, explained, variances = _grow(batch, freedom, links)[:4]
    for lane in range(min(LANES, len(signs) - start)):
        n = start + lane
        for shape in range(min(MAX_CORES, int(freedom[lane]) // 2)):
            if explained[shape, lane] > 0:
                height = 0.0
                for k in range(shape + 1):
                    fits.cores[n, shape, k] = members[k, lane]
                    if amplitudes[shape, k, lane] > height:
                        height, peak = amplitudes[shape, k, lane], members[k, lane]
                closure = 1.0
                if shape > 1:
                    own = amplitudes[shape, : shape + 1, lane]
                    closure = _closure(links, values, fits.cores[n, shape], own, signs[n])
                fits.explained[n, shape] = explained[shape, lane] * closure**2
                fits.variance[n, shape], fits.height[n, shape] = variances[shape, lane], height
                fits.level[n, shape] = values[peak]


class _Growth(NamedTuple):
    """Forward selection in a batch, with the precision factorised one core at a time.

    Attributes
    ----------
    members, amplitudes, explained, variances
        For each size: the new core, all amplitudes, what they explain if all are lit and
        otherwise 0, and the variance that is left.
    factors, overlaps, inverse
        The factor's rows, their entries at the newest member, and its inverse on the members.
    cores, state
        For each core of the window: its number; and its `_DIAGONAL`, `_FREE` and `_TOUCHING`.
    around, best
        The newest member's neighbours; and the next one's `_PLACE`, `_PULL` and `_OWN` diagonal.
    """

    members: NDArray[np.intp]
    amplitudes: _Floats
    explained: _Floats
    variances: _Floats
    factors: _Floats
    overlaps: _Floats
    inverse: _Floats
    cores: NDArray[np.float32]
    state: _Floats
    around: NDArray[np.float32]
    best: _Floats


_DIAGONAL, _FREE, _TOUCHING = _PLACE, _PULL, _OWN = range(3)


@kernel
def _grow(batch: Batch, freedom: _Floats, links: _Links) -> _Growth:
    """Add the adjacent core that stands out most, again and again."""
    size = len(batch.visible)
    growth = _Growth(
        np.empty((MAX_CORES, LANES), np.intp),
        zero_lanes((MAX_CORES, MAX_CORES), np.float64),
        zero_lanes((MAX_CORES,), np.float64),
        zero_lanes((MAX_CORES,), np.float64),
        zero_lanes((MAX_CORES, size), np.float64),
        zero_lanes((MAX_CORES,), np.float64),
        zero_lanes((MAX_CORES, MAX_CORES), np.float64),
        zero_lanes((size,), np.float32),
        zero_lanes((3, size), np.float64),
        zero_lanes((links.shape[1],), np.float32),
        zero_lanes((3,), np.float64),
    )
    state, best = by_lane(growth.state), by_lane(growth.best)
    for a in range(size):
        state[_DIAGONAL, a] = by_lane(batch.precision)[a, a]
        state[_FREE, a] = by_lane(batch.visible)[a]
        for lane in range(LANES):
            growth.cores[a, lane] = batch.cores[lane, a]
    amplitudes, inverse = by_lane(growth.amplitudes), by_lane(growth.inverse)
    overlaps, errors = by_lane(growth.overlaps), by_lane(zero_lanes((MAX_CORES,), np.float64))
    energy, spare = by_lane(batch.totals)[0], by_lane(freedom.reshape(1, LANES))[0]
    best[_PULL], best[_OWN] = by_lane(batch.pulls)[0], state[_DIAGONAL, 0]
    explained, is_growing = zero_like(energy), spare > 0
    for shape in range(MAX_CORES):
        _take_in(batch, links, growth, shape)
        scale = 1 / sqrt(best[_OWN])
        score, inverse[shape, shape] = best[_PULL] * scale, scale
        explained += score * score
        variance = where(energy > explained, energy - explained, 0) / (spare - shape - 1)
        is_lit = is_growing
        for m in range(shape + 1):
            for k in range(m, shape):
                inverse[shape, m] -= overlaps[k] * scale * inverse[k, m]
            amplitude = amplitudes[max(shape - 1, 0), m] + score * inverse[shape, m]
            amplitudes[shape, m] = amplitude
            errors[m] += inverse[shape, m] * inverse[shape, m]
            least = MIN_SIGNIFICANCE**2 * variance * errors[m]
            is_lit &= (amplitude > 0) & (amplitude * amplitude > least)
        by_lane(growth.explained)[shape] = where(is_lit, explained, 0)
        by_lane(growth.variances)[shape] = variance
        if shape < MAX_CORES - 1:
            _choose_next(by_lane(batch.pulls), growth, shape, score, scale)
            is_growing &= best[_PULL] > 0
    return growth


@kernel
def _take_in(batch: Batch, links: _Links, growth: _Growth, shape: int) -> None:
    """Look up what belongs to the next member, which is another core in each lane."""
    members, _, _, _, factors, overlaps, _, _, state, around, best = growth
    cores, precision = batch.cores, batch.precision
    for lane in range(LANES):
        added = np.uintp(best[_PLACE, lane])
        core = np.uintp(cores[lane, added])
        members[shape, lane], state[_FREE, added, lane] = core, 0
        for a in range(cores.shape[1]):
            factors[shape, a, lane] = precision[added, a, lane]
        for k in range(shape):
            overlaps[k, lane] = factors[k, added, lane]
        for link in range(len(around)):
            around[link, lane] = links[core, link]


@kernel
def _choose_next(pulls: LaneArray, growth: _Growth, shape: int, score: Lanes, scale: Lanes) -> None:
    """Take the newest member out of the other cores' pulls, and find the strongest that touches."""
    factors, overlaps = by_lane(growth.factors), by_lane(growth.overlaps)
    cores, around = by_lane(growth.cores), by_lane(growth.around)
    state, best = by_lane(growth.state), by_lane(growth.best)
    place, pull, own = best[_PLACE], zero_like(score), zero_like(score) + 1
    for a in range(len(cores)):
        factor = factors[shape, a]
        for k in range(shape):
            factor -= overlaps[k] * factors[k, a]
        factors[shape, a] = factor = factor * scale
        pulls[a] = left = pulls[a] - score * factor
        state[_DIAGONAL, a] = diagonal = state[_DIAGONAL, a] - factor * factor
        is_beside = cores[a] == around[0]
        for link in range(1, len(around)):
            is_beside |= cores[a] == around[link]
        state[_TOUCHING, a] = touches = where(is_beside, 1, state[_TOUCHING, a])
        is_best = touches * state[_FREE, a] * left > 0
        is_best &= left * left * own > pull * pull * diagonal
        pull, own = where(is_best, left, pull), where(is_best, diagonal, own)
        place = where(is_best, a, place)
    best[_PLACE], best[_PULL], best[_OWN] = place, pull, own


@short_loop_kernel
def _closure(
    links: _Links, values: _Floats, cores: NDArray[np.int32], amplitudes: _Floats, sign: int
) -> float:
    """Return the smallest step down from a patch to a core outside, as a share of its amplitude.

    It is about 0 for the end of a fibre or the corner of a bright area, which are not objects.
    """
    closure = 1.0
    for k in range(len(amplitudes)):
        for link in range(links.shape[1]):
            other = links[cores[k], link]
            step = sign * (values[cores[k]] - values[other])
            if other >= 0 and step < closure * amplitudes[k]:
                is_outside = True
                for m in range(len(amplitudes)):
                    is_outside &= cores[m] != other
                closure = step / amplitudes[k] if is_outside else closure
    return max(closure, 0.0)
