"""Running the chains of one frame, and turning their draws into estimates."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_median
from napari_nlbayes.fibres.mcmc import moves
from napari_nlbayes.fibres.mcmc.diagnostics import Convergence
from napari_nlbayes.fibres.mcmc.models import Problem, adaptive_problem, published_problem
from napari_nlbayes.fibres.mcmc.state import DETAIL, NOISE
from napari_nlbayes.fibres.mcmc.units import Units
from napari_nlbayes.fibres.settings import SamplerSettings
from napari_nlbayes.progress import Job, Progress, as_job, finish

_Floats = NDArray[np.float64]

_MONITORED_CORES = 200
_MOST_CHANNELS = 8
# Cores times sweeps between two yields: about a twentieth of a second.
_WORK_A_YIELD = 1_200_000


@dataclass(frozen=True, eq=False)
class Cores:
    """The result of `restore_cores`. Intensities and amplitudes have the values' shape.

    Attributes
    ----------
    intensity
        The posterior mean without noise and outliers, also for missing cores.
    outlier_probability
        One a core.
    amplitude_if_outlier
        The posterior mean amplitude given that the core is an outlier; 0 if it never was.
    convergence
        None where nothing was sampled.
    traces
        (chains, sweeps) by name, with the burn-in.
    """

    intensity: _Floats
    outlier_probability: _Floats
    amplitude_if_outlier: _Floats = field(repr=False)
    convergence: Convergence | None = None
    traces: dict[str, _Floats] = field(default_factory=dict, repr=False)

    @property
    def is_outlier(self) -> NDArray[np.bool_]:
        """The marginal MAP labels."""
        return self.outlier_probability > 0.5

    @property
    def outlier_amplitude(self) -> _Floats:
        """The amplitude of each core that `is_outlier`, and 0 elsewhere."""
        return np.where(self.is_outlier, self.amplitude_if_outlier.T, 0).T


def restore_cores(
    centres: ArrayLike,
    values: ArrayLike,
    model: str = "adaptive",
    seed: int = 0,
    *,
    outliers: str = "both",
    clustered: bool = False,
    chains: int = SamplerSettings.chains,
    sweeps: int | None = None,
) -> Cores:
    """Separate irregularly placed samples into a scene, sparse outliers and noise.

    The cost is linear in cores, chains and sweeps.

    Parameters
    ----------
    centres
        (cores, 2).
    values
        (cores,), or (cores, channels) for colour, with one label a core. NaN marks a missing
        value, which is filled in.
    model
        "adaptive", which allows for edges and texture; "published", the paper's model and
        moves; or "median", the median of each core and its neighbours, which flags nothing.
    seed
        The same seed gives the same result on any number of threads.
    outliers
        "both", "bright", "dark", or "none" to smooth only.
    clustered
        Expect outliers that cover several adjacent cores.
    chains, sweeps
        By default 175 sweeps, or 1,500 for the published model. The first fifth
        of each chain's sweeps is discarded.
    """
    settings = SamplerSettings(model, outliers, clustered, seed, chains, sweeps)
    return finish(Sampler(CoreGraph.of(centres)).job(values, settings))


class Sampler:
    """Restores frames that share one set of cores."""

    def __init__(self, graph: CoreGraph) -> None:
        self._graph, self._order = graph.in_order(), graph.order
        self._position = np.argsort(graph.order)

    def job(
        self,
        values: ArrayLike,
        settings: SamplerSettings,
        frame: int = 0,
        threads: int = 0,
        step: float = 0,
    ) -> Job[Cores]:
        """Sample one frame, by default on every core. Each `frame` has its own random stream.

        `step` is as in `Units.of`.
        """
        given = np.asarray(values, np.float64)
        columns = _checked(given, len(self._graph))[self._order]

        def as_given(array: _Floats) -> _Floats:
            return array[self._position].reshape(given.shape)

        is_constant = np.nanstd(columns, axis=0).max() <= 1e-9 * np.nanmax(np.abs(columns))
        if settings.model == "median" or is_constant:
            median = as_given(_delaunay_median(self._graph, columns))
            return Cores(median, np.zeros(len(given)), np.zeros_like(median))
        units, problem = yield from as_job(
            partial(self._pose, columns, settings, step), "Preparing"
        )
        streams = random_stream(settings.seed, frame).spawn(settings.chains)
        chains = [_Chain(problem, settings, rng) for rng in streams]
        yield from _run(chains, settings.length, threads or os.cpu_count() or 1)

        draws = settings.chains * (settings.length - settings.burn_in)
        intensity, amplitude, flags = (
            np.sum(sums, axis=0) for sums in zip(*(chain.sums for chain in chains), strict=True)
        )
        traces = np.array([chain.trace for chain in chains])
        kept = traces[:, settings.burn_in :]
        return Cores(
            as_given(units.intensities(intensity / draws)),
            flags[self._position] / draws,
            as_given(units.differences(amplitude / np.maximum(flags, 1e-9)[:, None])),
            Convergence.of(kept[..., 0], kept[..., 2:]),
            {
                "outliers": traces[..., 0].copy(),
                "noise SD": np.sqrt(traces[..., 1]) * np.abs(units.backward[0].mean()),
                "mean intensity": traces[..., 2:].mean(axis=2) * units.backward[0].mean()
                + units.origin.mean(),
            },
        )

    def _pose(
        self, values: _Floats, settings: SamplerSettings, step: float
    ) -> tuple[Units, Problem]:
        units = Units.of(self._graph, values, step)
        pose = adaptive_problem if settings.model == "adaptive" else published_problem
        return units, pose(self._graph, values, units, settings)


def random_stream(*seeds: int) -> np.random.Generator:
    # The quickest of NumPy's generators.
    return np.random.Generator(np.random.SFC64(seeds))


class _Chain:
    def __init__(
        self, problem: Problem, settings: SamplerSettings, rng: np.random.Generator
    ) -> None:
        self._problem, self._rng, self._burn_in = problem, rng, settings.burn_in
        self._state = problem.start(rng)
        self.cores, self._done = len(self._state.labels), 0
        observed = np.flatnonzero(problem.model.observed)
        self._monitored = observed[:: max(len(observed) // _MONITORED_CORES, 1)]
        shape = self._state.field.shape
        self.sums = np.zeros(shape), np.zeros(shape), np.zeros(self.cores)
        # Each sweep's outlier count, noise variance and monitored intensities.
        self.trace = np.empty((settings.length, 2 + len(self._monitored)))

    def advance_to(self, end: int) -> None:
        model, state, monitored = self._problem.model, self._state, self._monitored
        seen, kept = model.values[monitored, 0], 1 - model.stray_share[monitored]
        for sweep in range(self._done, end):
            self._problem.sweep(state, self._rng)
            if sweep == self._burn_in:
                for total in self.sums:
                    total.fill(0)
            row = self.trace[sweep]
            row[:2] = moves.accumulate(model, state, *self.sums), state.hyper[NOISE, 0]
            smooth = state.field[monitored, 0]
            row[2:] = smooth + (state.labels[monitored] == DETAIL) * kept * (seen - smooth)
        self._done = end


def _run(chains: list[_Chain], sweeps: int, threads: int) -> Job[None]:
    pool = ThreadPoolExecutor(min(threads, len(chains)))
    stride = min(max(_WORK_A_YIELD // chains[0].cores, 1), 1000)
    try:
        # The first sweep may have to compile, which must not hold up a cancel.
        yield from as_job(partial(chains[0].advance_to, 1), "Preparing")
        for done in range(0, sweeps, stride):
            yield Progress("Sampling", done / sweeps)
            list(pool.map(partial(_Chain.advance_to, end=min(done + stride, sweeps)), chains))
    finally:
        pool.shutdown(wait=False)


def _checked(values: _Floats, cores: int) -> _Floats:
    """Return (cores, channels), with a whole row of NaN wherever a value is missing."""
    if values.ndim not in (1, 2) or len(values) != cores:
        raise ValueError(f"Values of shape {values.shape} do not fit {cores} centres.")
    columns = values.reshape(cores, -1)
    if not 1 <= columns.shape[1] <= _MOST_CHANNELS:
        raise ValueError(f"A core can have 1 to {_MOST_CHANNELS} channels, not {columns.shape[1]}.")
    observed = np.isfinite(columns).all(axis=1, keepdims=True)
    if observed.sum() < 2:
        raise ValueError("Nearly every core's value is missing (NaN, infinite or a dead core).")
    return np.where(observed, columns, np.nan)


def _delaunay_median(graph: CoreGraph, values: _Floats) -> _Floats:
    """Return the median of each core and its Delaunay neighbours."""
    degrees, medians = np.diff(graph.starts), np.empty_like(values)
    for degree in np.unique(degrees):
        own = np.flatnonzero(degrees == degree)
        around = graph.neighbours[graph.starts[own, None] + np.arange(degree)]
        medians[own] = local_median(values, np.column_stack([own, around]).astype(np.uint32))
    return medians
