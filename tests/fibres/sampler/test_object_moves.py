"""The moves of whole objects against an enumerated posterior."""

from itertools import product

import numpy as np
import pytest
from monte_carlo import assert_means_agree
from scipy.special import gammaln

from napari_nlbayes.fibres.sampler.candidates import Candidates
from napari_nlbayes.fibres.sampler.object_moves import (
    SHAPE_PRIOR,
    Population,
    Sites,
    State,
    object_move,
    population_move,
    rate_prior,
)
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES, SHAPES

# Each site's shapes, with their cores and ratios. Several cover another's peak, or share a core.
SITES = [
    {0: ([0], 1.0), 1: ([0, 1], 9.0), 13: ([0, 1, 2], 2.0)},
    {0: ([2], 2.0), 2: ([2, 1, 3], 12.0)},
    {0: ([3], 3.0), 1: ([3, 2], 6.0)},
    {0: ([5], 1.5), 14: ([5, 4, 3], 1.0)},
]
CORES = 20_000
RATE_PRIOR = rate_prior(CORES)
SIGNS, CHANNELS = np.array([1, 1, -1, 1], np.int8), np.array([0, 0, 0, 1])
AMPLITUDES, TISSUE = np.array([5, 6.5, 3, 7]), np.array([4, 6, 0.5, 3])


def sites_of(tissue):
    cores, ratios = np.full((4, SHAPES, MAX_CORES), -1, np.int32), np.zeros((4, SHAPES))
    for site, shapes in enumerate(SITES):
        for shape, (covered, ratio) in shapes.items():
            cores[site, shape, : len(covered)], ratios[site, shape] = covered, ratio
    candidates = Candidates(
        CHANNELS, SIGNS, AMPLITUDES, *np.zeros((2, 4)), np.log(tissue), ratios, cores
    )
    return Sites.of(candidates, CORES, first_knot=1.0)


def states():
    """Yield every allowed state, with each object assigned to one of its two knots."""
    options = [[None, *product(shapes, (0, 1))] for shapes in SITES]
    for choice in product(*options):
        objects = [(site, *own) for site, own in enumerate(choice) if own]
        covered = [SITES[site][shape][0] for site, shape, _ in objects]
        if not any(one[0] in other for one in covered for other in covered if one is not other):
            yield objects


def exact_posterior(tissue, expectation):
    """Return (sites, shapes). `expectation` gives that of a product of rates and shares."""
    total, marginal = 0, np.zeros((4, SHAPES))
    for objects in states():
        weight, at_knot, with_shape = 1, np.zeros((2, 2, 24)), np.zeros((2, SHAPES))
        for site, shape, side in objects:
            octave, kind = np.log2(AMPLITUDES[site]), int(SIGNS[site] < 0)
            knot = int(octave) + side
            weight *= (1 - abs(octave - knot)) / np.log(2) / tissue[site] * SITES[site][shape][1]
            at_knot[kind, CHANNELS[site], knot] += 1
            with_shape[kind, shape] += 1
        weight *= expectation(at_knot, with_shape)
        total += weight
        for site, shape, _ in objects:
            marginal[site, shape] += weight
    return marginal / total


def sampled(sites, population, is_learnt):
    """Return each sweep's choices, and its conditional probabilities, for the shapes that exist."""
    state, rng = State.empty(sites, 6, population), np.random.default_rng(0)
    chosen, chances = np.zeros((2, 20_000, 4, SHAPES))
    for own, chance in zip(chosen, chances, strict=True):
        object_move(sites, state, 1.0, rng, chance)
        if is_learnt:
            population_move(sites, state, rng)
        own[:] = state.shape[:, None] == np.arange(SHAPES)
    return chosen[:, sites.shape_ratio > 0], chances[:, sites.shape_ratio > 0]


def test_objects_follow_the_exact_posterior_given_the_population():
    rng, sites = np.random.default_rng(1), sites_of(TISSUE)
    rates, shares = rng.uniform(1, 9, (2, 2, 24)), rng.dirichlet(np.full(SHAPES, 9), 2)
    exact = exact_posterior(TISSUE, lambda n, m: (rates**n).prod() * (shares**m).prod())
    for draws in sampled(sites, Population(rates, shares, 1.0), is_learnt=False):
        assert_means_agree(draws, exact[sites.shape_ratio > 0])


def test_objects_and_population_together_follow_the_exact_posterior():
    def under_the_priors(at_knot, with_shape):
        prior, total = RATE_PRIOR[:, None, None], SHAPE_PRIOR.sum()
        gamma = (gammaln(prior + at_knot) - gammaln(prior)).sum()
        dirichlet = (gammaln(SHAPE_PRIOR + with_shape) - gammaln(SHAPE_PRIOR)).sum()
        return np.exp(
            gamma + dirichlet - (gammaln(total + with_shape.sum(1)) - gammaln(total)).sum()
        )

    sites, exact = sites_of(TISSUE), exact_posterior(TISSUE, under_the_priors)
    for draws in sampled(sites, Population.prior(CORES, 2, 1.0), is_learnt=True):
        assert_means_agree(draws, exact[sites.shape_ratio > 0])


def test_nothing_is_learnt_from_what_the_tissue_often_makes():
    sites, rng = sites_of(100 * TISSUE), np.random.default_rng(0)
    state, rates = State.empty(sites, 6, Population.prior(CORES, 2, 1.0)), []
    state.shape[:] = 0
    for _ in range(4000):
        population_move(sites, state, rng)
        rates.append(state.population.rates[0, 0, 2:4].sum())
    assert np.mean(rates) == pytest.approx(2 * RATE_PRIOR[0], abs=0.3)
