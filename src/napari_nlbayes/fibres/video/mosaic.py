"""One picture of the area that the probe swept."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from napari_nlbayes.core.jobs import Job, Progress
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.images import Picture
from napari_nlbayes.fibres.outliers import OutlierResults

_STAGE = "Joining the frames"
_MAX_PIXELS = 2**24
# In core spacings: the width of the rim that fades into other frames, and of one place.
_FEATHER, _PLACE = 10, 4
# More frames of a pause would add time and nothing else.
_FRAMES_PER_PLACE = 4


@dataclass(frozen=True, eq=False)
class Mosaic:
    """Frames joined where they lie on the tissue.

    Attributes
    ----------
    image
        (rows, columns) or (rows, columns, channels), with NaN where the probe has not been.
    origin, step
        The first pixel's row and column on the tissue, and a pixel's size, in the frames' pixels.
        The step is over 1 only if the picture would pass 16 million pixels.
    objects
        One row for each track, at its `y` and `x` in the picture.
    frames
        The numbers of those in its stretch.
    """

    image: Picture = field(repr=False)
    origin: NDArray[np.float64]
    step: int
    objects: pd.DataFrame = field(repr=False)
    frames: NDArray[np.intp] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Layout:
    """The pixels that a stretch's frames cover; the fields are as in `Mosaic`."""

    stretch: int
    frames: NDArray[np.intp]
    origin: NDArray[np.float64]
    step: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, findings: OutlierResults, frame: int | None = None) -> "Layout":
        """Take the stretch that holds this frame, or else the longest."""
        centres, motion = findings.bundle.centres, findings.motion
        if frame is None:
            stretch = int(np.bincount(motion.stretches).argmax())
        else:
            check_frame(findings, frame)
            stretch = int(motion.stretches[frame])
        frames = np.flatnonzero((motion.stretches == stretch) & ~findings.measured.is_repeat)
        # A blank frame has no place of its own.
        frames = frames[motion.is_measured[frames]] if motion.is_measured[frames].any() else frames
        origin = np.floor(centres.min(axis=0) + motion.positions[frames].min(axis=0))
        extent = centres.max(axis=0) + motion.positions[frames].max(axis=0) - origin
        step = math.ceil(math.sqrt(extent.prod() / _MAX_PIXELS))
        return cls(stretch, frames, origin, step, tuple((extent // step).astype(int) + 3))

    def placed(self, tracks: pd.DataFrame) -> pd.DataFrame:
        """Return the stretch's tracks, with their `y` and `x` in these pixels."""
        own = tracks[tracks["stretch"] == self.stretch].reset_index(drop=True)
        y, x = ((own[["tissue_y", "tissue_x"]].to_numpy(float) - self.origin) / self.step).T
        return own.assign(y=y, x=x)


def mosaic_job(findings: OutlierResults, frame: int | None = None) -> Job[Mosaic]:
    bundle, motion, layout = findings.bundle, findings.motion, Layout.of(findings, frame)
    frames, origin, step, shape = layout.frames, layout.origin, layout.step, layout.shape
    low, high = bundle.centres.min(axis=0), bundle.centres.max(axis=0)
    window = np.indices(tuple(((high - low) // step).astype(int) + 2))
    offsets, inward = step * window.reshape(2, -1).T.astype(np.float64), _feathering(findings)

    sums = np.zeros((findings.measured.values.shape[2] + 1, *shape), np.float32)
    visits = Counter[tuple[int, ...]]()
    for done, number in enumerate(frames.tolist()):
        yield Progress(_STAGE, done / len(frames))
        position = motion.positions[number]
        visits[place := tuple(np.rint(position / (_PLACE * bundle.graph.spacing)))] += 1
        if visits[place] <= _FRAMES_PER_PLACE:
            corner = ((low + position - origin) // step).astype(int)
            places = offsets + (origin + step * corner - position)
            weights = np.nan_to_num(bundle.interpolator.at(inward, places)).clip(0)
            rows, columns = map(slice, corner, corner + window.shape[1:])
            for total, values in zip(sums, findings.scene_values(number).T, strict=False):
                seen = np.nan_to_num(bundle.interpolator.at(values.copy(), places))
                total[rows, columns] += (weights * seen).reshape(window.shape[1:])
            sums[-1, rows, columns] += weights.reshape(window.shape[1:])
    with np.errstate(invalid="ignore"):
        image = np.moveaxis(sums[:-1] / sums[-1], 0, -1)
    return Mosaic(as_shown(image), origin, step, layout.placed(findings.tracks()), frames)


def check_frame(findings: OutlierResults, frame: int) -> None:
    if frame not in range(count := len(findings.found)):
        raise InputError(f"There is no frame {frame}; the frames count from 0 to {count - 1}.")


def as_shown(picture: Picture) -> Picture:
    return picture[..., 0] if picture.shape[2] == 1 else picture


def _feathering(findings: OutlierResults) -> NDArray[np.float32]:
    """Return each core's weight, which falls towards the rim."""
    bundle = findings.bundle
    field = np.pad(bundle.interpolator.nearest(np.ones(len(bundle.graph), np.float32)), 1)
    rows, columns = np.rint(bundle.centres).astype(int).T + 1
    depth = ndimage.distance_transform_edt(field)[rows, columns] / bundle.graph.spacing
    return np.asarray((depth / _FEATHER).clip(0.01, 1), np.float32)
