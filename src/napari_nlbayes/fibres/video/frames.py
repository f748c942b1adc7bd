"""Taking a video's frames through the sampler, a few at a time, into a store."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.frame_reader import FrameReader, Reading
from napari_nlbayes.fibres.images import Frames, Picture
from napari_nlbayes.fibres.sampler.chains import Schedule
from napari_nlbayes.fibres.sampler.diagnostics import Convergence
from napari_nlbayes.fibres.sampler.models import sample
from napari_nlbayes.fibres.sampler.object_moves import Population
from napari_nlbayes.fibres.settings import SIGNS, FrameSettings
from napari_nlbayes.fibres.video.changes import REACH, Change
from napari_nlbayes.fibres.video.motion import Follower, Look, Motion, Placement, View
from napari_nlbayes.fibres.video.store import FrameResult, FrameStore
from napari_nlbayes.fibres.video.tracks import Sightings
from napari_nlbayes.jobs import Job, as_job, side_by_side
from napari_nlbayes.stack import Stack
from napari_nlbayes.threads import core_count, in_order

_NOTHING = np.zeros((0, 0))


@dataclass(frozen=True)
class FrameNews:
    """The objects that one frame shows by itself, at its rows and columns, before tracks."""

    frame: int
    places: NDArray[np.float64]
    is_bright: NDArray[np.bool_]
    spacing: float


OnFrame = Callable[[FrameNews], object] | None


class Video:
    """Keeps only the small part of each frame's result. `role` names a frame in messages."""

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
        self._seen: dict[int, tuple[Sightings, Convergence | None]] = {}
        self._storing, self._is_over = Lock(), False

    @property
    def seen(self) -> list[Sightings]:
        return [self._seen[frame][0] for frame in range(len(self.frames))]

    @property
    def convergence(self) -> list[Convergence | None]:
        return [self._seen[frame][1] for frame in range(len(self.frames))]

    @property
    def motion(self) -> Motion:
        return Motion.of(self._placements)

    def sample(
        self, stage: str, population: Population | None = None, on_frame: OnFrame = None
    ) -> Job[None]:
        """Share out the frames. A single one has all cores, and its own progress."""
        count = len(self.frames)
        # Read on this thread, as the frames of a lazy result need the pool themselves.
        jobs = (self._frame(*own, population, on_frame) for own in self._with_neighbours())
        first = yield from as_job(partial(next, jobs), "Preparing")
        try:
            yield from side_by_side(chain([first], jobs), count, stage) if count > 1 else first
        finally:
            # A frame that is still under way must not write to a folder that was cleared away.
            with self._storing:
                self._is_over = True

    def _with_neighbours(self) -> Iterator[tuple[int, Reading, Look | None, list[Look]]]:
        """Read ahead, so that each frame comes with those before and after it."""
        read, before = self._read(), deque[Look](maxlen=REACH)
        ahead = deque(islice(read, REACH))
        for frame in range(len(self.frames)):
            ahead.extend(islice(read, 1))
            reading, look = ahead.popleft()
            yield frame, reading, look, [*before, *(own for _, own in ahead if own)]
            before.extend([look] if look else [])

    def _read(self) -> Iterator[tuple[Reading, Look | None]]:
        pictures = map(self.frames.read, range(len(self.frames)))
        for future in in_order(self._read_cores, pictures, min(2 * core_count(), REACH)):
            reading, view = future.result()
            look = self._follower.look(view) if self._follower and view else None
            self.readings.append(replace(reading, values=_NOTHING))
            self._placements.append(look.placement if look else Placement(np.zeros(2), 0, False))
            yield reading, look

    def _read_cores(self, picture: Picture) -> tuple[Reading, View | None]:
        reading = self._reader.read(picture)
        grey = np.where(self.bundle.is_dead, np.nan, reading.values.mean(axis=1)).astype(np.float32)
        return reading, self._follower.view(grey) if self._follower else None

    def _frame(
        self,
        frame: int,
        reading: Reading,
        look: Look | None,
        others: list[Look],
        population: Population | None,
        on_frame: OnFrame,
    ) -> Job[None]:
        if (result := self._done_before(frame, reading)) is None:
            result = yield from self._sampled(frame, reading, population)
            finish = partial(self._with_changes, result, look, others)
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
        self._seen[frame] = Sightings(objects, places, result.changes), result.convergence
        if on_frame:
            is_likely = objects.chances > 0.5
            shown = places[is_likely] + reading.shift, objects.is_bright[is_likely]
            on_frame(FrameNews(frame, *shown, self.bundle.graph.spacing))

    def _done_before(self, frame: int, reading: Reading) -> FrameResult | None:
        with suppress(InputError):
            result = self.store.get(frame)
            if np.array_equal(result.cores[0], reading.values.astype(np.float32), equal_nan=True):
                return result
        return None

    def _sampled(
        self, frame: int, reading: Reading, population: Population | None
    ) -> Job[FrameResult]:
        bundle, settings = self.bundle, self._settings
        values = np.where(bundle.is_dead[:, None], np.nan, reading.values)
        schedule = Schedule(settings.sampler, frame)
        try:
            cores = yield from sample(bundle.graph, values, schedule, self._reader.step, population)
        except InputError as error:
            raise InputError(f"{self._role.capitalize()} {frame}: {error}") from error
        if settings.sampler.model == "adaptive":
            # The posterior mean would leave half of a doubtful object in the picture.
            counted = cores.objects.cores[cores.objects.probability > 0.5]
            cores.intensity[counted] = (values - cores.amplitude_if_outlier)[counted]
        picture = None
        if settings.interpolation == "natural":
            picture = yield from bundle.interpolator.natural(cores.intensity)
        return FrameResult(
            np.array([reading.values, cores.intensity, cores.amplitude_if_outlier], np.float32),
            cores.objects,
            np.zeros(len(cores.objects.is_bright), np.float32),
            cores.convergence,
            cores.traces,
            cores.population,
            picture,
        )

    def _with_changes(
        self, result: FrameResult, look: Look | None, others: list[Look]
    ) -> FrameResult:
        sampler = self._settings.sampler
        if not (sampler.model == "adaptive" and self._follower and look):
            return result
        change = Change.of(self.bundle, self._follower, look, others, self._reader.step)
        if change is None:
            return result
        objects = result.objects
        for sign in SIGNS[sampler.outliers]:
            peaks = change.peaks(self.bundle, objects.cores, sign)
            result.cores[2, peaks.cores] = change.rise[peaks.cores, None]
            objects = objects.joined(peaks)
        return replace(result, objects=objects, changes=change.of_objects(objects))


def _fingerprint(frames: Frames, first: Picture) -> str:
    """Recognise a video in any file or layer, so that the decisions on it can follow it."""
    digest = hashlib.sha256(str(len(frames)).encode())
    for frame in sorted({0, len(frames) // 2, len(frames) - 1}):
        digest.update(np.ascontiguousarray(frames.read(frame) if frame else first).data)
    return digest.hexdigest()[:32]
