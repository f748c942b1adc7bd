"""One chain of the adaptive model, and what it keeps of its sweeps."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.fibres.sampler.object_moves import (
    Population,
    Sites,
    State,
    object_move,
    population_move,
)
from napari_nlbayes.fibres.sampler.posterior import DRAWS
from napari_nlbayes.fibres.settings import SamplerSettings
from napari_nlbayes.jit import short_loop_kernel

_Floats = NDArray[np.float64]

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class _Kept(NamedTuple):
    """What is kept of the sweeps after the burn-in.

    Attributes
    ----------
    chances
        (sites, shapes): the sum of the conditional probabilities, which beats counting draws.
    draws, rates, shares
        Of every few sweeps: (draws, sites), and the sums of the population's fields.
    """

    burn_in: int
    thinning: int
    chances: _Floats
    draws: NDArray[np.bool_]
    rates: _Floats
    shares: _Floats


class ObjectChain:
    """Starts with no objects, and with rates scattered so that agreement proves something.

    `trace` has each sweep's number of objects, and of the cores that they cover.
    """

    def __init__(
        self,
        sites: Sites,
        state: State,
        settings: SamplerSettings,
        rng: Generator,
        *,
        is_learnt: bool,
        is_pilot: bool = False,
    ) -> None:
        self._sites, self._state, self._rng, self._is_learnt = sites, state, rng, is_learnt
        if is_learnt:
            state.population.rates[:] *= 10 ** rng.uniform(-1, 1)
        # The odds rest on two fitted tails, so each sweep scales them by a factor from 0 to 2.
        # Otherwise the interval would take for certain the faint objects that the prior expects.
        evenly = (np.arange(settings.length) * _GOLDEN_RATIO + rng.random()) % 1
        self._factors = np.ones(settings.length) if is_pilot else 2 * evenly
        self._sweeps_kept = settings.length - settings.burn_in
        thinning = max(self._sweeps_kept * settings.chains // DRAWS, 1)
        self.draws = np.zeros((-(-self._sweeps_kept // thinning), len(sites.kind)), bool)
        rates, shares = map(np.zeros_like, state.population[:2])
        chances = np.zeros(sites.shape_ratio.shape)
        self._kept = _Kept(settings.burn_in, thinning, chances, self.draws, rates, shares)
        self.trace = np.empty((settings.length, 2))

    @property
    def probabilities(self) -> _Floats:
        """(sites, shapes)."""
        return self._kept.chances / self._sweeps_kept

    @property
    def population(self) -> Population:
        """The mean of the draws."""
        rates, shares = (own / len(self.draws) for own in (self._kept.rates, self._kept.shares))
        return Population(rates, shares, self._state.population.first_knot)

    def advance(self, numbers: range) -> None:
        moved = self._sites, self._state, self._factors, self._is_learnt, self._rng
        _sweeps(numbers.start, numbers.stop, *moved, self._kept, self.trace)


@short_loop_kernel
def _sweeps(
    start: int,
    stop: int,
    sites: Sites,
    state: State,
    factors: _Floats,
    is_learnt: bool,
    rng: Generator,
    kept: _Kept,
    trace: _Floats,
) -> None:
    burn_in, thinning, chances, draws, rates, shares = kept
    chosen, covering, _, population = state
    covered = np.count_nonzero(covering)
    for number in range(start, stop):
        if number == burn_in:
            chances[:] = 0
        covered += object_move(sites, state, factors[number], rng, chances)
        if is_learnt:
            population_move(sites, state, rng)
        objects = 0
        for site in range(len(chosen)):
            objects += chosen[site] >= 0
        trace[number, 0], trace[number, 1] = objects, covered
        if number >= burn_in and (number - burn_in) % thinning == 0:
            for site in range(len(chosen)):
                draws[(number - burn_in) // thinning, site] = chosen[site] >= 0
            rates += population.rates
            shares += population.shares
