"""The default model: whole objects on a background that is measured without them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph
from napari_nlbayes.fibres.mcmc.background import Background, denoised
from napari_nlbayes.fibres.mcmc.candidates import Candidates
from napari_nlbayes.fibres.mcmc.chains import Schedule
from napari_nlbayes.fibres.mcmc.diagnostics import Convergence
from napari_nlbayes.fibres.mcmc.kriging import Process, predict
from napari_nlbayes.fibres.mcmc.object_moves import (
    Population,
    Sites,
    State,
    object_move,
    population_move,
)
from napari_nlbayes.fibres.mcmc.peaks import Channel, channels_of
from napari_nlbayes.fibres.mcmc.posterior import DRAWS, Cores, Objects
from napari_nlbayes.fibres.mcmc.shapes import Fits, fit_shapes
from napari_nlbayes.fibres.settings import MIN_PROBABILITY, SIGNS, SamplerSettings
from napari_nlbayes.jobs import Job, as_job
from napari_nlbayes.threads import core_count, in_parallel

_Floats = NDArray[np.float64]
_Signs = NDArray[np.int8]

_ROUNDS, _PILOT = 3, SamplerSettings(chains=1, sweeps=50)
# Candidates that the pilot gives less are left out of the chains, to save time.
_NEGLIGIBLE = 0.002
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class _Problem:
    """The candidates of one frame. `is_learnt` is False if the population is to stay as given."""

    cores: int
    candidates: Candidates
    population: Population
    is_learnt: bool

    def per_core(self, weights: _Floats) -> _Floats:
        """Add up (sites, shapes) over the cores that each shape covers."""
        site, shape = np.nonzero(weights)
        cores = self.candidates.cores[site, shape]
        each = np.repeat(weights[site, shape], cores.shape[1])
        return np.bincount(cores.ravel() + 1, each, self.cores + 1)[1:].astype(np.float64)


def sample_adaptive(
    graph: CoreGraph,
    values: _Floats,
    schedule: Schedule,
    step: float = 0,
    population: Population | None = None,
) -> Job[Cores]:
    """Find the objects in (cores, channels), with NaN rows for missing cores.

    `step` is the size of one count, where the values no longer show it. A `population` is taken
    as known, so that a control can be judged as its sample was.
    """
    settings, streams = schedule.settings, schedule.streams()
    prepare = partial(_prepare, graph, values, step, population, streams[0])
    problem, process = yield from as_job(prepare, "Measuring the background")
    chains = [_Chain(problem, settings, rng) for rng in streams]
    yield from schedule.run(chains, 4 * len(problem.candidates.sign))
    summarise = partial(_summarise, graph, values, problem, process, chains, settings)
    return (yield from as_job(summarise, "Restoring"))


def _prepare(
    graph: CoreGraph, values: _Floats, step: float, given: Population | None, rng: Generator
) -> tuple[_Problem, Process]:
    """Measure the background without the objects, and find the objects against it, in turn."""
    channels = channels_of(graph, values, step)
    columns = np.zeros((len(graph), values.shape[1] + 1))
    for channel in channels:
        columns[:, channel.number] = channel.values
    first_knot = min(channel.min_noise for channel in channels)
    population = given or Population.prior(len(graph), values.shape[1] + 1, first_knot)
    # At first, nothing is known to be tissue, and a median filter says what to leave out.
    covered, is_tissue = [channel.suspects for channel in channels], np.zeros(len(graph), bool)
    for round_ in range(_ROUNDS):
        if round_ < _ROUNDS - 1:
            backgrounds = list(map(partial(Background.measure, graph), channels, covered))
        parts = []
        for channel, background, own in zip(channels, backgrounds, covered, strict=True):
            peaks = Candidates.of(channel, _fit(graph, channel, background, own), background)
            parts.append(peaks.distinct(columns, graph.links).weighed(is_tissue))
        candidates = Candidates.joined(parts, values.shape[1]).distinct(columns, graph.links)
        problem = _Problem(len(graph), candidates, population, given is None)
        pilot = _Chain(problem, _PILOT, rng)
        for sweep in range(_PILOT.length):
            pilot.sweep(sweep)
        signed = problem.per_core(pilot.probabilities * candidates.sign[:, None])
        covered = [(signed > 0.5).astype(np.int8) - (signed < -0.5)] * len(channels)
        is_tissue = covered[0] == 0
    possible = candidates.take(pilot.probabilities.sum(axis=1) > _NEGLIGIBLE)
    return replace(problem, candidates=possible), backgrounds[-1].process


def _fit(graph: CoreGraph, channel: Channel, background: Background, covered: _Signs) -> Fits:
    fit = partial(fit_shapes, background.process, graph.links, channel.values, covered)
    shares = (np.array_split(a, core_count()) for a in (channel.windows, channel.signs))
    parts = in_parallel(lambda share: fit(*share), zip(*shares, strict=True))
    return Fits(*map(np.concatenate, zip(*parts, strict=True)))


class _Chain:
    """Starts with no objects, and with rates scattered so that agreement proves something."""

    def __init__(self, problem: _Problem, settings: SamplerSettings, rng: Generator) -> None:
        candidates, population = problem.candidates, problem.population
        self._sites = Sites.of(candidates, problem.cores, population.first_knot)
        self._state = State.empty(self._sites, problem.cores, population)
        self._rng, self._is_learnt, self._burn_in = rng, problem.is_learnt, settings.burn_in
        if problem.is_learnt:
            self._state.population.rates[:] *= 10 ** rng.uniform(-1, 1)
        # The odds rest on two fitted tails, so each sweep scales them by a factor from 0 to 2.
        # Otherwise the interval would take for certain the faint objects that the prior expects.
        evenly = (np.arange(settings.length) * _GOLDEN_RATIO + rng.random()) % 1
        self._factors = np.ones(settings.length) if settings is _PILOT else 2 * evenly
        self._kept = settings.length - settings.burn_in
        self._thinning = max(self._kept * settings.chains // DRAWS, 1)
        self._sums = np.zeros(candidates.shape_ratio.shape)
        self.draws: list[NDArray[np.bool_]] = []
        self.populations: list[tuple[_Floats, _Floats]] = []
        # Each sweep's number of objects, and of the cores that they cover.
        self.trace = np.empty((settings.length, 2))

    @property
    def probabilities(self) -> _Floats:
        """(sites, shapes): the mean conditional probability, which beats counting draws."""
        return self._sums / self._kept

    def sweep(self, number: int) -> None:
        state = self._state
        if number == self._burn_in:
            self._sums.fill(0)
        object_move(self._sites, state, self._factors[number], self._rng, self._sums)
        if self._is_learnt:
            population_move(self._sites, state, self._rng)
        is_object = state.shape >= 0
        self.trace[number] = np.count_nonzero(is_object), np.count_nonzero(state.covering)
        if number >= self._burn_in and (number - self._burn_in) % self._thinning == 0:
            self.draws.append(is_object)
            self.populations.append((state.population.rates.copy(), state.population.shares.copy()))


def _summarise(
    graph: CoreGraph,
    values: _Floats,
    problem: _Problem,
    process: Process,
    chains: list[_Chain],
    settings: SamplerSettings,
) -> Cores:
    # Both signs are always sampled, as either would pass for roughness around the other.
    is_sought = np.isin(problem.candidates.sign, SIGNS[settings.outliers])
    shapes = np.mean([chain.probabilities for chain in chains], axis=0) * is_sought[:, None]
    objects = _objects(problem, shapes, np.concatenate([chain.draws for chain in chains]).T)
    probability = problem.per_core(shapes).clip(max=1)

    observed = np.isfinite(values[:, 0])
    usable = observed & (probability < MIN_PROBABILITY)
    usable[objects.cores] = False
    predicted = predict(process, values, usable if usable.any() else observed)
    weight = np.where(observed, probability, 1)[:, None]
    intensity, around = denoised(graph, weight * predicted + (1 - weight) * np.nan_to_num(values))
    amplitude = np.nan_to_num(values - np.where(usable[:, None], around, predicted))

    traces = np.array([chain.trace for chain in chains])
    kept = traces[:, settings.burn_in :]
    learnt = zip(*(each for chain in chains for each in chain.populations), strict=True)
    rates, shares = (np.mean(draws, axis=0) for draws in learnt)
    return Cores(
        intensity,
        probability,
        amplitude,
        objects,
        Convergence.of(kept[..., 0], kept[..., 1:]),
        {"objects": traces[..., 0], "outliers": traces[..., 1]},
        Population(rates, shares, problem.population.first_knot),
    )


def _objects(problem: _Problem, shapes: _Floats, draws: NDArray[np.bool_]) -> Objects:
    """Give each likely enough site the cores that its object more likely covers than not."""
    candidates, chances = problem.candidates, shapes.sum(axis=1).clip(max=1)
    site, shape = np.nonzero(shapes * (chances > MIN_PROBABILITY)[:, None])
    covers = candidates.cores[site, shape]
    row = np.nonzero(covers >= 0)[0]
    pairs, inverse = np.unique(site[row] * problem.cores + covers[covers >= 0], return_inverse=True)
    sites, cores = np.divmod(pairs, problem.cores)
    is_member = np.bincount(inverse, shapes[site, shape][row], len(pairs)) > chances[sites] / 2
    sites, cores = sites[is_member], cores[is_member]
    # A shared core goes to the likelier object.
    order = np.argsort(-chances[sites], kind="stable")
    cores, first = np.unique(cores[order], return_index=True)
    kept, labels = np.unique(sites[order][first], return_inverse=True)
    return Objects(cores, labels, chances[kept][labels], candidates.sign[kept] > 0, draws[kept])
