"""The moves against exact answers. Tolerances are multiples of the Monte Carlo error."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from napari_nlbayes.fibres.graph import CoreGraph
from napari_nlbayes.fibres.mcmc import moves
from napari_nlbayes.fibres.mcmc.diagnostics import diagnose
from napari_nlbayes.fibres.mcmc.models import initial_state
from napari_nlbayes.fibres.mcmc.state import DETAIL, OUTLIER, SMOOTH, Model

GRAPH = CoreGraph.of([(0, 0), (0, 1.1), (1, 0.1), (1.2, 1), (0.5, 2)]).in_order()
NOISE, ROUGHNESS, SPREAD, RATE = 0.5, 1.5, 4.0, 0.25
# Shapes and scales, then the mean's mean and variance, then the rate's two counts.
PRIORS = np.array([(6, 3), (6, 6), (6, 15), (1, 0.5), (2, 5)], float)


def tiny_model(channels=1, sign=0, coupling=0.0, detail=0.0, missing=False):
    weights = np.outer(1 / GRAPH.lengths, 1 + np.arange(channels))
    observed = np.array([True] * 4 + [not missing])
    values = np.array([(0.3, 0), (-0.5, 0.4), (3, 2), (1.5, -1), (-1.5, 0.5)])[:, :channels]
    return Model(
        values=values * observed[:, None],
        observed=observed,
        starts=GRAPH.starts,
        neighbours=GRAPH.neighbours,
        weights=weights,
        degree=np.add.reduceat(weights, GRAPH.starts[:-1].astype(int)),
        groups=GRAPH.independent_runs,
        adjacent=np.ones(len(weights), np.uint8),
        smooth_share=np.full(5, 1 - detail),
        # The first core never shows detail, which keeps the field's level proper.
        detail_mass=detail * np.array([0, 0.1, 0.05, 0.2, 0.1]) ** channels,
        stray_share=np.zeros(5),
        sign=sign,
        coupling=coupling,
        priors=np.repeat(PRIORS[..., None], channels, axis=2),
    )


def move_for(name, model):
    if name == "published":
        return moves.published_move
    return moves.blocked_move(model.values.shape[1], bool(model.coupling))


def laplacian(model, channel):
    matrix = np.diag(model.degree[:, channel])
    matrix[GRAPH.owners, model.neighbours] = -model.weights[:, channel]
    return matrix


def exact_posterior(model, mean):
    """Return each core's outlier probability and mean field, by enumerating the labels."""
    rng, channels = np.random.default_rng(0), model.values.shape[1]
    options = [(SMOOTH, OUTLIER, DETAIL) if seen else (None,) for seen in model.observed]
    weights, flags, fields = [], [], []
    for labels in map(np.array, product(*options)):
        out, detail, smooth = labels == OUTLIER, labels == DETAIL, labels == SMOOTH
        pairs = np.sum(out[GRAPH.owners] & out[model.neighbours]) / 2
        weight = (RATE / (1 - RATE)) ** out.sum() * np.exp(model.coupling * pairs)
        weight *= model.smooth_share[smooth].prod() * model.detail_mass[detail].prod()
        if not weight:
            continue
        field = np.empty((5, channels))
        for c in range(channels):
            precision = (out | smooth) / (NOISE + SPREAD * out)
            target = model.values[:, c] - mean * out
            covariance = np.linalg.inv(laplacian(model, c) / ROUGHNESS + np.diag(precision))
            field[:, c] = covariance @ (precision * target)
            weight *= np.sqrt(
                np.linalg.det(covariance) * (precision[out | smooth] / 2 / np.pi).prod()
            )
            weight *= np.exp(-(precision * target) @ (target - field[:, c]) / 2)
            if model.sign and c == 0 and out.any():
                # Cut the Gaussian posterior to the orthant, by plain sampling.
                draws = rng.multivariate_normal(field[:, 0], covariance, 100_000)
                share = SPREAD / (SPREAD + NOISE)
                amplitudes = rng.normal(share * (target - draws), np.sqrt(share * NOISE))
                allowed = (model.sign * amplitudes[:, out] > 0).all(axis=1)
                weight *= allowed.mean() * 2 ** out.sum()
                field[:, 0] = draws[allowed].mean(axis=0) if allowed.any() else 0
        weights.append(weight)
        flags.append(out)
        fields.append(field.ravel())
    return np.average(np.hstack([flags, fields]), axis=0, weights=weights)


