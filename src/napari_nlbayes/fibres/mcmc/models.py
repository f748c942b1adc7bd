"""The published and the adaptive model of a frame, and where their chains start.

Both work in units in which the scene spans 255, which the paper's constants assume.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_median
from napari_nlbayes.fibres.mcmc import moves
from napari_nlbayes.fibres.mcmc.pilot import run_pilot
from napari_nlbayes.fibres.mcmc.state import AMPLITUDE_MEAN, ENERGY, RATE, ROUGHNESS, Model, State
from napari_nlbayes.fibres.mcmc.units import Units
from napari_nlbayes.fibres.settings import SamplerSettings

_Floats = NDArray[np.float64]

# Strong enough to favour clusters, and too weak to grow one where the data show none.
_COUPLING = 1.0
_LEAST_RATE = 0.0003
_SLIVER_WEIGHT = 0.01
# The field's conditional variance is at least this share of the noise; less mixes slowly.
_LEAST_ROUGHNESS = 0.15
# The shapes of the inverse gamma priors, for each core of the frame.
_VARIANCE_SHAPE, _AMPLITUDE_SHAPE = 2.0, 0.003


@dataclass(frozen=True)
class Problem:
    """A model of one frame, with its moves and a random starting point for each chain."""

    model: Model
    move: moves.Move
    start: Callable[[Generator], State]

    def sweep(self, state: State, rng: Generator) -> None:
        self.move(self.model, state, rng)
        moves.hyper_move(self.model, state, rng)


def published_problem(
    graph: CoreGraph, values: _Floats, units: Units, settings: SamplerSettings
) -> Problem:
    values = units.to_sampler(values)
    channels = values.shape[1]
    # Jeffreys' prior for the noise, and the paper's vague ones for the rest.
    priors = np.array([(0, 0), (1e-3, 1e-3), (1e-3, 1e-3), (200, 10_000), (0.1, 1)])
    priors = np.repeat(priors[..., None], channels, axis=2)
    priors[AMPLITUDE_MEAN, 0, 1:] = 0
    weights = np.repeat(1 / graph.lengths[:, None], channels, axis=1)
    model = _model(graph, values, weights, priors, settings)
    median = local_median(values, graph.nearest[:, :6])
    variance = np.maximum(np.nanmean((values - median) ** 2, axis=0), 1e-6)

    def start(rng: Generator) -> State:
        hyper = np.outer([10, 0, 10_000, 0, 0.05], np.ones(channels))
        hyper[ROUGHNESS] = variance * model.degree.mean()
        hyper[AMPLITUDE_MEAN] = 0 if model.sign else priors[AMPLITUDE_MEAN, 0]
        amplitudes = rng.normal(hyper[AMPLITUDE_MEAN], 100, values.shape)
        return initial_state(model, median, amplitudes, hyper)

    return Problem(model, moves.published_move, start)


def adaptive_problem(
    graph: CoreGraph, values: _Floats, units: Units, settings: SamplerSettings
) -> Problem:
    values = units.to_sampler(values)
    cores, channels = values.shape
    pilot = run_pilot(graph, values, units.least_noise, settings.clustered)
    owners, neighbours = graph.owners, graph.neighbours
    closeness = np.where(graph.is_sliver, _SLIVER_WEIGHT, 1) / graph.lengths
    total = np.bincount(owners, closeness)
    # A mean of neighbours misses a noisy core by 1.25 noise variances even on a flat scene.
    roughness = np.maximum(pilot.spread - 1.25 * pilot.noise, _LEAST_ROUGHNESS * pilot.noise)
    ease = (total[:, None] * roughness) ** -0.5
    weights = closeness[:, None] * ease[owners] * ease[neighbours]

    # The weights come from the data that they then fit, so left free the variances would
    # shrink until noise passed for outliers. Priors that count for many cores hold them, and the
    # rate too, which would otherwise wander slowly when outliers are few.
    ones, scale = np.ones(channels), pilot.amplitude_variance
    hold, count = 2 + _VARIANCE_SHAPE * cores, 2 + _AMPLITUDE_SHAPE * cores
    # The pilot doubts some cores even in a clean frame.
    doubted = 1 - pilot.trust[np.isfinite(values[:, 0])].mean()
    rate = np.clip(0.8 * doubted - 0.001, _LEAST_RATE, 0.5)
    priors = np.array(
        [
            (hold * ones, hold * pilot.noise),
            (hold * ones, hold * ones),
            (count * ones, count * scale),
            (0 * ones, scale / 10),
            (hold * rate * ones, hold * (1 - rate) * ones),
        ]
    )
    model = _model(graph, values, weights, priors, settings)
    residual = model.values - pilot.prediction
    stray = rate / (1 - rate) * pilot.stray_density * model.observed * (settings.outliers != "none")
    stray *= 1 + model.sign * np.sign(residual[:, 0])
    detail = pilot.detail_share * pilot.detail_density + stray
    model = model._replace(
        smooth_share=1 - pilot.detail_share,
        detail_mass=detail,
        stray_share=stray / (detail + 1e-300),
    )
    trust = pilot.trust[:, None]
    cleaned = trust * model.values + (1 - trust) * pilot.prediction
    suspects = (pilot.trust < 0.5) & model.observed
    squares = np.minimum(residual[suspects] ** 2, 25 * scale)

    def start(rng: Generator) -> State:
        spread = (squares.sum(axis=0) + count * scale) / (len(squares) + count)
        hyper = np.array([pilot.noise, ones, spread, 0 * ones, rate * ones])
        # Chains start apart, or their agreement would prove nothing.
        hyper *= rng.uniform(0.5, 1.9, (5, 1))
        field = cleaned + np.sqrt(pilot.noise) * rng.standard_normal(values.shape)
        return initial_state(model, field, np.zeros_like(field), hyper)

    return Problem(model, moves.blocked_move(channels, settings.clustered), start)


def _model(
    graph: CoreGraph, values: _Floats, weights: _Floats, priors: _Floats, settings: SamplerSettings
) -> Model:
    if settings.outliers == "none":
        priors[RATE, 0] = 0
    return Model(
        values=np.nan_to_num(values),
        observed=np.isfinite(values[:, 0]),
        starts=graph.starts,
        neighbours=graph.neighbours,
        weights=weights,
        degree=np.add.reduceat(weights, graph.starts[:-1].astype(np.intp)),
        groups=graph.independent_runs,
        adjacent=(~graph.is_sliver).astype(np.uint8),
        smooth_share=np.ones(len(values)),
        detail_mass=np.zeros(len(values)),
        stray_share=np.zeros(len(values)),
        sign={"bright": 1, "dark": -1}.get(settings.outliers, 0),
        coupling=_COUPLING * settings.clustered,
        priors=priors,
    )


def initial_state(model: Model, field: _Floats, amplitudes: _Floats, hyper: _Floats) -> State:
    if not model.priors[RATE, 0, 0]:
        hyper[RATE] = 0
    if model.sign:
        amplitudes[:, 0] = model.sign * np.abs(amplitudes[:, 0])
    sums = np.zeros((7, field.shape[1]))
    steps = np.repeat(field, np.diff(model.starts), axis=0) - field[model.neighbours]
    # Each edge is listed from both ends.
    sums[ENERGY] = (model.weights * steps**2).sum(axis=0) / 2
    return State(field.copy(), np.zeros(len(field), np.uint8), amplitudes, hyper, sums)
