"""The job that takes a video from raw frames to its result."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes import __version__
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.calibration.bundle import Bundle
from napari_nlbayes.fibres.calibration.frame_reader import FrameReader, Reading, reading_notes
from napari_nlbayes.fibres.images import Frames, Picture
from napari_nlbayes.fibres.mcmc.chains import Schedule
from napari_nlbayes.fibres.mcmc.models import sample
from napari_nlbayes.fibres.mcmc.object_moves import Population
from napari_nlbayes.fibres.mcmc.posterior import Cores
from napari_nlbayes.fibres.outliers import OutlierResults
from napari_nlbayes.fibres.restored import Restored
from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.fibres.tables import Measurements
from napari_nlbayes.fibres.video.defects import find_defects
from napari_nlbayes.jobs import Job, as_job, part_of, side_by_side
from napari_nlbayes.stack import Stack

_MAX_USEFUL_THRESHOLD = 0.999
_NOTHING = np.zeros((0, 0))


def restore_job(
    stack: Stack, bundle: Bundle, settings: FrameSettings, control: Stack | None = None
) -> Job[Restored]:
    """Restore the frames, and set the threshold from a negative control if there is one."""
    video = yield from as_job(partial(_Video, stack, bundle, settings, "frame"), "Preparing")
    negative = None
    if control is not None:
        negative = yield from as_job(partial(video.control, control), "Preparing")
    image = video.frames.blank()

    def restore(frame: int, pixels: Picture) -> Job[None]:
        intensity = yield from video.sample(frame, pixels)
        if settings.interpolation == "natural":
            picture = yield from bundle.interpolator.natural(intensity)
        else:
            picture = yield from as_job(lambda: bundle.interpolator.linear(intensity), "Restoring")
        video.frames.write(image, frame, picture)

    yield from _each_frame(restore, video.frames, "Restoring frames")
    findings = yield from as_job(video.findings, "Restoring frames")
    notes = reading_notes(video.readings)
    if negative:
        # A feature is likelier an object among many, so the control is judged as the fullest frame.
        fullest = max(video.cores, key=lambda cores: cores.objects.draws.sum())
        judge = partial(negative.sample, population=fullest.population)
        yield from _each_frame(judge, negative.frames, "Measuring the control")
        findings = negative.as_control_of(findings)
        notes += [f"In the control: {n}" for n in reading_notes(negative.readings)]
        if findings.threshold > _MAX_USEFUL_THRESHOLD:
            notes.append(
                "The control holds objects so clear that few or none are counted; allow more "
                "false objects, or choose a cleaner control."
            )
    return video.result(image, findings, notes)


def _each_frame(
    work: Callable[[int, Picture], Job[object]], frames: Frames, stage: str
) -> Job[None]:
    """Work on the first frame with its own progress, and then share out the others."""
    yield from work(0, (yield from as_job(partial(frames.read, 0), "Preparing")))
    # Read on this thread, as the frames of a lazy result need the pool themselves.
    later = (work(frame, frames.read(frame)) for frame in range(1, len(frames)))
    yield from part_of(side_by_side(later, len(frames) - 1, stage), stage, 1 / len(frames), 1)


class _Video:
    """The arrays that the frames fill in, each its own part."""

    def __init__(self, stack: Stack, bundle: Bundle, settings: FrameSettings, role: str) -> None:
        self.frames, self._bundle, self._settings, self._role = (
            Frames(stack),
            bundle,
            settings,
            role,
        )
        first = self.frames.read(0)
        self._reader = FrameReader(bundle, first, settings.readout, settings.align)
        self._shape = len(self.frames), len(bundle.graph), first.shape[2]
        self._values, self._intensities, self._amplitudes = np.empty((3, *self._shape), np.float32)
        # Both are kept without their large arrays.
        self._readings: dict[int, Reading] = {}
        self._cores: dict[int, Cores] = {}

    @property
    def readings(self) -> list[Reading]:
        return [self._readings[frame] for frame in range(len(self.frames))]

    @property
    def cores(self) -> list[Cores]:
        return [self._cores[frame] for frame in range(len(self.frames))]

    def control(self, stack: Stack) -> "_Video":
        try:
            control = _Video(stack, self._bundle, self._settings, "control frame")
        except InputError as error:
            raise InputError(f"The control cannot be used: {error}") from error
        if control._shape[2] != self._shape[2]:
            raise InputError(
                f"The control has {control._shape[2]} channels, "
                f"but the frames have {self._shape[2]}."
            )
        return control

    def sample(
        self, frame: int, pixels: Picture, population: Population | None = None
    ) -> Job[NDArray[np.float64]]:
        """Keep what is found in a frame, and return its cores' intensities."""
        reading = yield from as_job(partial(self._reader.read, pixels), "Preparing")
        values = np.where(self._bundle.is_dead[:, None], np.nan, reading.values)
        schedule = Schedule(self._settings.sampler, frame)
        try:
            cores = yield from sample(
                self._bundle.graph, values, schedule, self._reader.step, population
            )
        except InputError as error:
            raise InputError(f"{self._role.capitalize()} {frame}: {error}") from error
        if self._settings.sampler.model == "adaptive":
            # The posterior mean would leave half of a doubtful object in the picture.
            counted = cores.objects.cores[cores.objects.probability > 0.5]
            cores.intensity[counted] = (values - cores.amplitude_if_outlier)[counted]
        self._values[frame], self._intensities[frame] = reading.values, cores.intensity
        self._amplitudes[frame] = cores.amplitude_if_outlier
        self._readings[frame] = replace(reading, values=_NOTHING)
        self._cores[frame] = replace(
            cores, intensity=_NOTHING, outlier_probability=_NOTHING, amplitude_if_outlier=_NOTHING
        )
        return cores.intensity

    def findings(self) -> OutlierResults:
        graph, stack = self._bundle.graph, self.frames.stack
        found = [cores.objects for cores in self.cores]
        probability = np.array([objects.per_core(len(graph)) for objects in found])
        live = np.where(self._bundle.is_dead, np.nan, self._values.mean(axis=2))
        measured = Measurements(
            self._bundle,
            self._values,
            self._intensities,
            self._amplitudes,
            np.array([reading.shift for reading in self.readings]),
            find_defects(graph, live, probability),
            self.frames.channel_names,
            self.frames.pixel_size,
            stack.frame_interval,
            self._settings.sampler.outliers,
            stack.frame_times,
        )
        return OutlierResults(measured, found)

    def as_control_of(self, findings: OutlierResults) -> OutlierResults:
        own = self.findings()
        is_defect = own.measured.is_defect | findings.measured.is_defect
        objects = replace(own, measured=replace(own.measured, is_defect=is_defect)).objects(0)
        frame, chances = objects["frame"].to_numpy(), objects["probability"].to_numpy()
        findings = replace(findings, control=[chances[frame == n] for n in range(len(self.frames))])
        return replace(findings, threshold=findings.threshold_for(self._settings.false_per_frame))

    def result(
        self, image: NDArray[np.float32], findings: OutlierResults, notes: list[str]
    ) -> Restored:
        stack, sampled = self.frames.stack, self.cores
        convergence = [cores.convergence for cores in sampled]
        record = {
            "version": __version__,
            "axes": stack.axes,
            **asdict(self._settings),
            # A short control cannot promise as few as were asked for.
            "false_per_frame": max(
                self._settings.false_per_frame, 1 / (len(findings.control) or np.inf)
            ),
            "cores": len(self._bundle.graph),
            "flat_corrected": self._bundle.flat is not None,
            "dark_corrected": self._bundle.dark is not None,
            "control_frames": len(findings.control),
            "threshold": findings.threshold,
            "notes": notes,
            "convergence": [result and asdict(result) for result in convergence],
        }
        frames, traces = Frames(replace(stack, data=image, files=())), [c.traces for c in sampled]
        return Restored(frames, findings, convergence, traces, tuple(notes), record)