def assert_means_agree(draws, expected, slack=0.0):
    _, ess = diagnose(draws[None])
    assert ess.min() > 200
    error = np.abs(draws.mean(axis=0) - expected)
    np.testing.assert_array_less(error, 4.5 * draws.std(axis=0) / np.sqrt(ess) + slack + 1e-9)


OPTIONS = [{}, {"missing": True}, {"coupling": 0.8}, {"sign": 1}, {"sign": -1}, {"channels": 2}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *product(["published", "blocked"], OPTIONS),
        ("blocked", {"detail": 0.4}),
        ("blocked", {"detail": 0.4, "channels": 2, "sign": 1, "missing": True}),
    ],
)
def test_the_moves_sample_the_exact_posterior(name, options):
    model, rng = tiny_model(**options), np.random.default_rng(1)
    mean, move = 0 if model.sign else 1.0, move_for(name, model)
    hyper = np.outer([NOISE, ROUGHNESS, SPREAD, mean, RATE], np.ones(model.values.shape[1]))
    state = initial_state(model, model.values, np.ones_like(model.values), hyper)
    draws = []
    for _ in range(30_000):
        move(model, state, rng)
        draws.append([*(state.labels == OUTLIER), *state.field.ravel()])
    slack = 0.004 if model.sign else 0
    assert_means_agree(np.array(draws[100:]), exact_posterior(model, mean), slack)


@pytest.mark.parametrize("sign", [0, 1])
@pytest.mark.parametrize("name", ["published", "blocked"])
def test_geweke(name, sign):
    """Sweeps that alternate with fresh data must leave the hyperparameters on their priors."""
    model, rng = tiny_model(sign=sign), np.random.default_rng(2)
    hyper = np.array([[NOISE], [ROUGHNESS], [SPREAD], [0], [RATE]])
    state, move = initial_state(model, model.values, np.ones((5, 1)), hyper), move_for(name, model)
    draws = []
    for _ in range(25_000):
        move(model, state, rng)
        moves.hyper_move(model, state, rng)
        draws.append(state.hyper[:, 0].copy())
        clean = state.field + (state.labels == OUTLIER)[:, None] * state.amplitudes
        model.values[:] = rng.normal(clean, np.sqrt(state.hyper[0]))
    priors = [stats.invgamma(shape, scale=scale) for shape, scale in PRIORS[:3]]
    priors += [stats.norm(1, 0.5**0.5), stats.beta(2, 5)]
    # Each prior's own distribution function makes its draws uniform.
    ranks = np.column_stack([p.cdf(d) for p, d in zip(priors, np.transpose(draws), strict=True)])
    ranks = np.delete(ranks, 3, axis=1) if sign else ranks
    assert_means_agree(ranks, 1 / 2)
    assert_means_agree((ranks - 0.5) ** 2, 1 / 12)


def test_the_diagnostics_of_known_chains():
    draws = np.random.default_rng(0).normal(size=(4, 4000, 3))
    for step in range(1, 4000):
        draws[:, step, 1] += 0.8 * draws[:, step - 1, 1]
    draws[0, :, 2] += 2
    r_hat, ess = diagnose(draws)
    assert ess[:2] == pytest.approx([16_000, 16_000 * 0.2 / 1.8], rel=0.15)
    assert r_hat == pytest.approx([1, 1, np.sqrt(1 + 6 / 7)], abs=0.02)
