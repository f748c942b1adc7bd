"""Taking a video's frames through the sampler, a few at a time, into a store."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job, as_job, side_by_side
from napari_nlbayes.core.threads import core_count, in_order
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.frame_reader import FrameReader, Reading
from napari_nlbayes.fibres.images import Frames, Picture
from napari_nlbayes.fibres.sampler.adaptive import Known
from napari_nlbayes.fibres.sampler.chains import Schedule
from napari_nlbayes.fibres.sampler.colour import Colours
from napari_nlbayes.fibres.sampler.diagnostics import Convergence
from napari_nlbayes.fibres.sampler.models import sample
from napari_nlbayes.fibres.settings import SIGNS, FrameSettings
from napari_nlbayes.fibres.video.changes import REACH, Change
from napari_nlbayes.fibres.video.motion import Follower, Look, Motion, Placement, View
from napari_nlbayes.fibres.video.store import FrameResult, FrameStore
from napari_nlbayes.fibres.video.tracks import Sightings
from napari_nlbayes.stack import Stack

_NOTHING = np.zeros((0, 0))


@dataclass(frozen=True)
class FrameNews:
    """The objects that one frame shows by itself, at its rows and columns, before tracks."""

    frame: int
    places: NDArray[np.float64]
    is_bright: NDArray[np.bool_]
    spacing: float


OnFrame = Callable[[FrameNews], object] | None


class _Read(NamedTuple):
    """A frame that is no repeat. `observation` is its number when repeats are not counted."""

    frame: int
    observation: int
    reading: Reading
    look: Look | None


class Video:
    """Keeps only the small part of each frame's result. `role` names a frame in messages.

    Attributes
    ----------
    originals
        For each frame that has been read: its own number, or that of the frame which it repeats.
    """

    def __init__(
        self, stack: Stack, bundle: Bundle, settings: FrameSettings, store: FrameStore, role: str
    ) -> None:
        self.frames, self.store, self.bundle = Frames(stack), store, bundle
        self._settings, self._role = settings, role
        first = self.frames.read(0)
        self._reader = FrameReader(bundle, first, settings.readout, settings.align)
        self.shape = len(self.frames), len(bundle.graph), first.shape[2]
        self.fingerprint = _fingerprint(self.frames, first)
        self._follower = Follower(bundle) if len(self.frames) > 1 else None
        self.readings, self._placements = list[Reading](), list[Placement]()
        self.originals: list[int] = []
        self._seen: dict[int, tuple[Sightings, Convergence | None, int]] = {}
        self._storing, self._is_over = Lock(), False

    @property
    def seen(self) -> list[Sightings]:
        return [self._seen[frame][0] for frame in self.originals]

    @property
    def convergence(self) -> list[Convergence | None]:
        return [self._seen[frame][1] for frame in self.originals]

    @property
    def wrong_colour(self) -> float:
        """The mean number of clear dots in a frame that their colour ruled out."""
        return float(np.mean([count for _, _, count in self._seen.values()]))

    @property
    def motion(self) -> Motion:
        return Motion.of(self._placements)

    def sample(
        self,
        stage: str,
        control_colour: NDArray[np.float64] | None = None,
        loads: NDArray[np.intp] | None = None,
        on_frame: OnFrame = None,
    ) -> Job[None]:
        """Share out the frames. A single one has all cores, and its own progress."""
        count, is_rgb = len(self.frames), "S" in self.frames.stack.axes
        known = Known(self._reader.step, True, is_rgb, control_colour, loads)
        jobs = self._jobs(known, on_frame)
        first = yield from as_job(partial(next, jobs), "Preparing")
        try:
            yield from side_by_side(chain([first], jobs), count, stage) if count > 1 else first
        finally:
            # A frame that is still under way must not write to a folder that was cleared away.
            with self._storing:
                self._is_over = True
        yield from self.store.repeat(self.originals)

    def _jobs(self, known: Known, on_frame: OnFrame) -> Iterator[Job[None]]:
        """Yield a job for each frame, which for a repeat is empty.

        Frames are read ahead, so that each comes with those before and after it. They are read
        on this thread, as the frames of a lazy result need the pool themselves.
        """
        read, before = self._read(), deque[Look](maxlen=REACH)
        ahead = deque(islice(read, REACH))
        for frame in range(len(self.frames)):
            if not ahead or ahead[0].frame != frame:
                yield _nothing_to_do()
                continue
            ahead.extend(islice(read, 1))
            current = ahead.popleft()
            others = [*before, *(later.look for later in ahead if later.look)]
            yield self._frame(current, others, known, on_frame)
            before.extend([current.look] if current.look else [])

    def _read(self) -> Iterator[_Read]:
        pictures, last = map(self.frames.read, range(len(self.frames))), None
        futures = in_order(self._read_cores, pictures, min(2 * core_count(), REACH))
        for frame, future in enumerate(futures):
            reading, view = future.result()
            if last is None or not self._reader.is_repeat(reading, last.reading):
                look = self._follower.look(view) if self._follower and view else None
                last = _Read(frame, last.observation + 1 if last else 0, reading, look)
            self.originals.append(last.frame)
            self.readings.append(replace(last.reading, values=_NOTHING))
            placement = last.look.placement if last.look else Placement(np.zeros(2), 0, False)
            self._placements.append(placement)
            if last.frame == frame:
                yield last

    def _read_cores(self, picture: Picture) -> tuple[Reading, View | None]:
        reading = self._reader.read(picture)
        grey = np.where(self.bundle.is_dead, np.nan, reading.values.mean(axis=1)).astype(np.float32)
        return reading, self._follower.view(grey) if self._follower else None

    def _frame(self, read: _Read, others: list[Look], known: Known, on_frame: OnFrame) -> Job[None]:
        frame, _, reading, look = read
        if (result := self._done_before(frame, reading, known)) is None:
            result, colours = yield from self._sampled(read, known)
            finish = partial(self._with_changes, result, look, others, colours)
            result = yield from as_job(finish, "Restoring")
            with self._storing:
                if self._is_over:
                    return
                self.store.put(frame, result)
        objects = result.objects
        light = np.abs(result.cores[2, objects.cores]).sum(axis=1, dtype=np.float64) + 1e-30
        moments = light * np.vstack([self.bundle.centres[objects.cores].T, np.ones(len(light))])
        *sums, total = (np.bincount(objects.labels, own, len(result.changes)) for own in moments)
        places = np.column_stack(sums) / total[:, None]
        sightings = Sightings(objects, places, result.changes)
        self._seen[frame] = sightings, result.convergence, result.wrong_colour
        if on_frame:
            is_likely = objects.chances > 0.5
            shown = places[is_likely] + reading.shift, objects.is_bright[is_likely]
            on_frame(FrameNews(frame, *shown, self.bundle.graph.spacing))

    def _done_before(self, frame: int, reading: Reading, known: Known) -> FrameResult | None:
        with suppress(InputError):
            result, values = self.store.get(frame), reading.values.astype(np.float32)
            colours: Any = result.control_colour, known.control_colour
            if np.array_equal(result.cores[0], values, equal_nan=True) and np.array_equal(*colours):
                return result
        return None

    def _sampled(self, read: _Read, known: Known) -> Job[tuple[FrameResult, Colours | None]]:
        (frame, observation, reading, _), bundle, settings = read, self.bundle, self._settings
        values = np.where(bundle.is_dead[:, None], np.nan, reading.values)
        schedule = Schedule(settings.sampler, observation)
        known = replace(known, zero=reading.offset if bundle.is_export else None)
        try:
            cores = yield from sample(bundle.graph, values, schedule, known)
        except InputError as error:
            raise InputError(f"{self._role.capitalize()} {frame}: {error}") from error
        if settings.sampler.model == "adaptive":
            # The posterior mean would leave half of a doubtful object in the picture.
            counted = cores.objects.cores[cores.objects.probability > 0.5]
            cores.intensity[counted] = (values - cores.amplitude_if_outlier)[counted]
        picture = None
        if settings.interpolation == "natural":
            picture = yield from bundle.interpolator.natural(cores.intensity)
        result = FrameResult(
            np.array([reading.values, cores.intensity, cores.amplitude_if_outlier], np.float32),
            cores.objects,
            np.zeros(len(cores.objects.is_bright), np.float32),
            cores.convergence,
            cores.traces,
            cores.loads,
            cores.wrong_colour,
            known.control_colour,
            picture,
        )
        return result, cores.colours

    def _with_changes(
        self, result: FrameResult, look: Look | None, others: list[Look], colours: Colours | None
    ) -> FrameResult:
        """Add what only the comparison with other frames shows. This needs the default model."""
        if not (colours and self._follower and look):
            return result
        change = Change.of(self.bundle, self._follower, look, others, self._reader.step)
        if change is None:
            return result
        objects, (values, _, amplitudes) = result.objects, result.cores
        for sign in SIGNS[self._settings.sampler.outliers]:
            peaks = change.peaks(self.bundle, objects.cores, sign)
            if len(peaks.cores):
                amplitudes[peaks.cores] = change.amplitudes(self.bundle, peaks, values)
                is_foreign = colours.is_foreign(peaks.summed(amplitudes), result.control_colour)
                objects = objects.joined(peaks.take(is_foreign | ~peaks.is_bright))
        return replace(result, objects=objects, changes=change.of_objects(objects))


def _nothing_to_do() -> Job[None]:
    yield from ()


def _fingerprint(frames: Frames, first: Picture) -> str:
    """Recognise a video in any file or layer, so that the decisions on it can follow it."""
    digest = hashlib.sha256(str(len(frames)).encode())
    for frame in sorted({0, len(frames) // 2, len(frames) - 1}):
        digest.update(np.ascontiguousarray(frames.read(frame) if frame else first).data)
    return digest.hexdigest()[:32]
