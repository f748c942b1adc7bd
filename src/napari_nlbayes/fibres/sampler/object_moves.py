"""The Gibbs moves of the adaptive model, which add, remove and reshape whole objects.

Each candidate is tissue, or an object of one of its shapes, and no object covers another's peak.
Given the `Population`, the probability of such a state is the product, over its objects, of

    rate(amplitude) / tissue density × the shape's share × the shape's ratio.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.fibres.sampler.candidates import Candidates
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES, SHAPES
from napari_nlbayes.jit import short_loop_kernel

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

# The objects' density over log amplitude is linear between knots an octave apart.
_KNOTS = 24
# The bright and the dark objects that are expected at a knot before the frame is seen. A bundle
# of fewer cores than this expects fewer in proportion.
_RATE_PRIOR, _FULL_BUNDLE = np.array([8.0, 0.3]), 18_000
# The counts of the Dirichlet prior of the shapes' shares.
SHAPE_PRIOR = np.array([2.0] + [0.3] * (MAX_CORES - 1) + [3.0] * (SHAPES - MAX_CORES))
# A candidate is clear if the tissue's density is less than this many times the prior's rate.
_CLEAR = 4


def rate_prior(cores: int) -> _Floats:
    """Return the shape of the gamma prior of a bright and of a dark rate; its scale is 1."""
    prior: _Floats = _RATE_PRIOR * min(cores / _FULL_BUNDLE, 1)
    return prior


class Population(NamedTuple):
    """What is learnt of a frame's objects. The first index is 0 for bright, and 1 for dark.

    Attributes
    ----------
    rates
        (2, channels, knots): the expected number of objects at each knot.
    shares
        (2, shapes): the share of objects with each shape.
    first_knot
        Its amplitude, in the values' units.
    """

    rates: _Floats
    shares: _Floats
    first_knot: float

    @classmethod
    def prior(cls, cores: int, channels: int, first_knot: float) -> "Population":
        rates = np.multiply.outer(rate_prior(cores), np.ones((channels, _KNOTS)))
        return cls(rates, np.tile(SHAPE_PRIOR / SHAPE_PRIOR.sum(), (2, 1)), first_knot)


class Sites(NamedTuple):
    """The candidates as the moves read them. Named tuples pass into numba as they are.

    Attributes
    ----------
    knot, weights
        The knot below the amplitude, and (sites, 2): what the rates at that knot and the next
        are multiplied by in the odds.
    shapes
        Those that each site can have, in rows filled up with −1.
    is_crowded
        Marks those with a shape that covers another's peak.
    is_clear
        Marks those that the tissue would hardly make. The population is learnt from these
        alone, or it would grow until it took in the tissue's own tail.
    """

    kind: _Indices
    channel: _Indices
    knot: _Indices
    weights: _Floats
    is_clear: NDArray[np.bool_]
    shape_ratio: _Floats
    cores: NDArray[np.int32]
    rate_prior: _Floats
    channels_used: _Indices
    peaks: NDArray[np.uint32]
    shapes: NDArray[np.int8]
    is_crowded: NDArray[np.bool_]

    @classmethod
    def of(cls, candidates: Candidates, cores: int, first_knot: float) -> "Sites":
        octaves = np.log2(np.maximum(candidates.amplitude / first_knot, 1))
        knot, above = np.divmod(octaves.clip(max=_KNOTS - 1.001), 1)
        tissue = np.exp(candidates.log_tissue.clip(-200))
        kind = (candidates.sign < 0).astype(np.intp)
        return cls(
            kind,
            candidates.channel,
            knot.astype(np.intp),
            np.column_stack([1 - above, above]) / (math.log(2) * tissue[:, None]),
            tissue < _CLEAR * rate_prior(cores)[kind],
            candidates.shape_ratio,
            candidates.cores,
            rate_prior(cores),
            np.unique(candidates.channel),
            candidates.cores[:, 0, 0].astype(np.uint32),
            *_possible_shapes(candidates.cores, candidates.shape_ratio, cores),
        )


@short_loop_kernel
def _possible_shapes(
    members: NDArray[np.int32], ratios: _Floats, cores: int
) -> tuple[NDArray[np.int8], NDArray[np.bool_]]:
    is_peak, is_crowded = np.zeros(cores + 1, np.bool_), np.zeros(len(members), np.bool_)
    is_peak[members[:, 0, 0]], shapes = True, np.full(ratios.shape, -1, np.int8)
    for site in range(len(members)):
        count = 0
        for shape in range(SHAPES):
            if ratios[site, shape] > 0:
                shapes[site, count], count = shape, count + 1
                for k in range(1, MAX_CORES):
                    is_crowded[site] |= is_peak[members[site, shape, k]]
    return shapes, is_crowded


class State(NamedTuple):
    """One chain's current draw.

    Attributes
    ----------
    shape
        Each site's, or −1 where it is tissue.
    covering, is_peak
        For each core: how many objects cover it, and whether one has its peak there.
    """

    shape: _Indices
    covering: NDArray[np.int8]
    is_peak: NDArray[np.bool_]
    population: Population

    @classmethod
    def empty(cls, sites: Sites, cores: int, population: Population) -> "State":
        rates, shares, first_knot = population
        own = Population(rates.copy(), shares.copy(), first_knot)
        return cls(
            np.full(len(sites.kind), -1), np.zeros(cores, np.int8), np.zeros(cores, bool), own
        )


@short_loop_kernel
def object_move(
    sites: Sites, state: State, factor: float, rng: Generator, probabilities: _Floats
) -> int:
    """Draw each site's shape, or none, given the other objects. Add their chances to a sum.

    All odds are multiplied by `factor`. It returns how many more cores are covered than before.
    """
    kinds, channels, knots, weights, _, ratios, cores, _, _, peaks, shapes, is_crowded = sites
    chosen, covering, is_peak, (rates, shares, _) = state
    odds, gained, uniform = np.empty(SHAPES), 0, rng.random(len(chosen))
    for site in range(len(chosen)):
        kind, channel, knot = np.uint8(kinds[site]), np.uint8(channels[site]), np.uint8(knots[site])
        peak = peaks[site]
        if chosen[site] >= 0:
            for k in range(MAX_CORES):
                core = cores[site, chosen[site], k]
                if core < 0:
                    break
                covering[core] -= 1
                gained -= covering[core] == 0
            chosen[site], is_peak[peak] = -1, False
        if covering[peak]:
            continue
        total, rate = 1.0, weights[site, 0] * rates[kind, channel, knot]
        rate += weights[site, 1] * rates[kind, channel, knot + 1]
        count = 0
        while count < SHAPES and shapes[site, count] >= 0:
            shape = np.uint8(shapes[site, count])
            odds[count] = factor * rate * shares[kind, shape] * ratios[site, shape]
            for k in range(1, MAX_CORES if is_crowded[site] else 0):
                if cores[site, shape, k] < 0:
                    break
                if is_peak[cores[site, shape, k]]:
                    odds[count] = 0
            total, count = total + odds[count], count + 1
        draw, scale = uniform[site] * total, 1 / total
        for n in range(count):
            probabilities[site, np.uint8(shapes[site, n])] += odds[n] * scale
        for n in range(count if draw < total - 1 else 0):
            shape = shapes[site, n]
            if 0 <= draw < odds[n]:
                chosen[site], is_peak[peak] = shape, True
                for k in range(MAX_CORES):
                    core = cores[site, shape, k]
                    if core < 0:
                        break
                    gained += covering[core] == 0
                    covering[core] += 1
            draw -= odds[n]
    return gained


@short_loop_kernel
def population_move(sites: Sites, state: State, rng: Generator) -> None:
    """Assign each clear object to one of its two knots, and draw the population given those."""
    kinds, channels, knots, weights, is_clear, _, _, prior, channels_used, _, _, _ = sites
    chosen, _, _, (rates, shares, _) = state
    at_knot, with_shape = np.zeros_like(rates), np.zeros_like(shares)
    for site in range(len(chosen)):
        if chosen[site] >= 0 and is_clear[site]:
            kind, channel, knot = kinds[site], channels[site], knots[site]
            below = weights[site, 0] * rates[kind, channel, knot]
            above = weights[site, 1] * rates[kind, channel, knot + 1]
            at_knot[kind, channel, knot + (rng.random() * (below + above) < above)] += 1
            with_shape[kind, chosen[site]] += 1
    for kind in range(2):
        for channel in channels_used:
            for knot in range(_KNOTS):
                count = prior[kind] + at_knot[kind, channel, knot]
                rates[kind, channel, knot] = rng.standard_gamma(count)
        for shape in range(SHAPES):
            shares[kind, shape] = rng.standard_gamma(SHAPE_PRIOR[shape] + with_shape[kind, shape])
        shares[kind] /= shares[kind].sum()
