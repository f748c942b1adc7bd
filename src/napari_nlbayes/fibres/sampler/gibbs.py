"""The default model's posterior, and its Gibbs sampler.

A frame has N cores. Its load λ is the expected number of objects for each core. It is one of
`LOADS`, which are equally likely beforehand. Candidate i is an object if zᵢ = 1, and the network
gives its odds oᵢ at the reference load λ₀. Objects are a Poisson process, so

    p(λ, z | frame) ∝ exp(−λ N) ∏ᵢ (oᵢ λ / λ₀)^zᵢ.

A sweep draws each zᵢ given λ, and then λ given z. Bright and dark objects each have their own λ.
The load is bounded, so many objects raise a doubtful one's odds about eightfold at most. With no
bound, tissue that has more specks than the simulated tissue would pass for a heavy load.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.core.jit import short_loop_kernel
from napari_nlbayes.fibres.sampler.network import REFERENCE_LOAD
from napari_nlbayes.fibres.settings import SamplerSettings

_Floats = NDArray[np.float64]

# From 36 to 300 objects in a bundle of 30,000 cores. At the lowest, the clean real frame
# `tissue_half` gives three false objects.
LOADS = np.geomspace(0.0012, 0.01, 13)


class Chain:
    """One Markov chain, which starts at a random load.

    Attributes
    ----------
    draws
        (sweeps, candidates): which were objects in each sweep.
    loads
        (sweeps, 2): the index in `LOADS` of the bright and of the dark load in each sweep.
    """

    def __init__(
        self,
        log_odds: _Floats,
        is_bright: NDArray[np.bool_],
        cores: int,
        settings: SamplerSettings,
        rng: Generator,
        holds_loads: bool = False,
    ) -> None:
        """`holds_loads` keeps both loads at the one nearest to λ₀."""
        self._odds, self._kinds = np.exp(log_odds.clip(max=30)), (~is_bright).astype(np.intp)
        self._rng, self._burn_in = rng, settings.burn_in
        self._log_prior = np.tile(-cores * LOADS, (2, 1))
        self._current = rng.integers(len(LOADS), size=2)
        if holds_loads:
            self._current[:] = np.abs(np.log(LOADS / REFERENCE_LOAD)).argmin()
            self._log_prior[:, np.arange(len(LOADS)) != self._current[0]] = -np.inf
        self.draws = np.zeros((settings.length, len(log_odds)), bool)
        self.loads = np.zeros((settings.length, 2), np.intp)

    def advance(self, numbers: range) -> None:
        sweeps = slice(numbers.start, numbers.stop)
        uniform = self._rng.random((len(numbers), len(self._odds) + 2))
        state = self._current, self.draws[sweeps], self.loads[sweeps]
        _sweep(self._odds, self._kinds, self._log_prior, uniform, *state)

    @property
    def probabilities(self) -> _Floats:
        """Each candidate's mean probability given the drawn loads, which beats counting draws."""
        kept = self.loads[self._burn_in :]
        shares = np.array([np.bincount(loads, minlength=len(LOADS)) for loads in kept.T]) / len(
            kept
        )
        odds = self._odds[:, None] * LOADS / REFERENCE_LOAD
        probabilities: _Floats = (shares[self._kinds] * odds / (1 + odds)).sum(axis=1)
        return probabilities


@short_loop_kernel
def _sweep(
    base_odds: _Floats,
    kinds: NDArray[np.intp],
    log_prior: _Floats,
    uniform: _Floats,
    current: NDArray[np.int64],
    draws: NDArray[np.bool_],
    loads: NDArray[np.intp],
) -> None:
    """Make one sweep for each row of uniform random numbers."""
    weights, counts = np.empty(len(LOADS)), np.empty(2)
    for sweep in range(len(uniform)):
        counts[0] = counts[1] = 0
        for i in range(len(base_odds)):
            odds = base_odds[i] * LOADS[current[kinds[i]]] / REFERENCE_LOAD
            draws[sweep, i] = uniform[sweep, i] * (1 + odds) < odds
            counts[kinds[i]] += draws[sweep, i]
        for kind in range(2):
            # p(λ | z) ∝ exp(−λ N) λ^count.
            highest, total = -np.inf, 0.0
            for k in range(len(LOADS)):
                weights[k] = log_prior[kind, k] + counts[kind] * np.log(LOADS[k])
                highest = max(highest, weights[k])
            for k in range(len(LOADS)):
                total += np.exp(weights[k] - highest)
                weights[k] = total
            chosen = 0
            while weights[chosen] <= uniform[sweep, len(base_odds) + kind] * total:
                chosen += 1
            current[kind] = loads[sweep, kind] = chosen
