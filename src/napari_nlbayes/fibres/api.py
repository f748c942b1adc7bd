"""From raw frames to a restored image and its outliers."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_nlbayes import __version__
from napari_nlbayes.fibres.calibration.bundle import Bundle
from napari_nlbayes.fibres.calibration.frame_reader import FrameReader, Reading, reading_notes
from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.mcmc.chains import Cores, Sampler
from napari_nlbayes.fibres.mcmc.diagnostics import Convergence
from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.fibres.tables import OutlierResults
from napari_nlbayes.progress import Job, Progress, as_job, finish, result_of
from napari_nlbayes.stack import Stack

_Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Restored:
    """The result of `restore_frames`.

    Attributes
    ----------
    image
        float32, in the frames' shape and units, and zero outside the bundle. It is drawn where
        the bundle's centres are, so a shift between frames is taken out.
    findings
        Each core's values, and the table for another threshold.
    convergence, traces
        For each frame; see `Cores`.
    notes, record
        What the user should know, and how the result was made.
    """

    image: NDArray[np.float32] = field(repr=False)
    findings: OutlierResults = field(repr=False)
    convergence: list[Convergence | None] = field(repr=False)
    traces: list[dict[str, _Floats]] = field(repr=False)
    notes: tuple[str, ...]
    record: dict[str, Any] = field(repr=False)

    @property
    def outliers(self) -> pd.DataFrame:
        """One row for each core that is dead or more likely an outlier than not, in each frame."""
        return self.findings.table()

    @property
    def verdict(self) -> str:
        """Whether the chains converged, in a sentence."""
        judged = [result for result in self.convergence if result]
        if len(judged) < 2:
            return judged[0].verdict if judged else "Nothing was sampled."
        if unsettled := sum(not result.converged for result in judged):
            return f"Chains are unsettled in {unsettled} of {len(judged)} frames; run more sweeps."
        return f"The chains agree in all {len(judged)} frames."

    def probability_map(self, frame: int) -> NDArray[np.float32]:
        """Return a plane in which each core's cell holds its outlier probability."""
        return self.findings.bundle.interpolator.nearest(self.findings.probability[frame])


def restore_frames(
    frames: Any,
    bundle: Bundle,
    axes: str | None = None,
    *,
    readout: str = "spot",
    interpolation: str = "linear",
    align: bool = True,
    **sampler: Any,
) -> Restored:
    """Restore a raw frame or video, and find each frame's outliers.

    Each of the result's notes is also issued as a warning.

    Parameters
    ----------
    frames, axes
        An array or a `Stack` with at most one time axis and one colour axis, such as "TYXS".
    bundle
        From `calibrate_bundle` or `load_bundle`.
    readout
        "spot" for a weighted mean over each core's spot, or "pixel" for its nearest pixel.
    interpolation
        "linear", or "natural" for natural neighbours, which takes seconds a frame.
    align
        Follow a shift of the bundle on the camera, of up to about one core spacing.
    **sampler
        `model`, `seed`, `outliers`, `clustered`, `chains` and `sweeps`, as in `restore_cores`.
        After the first frame, the adaptive model runs half the chains for a third of the
        sweeps, and starts again in full where they do not settle.
    """
    settings = FrameSettings(SamplerSettings(**sampler), readout, interpolation, align)
    restored = finish(restore_job(Stack.of(frames, axes), bundle, settings))
    for note in restored.notes:
        warnings.warn(note, stacklevel=2)
    return restored


def restore_job(stack: Stack, bundle: Bundle, settings: FrameSettings) -> Job[Restored]:
    """Share the first frame's chains among the cores, and then the other frames."""
    run = yield from as_job(partial(_Run, Frames(stack), bundle, settings), "Preparing")
    yield from run.restore(0)

    workers, stop = os.cpu_count() or 1, Event()
    pool = ThreadPoolExecutor(workers)

    def restore_unless_stopped(frame: int) -> None:
        for _ in run.restore(frame):
            if stop.is_set():
                return

    count = len(run.frames)
    try:
        futures = [pool.submit(restore_unless_stopped, frame) for frame in range(1, count)]
        for done, future in enumerate(futures, 1):
            progress = Progress("Restoring frames", done / count)
            yield progress
            yield from result_of(future, progress)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
    return run.result()


class _Run:
    """The arrays that the frames fill in, each its own part."""

    def __init__(self, frames: Frames, bundle: Bundle, settings: FrameSettings) -> None:
        self.frames, self._bundle, self._settings = frames, bundle, settings
        self._reader = FrameReader(bundle, frames.read(0), settings.readout, settings.align)
        self._sampler, self._interpolator = Sampler(bundle.graph), bundle.interpolator
        self._image = frames.blank()
        blank = np.empty((4, len(frames), len(bundle.graph)), np.float32)
        shifts = np.zeros((len(frames), 2))
        self._findings = OutlierResults(bundle, blank[0], blank[1], blank[2], blank[3], shifts)
        self._convergence: list[Convergence | None] = [None] * len(frames)
        self._traces: list[dict[str, _Floats]] = [{}] * len(frames)
        self._readings: dict[int, Reading] = {}

    def restore(self, frame: int) -> Job[None]:
        findings = self._findings
        observed = yield from as_job(partial(self._read, frame), "Preparing")
        values = np.where(self._bundle.is_dead[:, None], np.nan, observed)
        try:
            cores = yield from self._sample(values, frame)
        except ValueError as error:
            raise ValueError(f"Frame {frame}: {error}") from error
        findings.probability[frame] = cores.outlier_probability
        findings.amplitude[frame] = cores.amplitude_if_outlier.mean(axis=1)
        findings.observed[frame] = observed.mean(axis=1)
        findings.restored[frame] = cores.intensity.mean(axis=1)
        self._convergence[frame], self._traces[frame] = cores.convergence, cores.traces
        if self._settings.interpolation == "natural":
            picture = yield from self._interpolator.natural(cores.intensity)
        else:
            picture = self._interpolator.linear(cores.intensity)
        self.frames.write(self._image, frame, picture)

    def _sample(self, values: _Floats, frame: int) -> Job[Cores]:
        full = self._settings.sampler
        # The published model is defined by its number of sweeps; this one has only to mix.
        if frame and full.model == "adaptive":
            short = replace(full, chains=-(-full.chains // 2), sweeps=max(full.length // 3, 20))
            cores = yield from self._sampler.job(values, short, frame, 1, self._reader.step)
            if cores.convergence is None or cores.convergence.converged:
                return cores
        return (
            yield from self._sampler.job(values, full, frame, 1 if frame else 0, self._reader.step)
        )

    def _read(self, frame: int) -> _Floats:
        reading = self._readings[frame] = self._reader.read(self.frames.read(frame))
        self._findings.shifts[frame] = reading.shift
        return reading.values

    def result(self) -> Restored:
        notes = reading_notes(list(self._readings.values()))
        record = {
            "version": __version__,
            "axes": self.frames.stack.axes,
            **asdict(self._settings),
            "cores": len(self._bundle.graph),
            "flat_corrected": self._bundle.flat is not None,
            "dark_corrected": self._bundle.dark is not None,
            "notes": notes,
        }
        record["convergence"] = [result and asdict(result) for result in self._convergence]
        return Restored(
            self._image, self._findings, self._convergence, self._traces, tuple(notes), record
        )
