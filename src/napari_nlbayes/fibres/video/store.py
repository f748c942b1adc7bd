"""Each frame's result in a file of its own, so that memory does not grow with a video's length."""

import json
import shutil
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.files import temporary_folder
from napari_nlbayes.core.jobs import Job, Progress
from napari_nlbayes.core.storage import ArrayFormat
from napari_nlbayes.fibres.sampler.diagnostics import Convergence
from napari_nlbayes.fibres.sampler.posterior import Objects

_FORMAT = ArrayFormat("fibre frame", 2, checked_from=1)
_Arrays = dict[str, NDArray[Any]]
_TRACE = "trace."
_CACHED_FRAMES = 4


@dataclass(frozen=True, eq=False)
class FrameResult:
    """What is known of one frame before tracks are linked.

    Attributes
    ----------
    cores
        (3, cores, channels): observed, restored, and the amplitude if it is an outlier.
    changes
        For each object; see `Sightings`.
    convergence, traces, loads, wrong_colour
        As in `Cores`.
    control_colour
        The colour that the objects were told from; see `Known`.
    picture
        The restored frame, if it is too slow to draw when it is needed.
    """

    cores: NDArray[np.float32]
    objects: Objects
    changes: NDArray[np.float32]
    convergence: Convergence | None = None
    traces: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    loads: NDArray[np.intp] | None = None
    wrong_colour: int = 0
    control_colour: NDArray[np.float64] | None = None
    picture: NDArray[np.float32] | None = None


class FrameStore:
    """A folder of frames' results. Without one, they are kept until the store is let go of."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or temporary_folder()
        if folder is None:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._read = lru_cache(_CACHED_FRAMES)(_read)

    def path(self, frame: int) -> Path:
        return self.folder / f"{frame:06}.safetensors"

    def get(self, frame: int) -> FrameResult:
        return self._read(self.path(frame))

    def copy_to(self, other: "FrameStore", frames: int) -> Job[None]:
        other.folder.mkdir(parents=True, exist_ok=True)
        for frame in range(frames):
            yield Progress("Copying the frames", frame / frames)
            shutil.copyfile(self.path(frame), other.path(frame))

    def repeat(self, originals: Sequence[int]) -> Job[None]:
        """Give each frame the result of the frame that it repeats."""
        for frame, original in enumerate(originals):
            if frame != original:
                yield Progress("Copying repeated frames", frame / len(originals))
                shutil.copyfile(self.path(original), self.path(frame))
        self._read.cache_clear()

    def put(self, frame: int, result: FrameResult) -> None:
        arrays = {"values": result.cores, "changes": result.changes, **packed(result.objects)}
        arrays |= {_TRACE + name: trace for name, trace in result.traces.items()}
        optional = {name: getattr(result, name) for name in ("loads", "control_colour", "picture")}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        arrays["wrong_colour"] = np.array(result.wrong_colour)
        convergence = json.dumps(result.convergence and asdict(result.convergence))
        metadata = {"convergence": convergence, "traces": json.dumps(list(result.traces))}
        self.folder.mkdir(parents=True, exist_ok=True)
        # A frame that a power cut damages fails its checksum, and is done again.
        _FORMAT.write(self.path(frame), arrays, metadata, is_durable=False)
        self._read.cache_clear()


def _read(path: Path) -> FrameResult:
    arrays, metadata = _FORMAT.read(path)
    convergence = json.loads(metadata["convergence"])
    return FrameResult(
        arrays["values"],
        unpacked(arrays),
        arrays["changes"],
        convergence and Convergence(**convergence),
        {name: arrays[_TRACE + name] for name in json.loads(metadata["traces"])},
        arrays.get("loads"),
        int(arrays.get("wrong_colour", 0)),
        arrays.get("control_colour"),
        arrays.get("picture"),
    )


def packed(objects: Objects) -> _Arrays:
    draws = {
        "draws": np.packbits(objects.draws, axis=1),
        "draw_count": np.array(objects.draws.shape[1]),
    }
    return vars(objects) | draws


def unpacked(arrays: _Arrays) -> Objects:
    draws = np.unpackbits(arrays["draws"], axis=1, count=int(arrays["draw_count"])).astype(bool)
    # Format 1 has no clumps.
    is_clump = arrays.get("is_clump", np.zeros(len(draws), bool))
    members = arrays["cores"], arrays["labels"], arrays["probability"]
    return Objects(*members, arrays["is_bright"], draws, is_clump)


class StoredCores:
    """The three (frames, cores, channels) arrays of a store.

    Single cores are kept once they have been asked for, as the tables ask for them again and again.
    """

    def __init__(self, store: FrameStore, shape: tuple[int, ...]) -> None:
        self.store, self.shape, self._lock = store, shape, Lock()
        self._keys, self._rows = np.array([-1]), np.zeros((3, 1, shape[2]), np.float32)

    def arrays(self) -> list["StoredArray"]:
        return [StoredArray(self, kind) for kind in range(3)]

    def at(self, frames: NDArray[np.intp], cores: NDArray[np.intp]) -> NDArray[np.float32]:
        # One frame is read directly, so that its cost does not grow with the video's length.
        if len(frames) and frames.min() == frames.max():
            return self.store.get(frames[0]).cores[:, cores]
        keys = frames * self.shape[1] + cores
        with self._lock:
            places = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
            if len(new := np.unique(keys[self._keys[places] != keys])):
                frame, core = np.divmod(new, self.shape[1])
                numbers, starts = np.unique(frame, return_index=True)
                parts = zip(numbers, np.split(core, starts[1:]), strict=True)
                rows = [self.store.get(n).cores[:, own] for n, own in parts]
                order = np.argsort(merged := np.append(self._keys, new))
                self._keys, self._rows = merged[order], np.hstack([self._rows, *rows])[:, order]
            found: NDArray[np.float32] = self._rows[:, self._keys.searchsorted(keys)]
        return found


@dataclass(frozen=True, eq=False)
class StoredArray:
    """One of `StoredCores`, indexed by a frame, or by arrays of frames and cores."""

    stored: StoredCores
    kind: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        frame, *rest = index if isinstance(index, tuple) else (index,)
        if np.ndim(frame):
            return np.asarray(self.stored.at(frame, *rest)[self.kind])
        return np.asarray(self.stored.store.get(range(len(self))[frame]).cores[self.kind, *rest])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array([self[frame] for frame in range(len(self))], dtype)
