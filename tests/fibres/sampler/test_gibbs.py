"""The default model's sampler, as it ships, against its posterior summed over every state."""

from itertools import product

import numpy as np
import pytest
from monte_carlo import assert_means_agree

from napari_nlbayes.core.jobs import finish
from napari_nlbayes.fibres.sampler.chains import Schedule
from napari_nlbayes.fibres.sampler.gibbs import LOADS, Chain
from napari_nlbayes.fibres.settings import SamplerSettings

LOG_ODDS = np.array([6, 2, 0.5, -0.5, -1, -2, -4, 1, -1.5])
IS_BRIGHT = np.arange(9) < 7
SETTINGS = SamplerSettings(chains=1, sweeps=20_000)


def enumerated(cores, known_loads):
    """Return every state as a row of labels and two load indices, and its probability."""
    loads = [range(len(LOADS))] * 2 if known_loads is None else known_loads[:, None]
    states = np.array(list(product(*[(0, 1)] * len(LOG_ODDS), *loads)))
    labels, rates = states[:, :-2], LOADS[states[:, -2:]]
    odds = np.exp(LOG_ODDS) * np.where(IS_BRIGHT, rates[:, :1], rates[:, 1:]) / 0.0025
    weights = np.exp(-cores * rates.sum(axis=1)) * (odds**labels).prod(axis=1)
    return states, weights / weights.sum()


def quantities(states):
    """Each label, each load, and products that show how they depend on each other."""
    return np.column_stack([states, states[:, 2] * states[:, 3], states[:, 4] * states[:, -2]])


@pytest.mark.parametrize(
    ("cores", "known_loads"), [(300, None), (900, None), (900, np.array([6, 3]))]
)
def test_the_draws_follow_the_posterior(cores, known_loads):
    schedule = Schedule(SETTINGS)
    chain = Chain(LOG_ODDS, IS_BRIGHT, cores, SETTINGS, *schedule.streams(), known_loads)
    finish(schedule.run([chain], len(LOG_ODDS)))
    states, probabilities = enumerated(cores, known_loads)
    draws = np.column_stack([chain.draws, chain.loads])[SETTINGS.burn_in :]
    assert_means_agree(quantities(draws).astype(float), probabilities @ quantities(states))
    assert chain.probabilities == pytest.approx(probabilities @ states[:, :-2], abs=0.012)


def test_many_sure_objects_give_a_doubtful_one_at_most_four_times_the_network_s_odds():
    log_odds, settings = np.append(np.full(5000, 20), -5), SamplerSettings()
    chain = Chain(log_odds, np.ones(5001, bool), 30_000, settings, np.random.default_rng(0))
    chain.advance(range(settings.length))
    assert chain.probabilities[-1] == pytest.approx(1 / (1 + np.exp(5) / 4))
