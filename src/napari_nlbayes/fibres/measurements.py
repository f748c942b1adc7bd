"""A video's cores, and where they lay."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.kinds import BRIGHT, DARK
from napari_nlbayes.fibres.video.motion import Motion
from napari_nlbayes.fibres.video.store import StoredArray, StoredCores

_Floats = NDArray[np.float32]
_Indices = NDArray[np.intp]
_Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Measurements:
    """A video's cores, and what its file says of its units.

    Attributes
    ----------
    values, intensities, amplitudes
        (frames, cores, channels): observed, restored, and the amplitude if it is an outlier.
    is_defect
        Marks the cores that stayed outliers while the scene moved.
    pixel_size
        In µm, along the rows and the columns.
    sought
        The run's choice of `outliers`.
    is_gapless
        Marks the frames that are known to have a value at every core.
    is_blank
        Marks the frames that show neither cores nor objects, as with the light off.
    repeated
        For each frame: its own number, or that of the earlier frame which it repeats.
    """

    bundle: Bundle
    values: _Floats | StoredArray
    intensities: _Floats | StoredArray
    amplitudes: _Floats | StoredArray
    shifts: NDArray[np.float64]
    is_defect: _Flags
    channel_names: tuple[str, ...] = ()
    pixel_size: tuple[float, float] | None = None
    frame_interval: float | None = None
    sought: str = "both"
    frame_times: tuple[float, ...] = ()
    motion: Motion | None = None
    is_gapless: _Flags | None = None
    is_blank: _Flags | None = None
    repeated: _Indices | None = None

    @classmethod
    def of(
        cls,
        frames: Frames,
        bundle: Bundle,
        stored: StoredCores,
        shifts: NDArray[np.float64],
        is_defect: _Flags,
        sought: str,
    ) -> "Measurements":
        (values, intensities, amplitudes), stack = stored.arrays(), frames.stack
        units = frames.channel_names, frames.pixel_size, stack.frame_interval
        return cls(
            bundle,
            values,
            intensities,
            amplitudes,
            shifts,
            is_defect,
            *units,
            sought,
            stack.frame_times,
        )

    @property
    def blank_frames(self) -> _Flags:
        return np.zeros(len(self.values), bool) if self.is_blank is None else self.is_blank

    @property
    def originals(self) -> _Indices:
        return np.arange(len(self.values)) if self.repeated is None else self.repeated

    @property
    def is_repeat(self) -> _Flags:
        is_repeat: _Flags = self.originals != np.arange(len(self.values))
        return is_repeat

    def cores_seen(self, frame: int, region: _Flags | None) -> int:
        """Count the cores in a region that have a value."""
        is_gapless = self.is_gapless is not None and self.is_gapless[frame]
        if is_gapless and region is None:
            return len(self.bundle.graph)
        is_seen = inside(region, self.places(frame, slice(None)))
        return int((is_seen & (is_gapless or np.isfinite(self.values[frame]).all(axis=1))).sum())

    def looks_dark(self, frame: int, core: int) -> bool:
        """Tell the kind of an object that the user added, which is bright unless clearly not."""
        amplitudes = self.amplitudes[frame].mean(axis=1)
        is_low = bool(amplitudes[core] < -5 * np.median(np.abs(amplitudes)))
        return self.sought == DARK or (self.sought != BRIGHT and is_low)

    def places(self, frame: _Indices | int, core: _Indices | slice) -> NDArray[np.float64]:
        places: NDArray[np.float64] = self.bundle.centres[core] + self.shifts[frame]
        return places

    def times(self, frame: _Indices) -> dict[str, Any]:
        if len(self.frame_times) == len(self.values):
            return {"time_s": np.take(self.frame_times, frame)}
        return {"time_s": frame * self.frame_interval} if self.frame_interval else {}

    def by_channel(self, amplitudes: NDArray[Any]) -> dict[str, Any]:
        """Name the columns of (rows, channels), if there are several."""
        return {f"amplitude_{name}": amplitudes[:, c] for c, name in enumerate(self.channel_names)}


def inside(region: _Flags | None, places: NDArray[np.float64]) -> _Flags:
    if region is None:
        return np.ones(len(places), bool)
    rows, columns = np.rint(places).astype(np.intp).clip(0, np.subtract(region.shape, 1)).T
    is_inside: _Flags = region[rows, columns]
    return is_inside
