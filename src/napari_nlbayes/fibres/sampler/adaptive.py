"""The default model: whole objects on a background that is measured without them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.graph import CoreGraph
from napari_nlbayes.fibres.sampler.background import Background, denoised
from napari_nlbayes.fibres.sampler.candidates import Candidates
from napari_nlbayes.fibres.sampler.chains import Schedule
from napari_nlbayes.fibres.sampler.diagnostics import Convergence
from napari_nlbayes.fibres.sampler.fitting import fit_shapes
from napari_nlbayes.fibres.sampler.kriging import predict
from napari_nlbayes.fibres.sampler.object_chain import ObjectChain
from napari_nlbayes.fibres.sampler.object_moves import (
    Population,
    Sites,
    State,
)
from napari_nlbayes.fibres.sampler.peaks import Channel, channels_of
from napari_nlbayes.fibres.sampler.posterior import Cores, Objects
from napari_nlbayes.fibres.sampler.process import Process
from napari_nlbayes.fibres.sampler.shapes import Fits
from napari_nlbayes.fibres.settings import MIN_PROBABILITY, SIGNS, SamplerSettings
from napari_nlbayes.jit import short_loop_kernel
from napari_nlbayes.jobs import Job, as_job
from napari_nlbayes.threads import core_count, in_parallel

_Floats = NDArray[np.float64]
_Signs = NDArray[np.int8]

_ROUNDS, _PILOT = 3, SamplerSettings(chains=1, sweeps=50)
# Candidates that the pilot gives less are left out of the chains, to save time.
_NEGLIGIBLE = 0.002


@dataclass(frozen=True)
class _Problem:
    """The candidates of one frame. `is_learnt` is False if the population is to stay as given."""

    cores: int
    candidates: Candidates
    population: Population
    is_learnt: bool

    def chains(self, settings: SamplerSettings, streams: list[Generator]) -> list[ObjectChain]:
        sites = Sites.of(self.candidates, self.cores, self.population.first_knot)
        start = partial(ObjectChain, is_learnt=self.is_learnt, is_pilot=settings is _PILOT)
        return [
            start(sites, State.empty(sites, self.cores, self.population), settings, rng)
            for rng in streams
        ]

    def per_core(self, weights: _Floats) -> _Floats:
        """Add up (sites, shapes) over the cores that each shape covers."""
        return _per_core(weights, self.candidates.cores, self.cores)


@short_loop_kernel
def _per_core(weights: _Floats, members: NDArray[np.int32], cores: int) -> _Floats:
    sums = np.zeros(cores + 1)
    for site in range(len(weights)):
        for shape in range(weights.shape[1]):
            for k in range(members.shape[2] if weights[site, shape] else 0):
                sums[members[site, shape, k]] += weights[site, shape]
    return sums[:-1]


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
    chains = problem.chains(settings, streams)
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
    searches = [_Search(graph, channel) for channel in channels]
    for round_ in range(_ROUNDS):
        parts = []
        for search, own in zip(searches, covered, strict=True):
            peaks = search.candidates(own, is_last=round_ == _ROUNDS - 1)
            parts.append(peaks.distinct(columns, graph.links).weighed(is_tissue))
        candidates = Candidates.joined(parts, values.shape[1])
        if len(parts) > 1:
            candidates = candidates.distinct(columns, graph.links)
        problem = _Problem(len(graph), candidates, population, given is None)
        (pilot,) = problem.chains(_PILOT, [rng])
        pilot.advance(range(_PILOT.length))
        signed = problem.per_core(pilot.probabilities * candidates.sign[:, None])
        covered = [(signed > 0.5).astype(np.int8) - (signed < -0.5)] * len(channels)
        is_tissue = covered[0] == 0
    possible = candidates.take(pilot.probabilities.sum(axis=1) > _NEGLIGIBLE)
    return replace(problem, candidates=possible), searches[-1].background.process


class _Search:
    """One channel's peaks. A round fits again only those in whose window something changed."""

    def __init__(self, graph: CoreGraph, channel: Channel) -> None:
        self._graph, self._channel, self._covered = graph, channel, channel.suspects
        self.background = Background.measure(graph, channel, channel.suspects, None)
        self._fits = self._fitted(np.arange(len(channel.signs)))

    def candidates(self, covered: _Signs, *, is_last: bool) -> Candidates:
        """`covered` has the sign of the object on each core, or 0."""
        channel, is_changed, self._covered = self._channel, covered != self._covered, covered
        if is_changed.any():
            if not is_last:
                process = self.background.process
                self.background = Background.measure(self._graph, channel, covered, process)
            rows = np.flatnonzero(is_changed[channel.windows].any(axis=1))
            for column, new in zip(self._fits, self._fitted(rows), strict=True):
                np.asarray(column)[rows] = new
        return Candidates.of(channel, self._fits, self.background)

    def _fitted(self, rows: NDArray[np.intp]) -> Fits:
        channel, process = self._channel, self.background.process
        fit = partial(fit_shapes, process, self._graph.links, channel.values, self._covered)
        shares = np.array_split(rows, core_count())
        parts = in_parallel(lambda own: fit(channel.windows[own], channel.signs[own]), shares)
        return Fits(*map(np.concatenate, zip(*parts, strict=True)))


def _summarise(
    graph: CoreGraph,
    values: _Floats,
    problem: _Problem,
    process: Process,
    chains: list[ObjectChain],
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
    predicted = predict(graph, process, values, usable if usable.any() else observed)
    weight = np.where(observed, probability, 1)[:, None]
    intensity, around = denoised(graph, weight * predicted + (1 - weight) * np.nan_to_num(values))
    amplitude = np.nan_to_num(values - np.where(usable[:, None], around, predicted))

    traces = np.array([chain.trace for chain in chains])
    kept = traces[:, settings.burn_in :]
    learnt = zip(*(chain.population[:2] for chain in chains), strict=True)
    rates, shares = (np.mean(means, axis=0) for means in learnt)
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
