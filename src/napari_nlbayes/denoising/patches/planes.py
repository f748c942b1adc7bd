"""Reading a stack's planes, and bringing each into the noise's units once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import gaussian_filter

from napari_nlbayes.core.lazy import RecentlyUsed, computed_once
from napari_nlbayes.denoising.filters import finest_detail, over_squares
from napari_nlbayes.denoising.noise.model import NoiseModel, UnitNoise
from napari_nlbayes.denoising.noise.plane_noise import PlaneNoise
from napari_nlbayes.denoising.noise.readout import Flaws, Readout
from napari_nlbayes.stack import PlaneIndex, Stack, middle_of, position_of

_Floats = NDArray[np.float32]
# An axis, and how many planes along it.
Step = tuple[str, int]

_COMPARED_SIDE, _MAX_SHIFT = 512, 24
# The squared slope that noise of unit variance has in `Appearance.shapes`.
SLOPE_NOISE = 0.014
_CACHE_BYTES = 2**28


@dataclass(frozen=True)
class Slopes:
    """Planes are lined up by these, as a broad background's correlation peaks at no shift.

    `relief` is the sum of their squares, without what noise adds to it.
    """

    relief: float
    spectra: list[NDArray[np.complex64]]


@dataclass(frozen=True)
class Appearance:
    """The middle of a plane as it is compared with others, with noise of about unit variance.

    Attributes
    ----------
    shapes
        The structures: neither the noise nor the overall brightness.
    grain
        The finest detail, which is almost all noise, with bright outliers cut back.
    """

    shapes: _Floats
    grain: _Floats
    is_blank: bool

    @classmethod
    def of(cls, pixels: _Floats, gaps: NDArray[np.bool_], noise: UnitNoise) -> "Appearance":
        even = noise.stabilise(middle_of(pixels, _COMPARED_SIDE))
        smooth = gaussian_filter(even, 1.5, truncate=2)
        grain = finest_detail(even)
        if gaps.any():
            # What fills a gap has seams, which every plane shares.
            grain *= ~over_squares(np.logical_or, middle_of(gaps, _COMPARED_SIDE), 7)
        limit = 3 * grain.std()
        return cls(smooth - smooth.mean(), grain.clip(-limit, limit), not np.ptp(even))

    @property
    def max_shifts(self) -> list[int]:
        return [min(_MAX_SHIFT, size // 4) for size in self.shapes.shape]

    @property
    def padded_shape(self) -> list[int]:
        sizes = np.add(self.shapes.shape, self.max_shifts).tolist()
        return [fft.next_fast_len(size, True) for size in sizes]

    @computed_once
    def slopes(self) -> Slopes:
        both = np.gradient(self.shapes)
        total = sum(np.square(slope).sum(dtype=np.float64) for slope in both)
        spectra = [fft.rfft2(slope, self.padded_shape) for slope in both]
        return Slopes(float(total - SLOPE_NOISE * self.shapes.size), spectra)


@dataclass(frozen=True)
class Examination:
    """The findings on a plane that take long to make and little room to keep."""

    flaws: Flaws
    model: NoiseModel


@dataclass(frozen=True, eq=False)
class NormalisedPlane:
    """Raw pixels with their noise model. The work is done on first use, and then kept."""

    raw: NDArray[Any]
    noise: PlaneNoise
    examined: Examination | None = None

    @computed_once
    def readout(self) -> Readout:
        return Readout(self.raw, self.noise, self.examined.flaws if self.examined else None)

    @computed_once
    def model(self) -> NoiseModel:
        return self.examined.model if self.examined else self.readout.own_model()

    @computed_once
    def pixels(self) -> _Floats:
        """On the detector's grid, in normalised units, with white noise and no gaps."""
        return self.readout.whitened(self.model)

    @computed_once
    def appearance(self) -> Appearance:
        return Appearance.of(
            self.pixels, np.isnan(self.readout.values), self.model.whitened().normalised()
        )

    def examination(self) -> Examination:
        return Examination(self.readout.flaws(), self.model)


# The planes beside one, each with the step to it.
Adjacent = Sequence[tuple[Step, NormalisedPlane]]


class PlaneReader:
    """Reads planes with the ``2 × reach`` nearest along T and Z, and keeps those needed again."""

    def __init__(
        self,
        stack: Stack,
        reach: int,
        examined: Callable[[PlaneIndex], Examination | None] | None = None,
    ) -> None:
        self._stack, self._reach, self._examined = stack, reach, examined
        # In the stack's own order, this many planes come between one and the next along T or Z.
        others = [pair for pair in zip(stack.axes, stack.shape, strict=True) if pair[0] not in "YX"]
        along = [n for n, (axis, size) in enumerate(others) if axis in "TZ" and size > 1]
        stride = math.prod(size for _, size in others[along[0] + 1 :]) if along and reach else 1
        pixels = math.prod(stack.plane_shape)
        plane_bytes = pixels * (stack.data.dtype.itemsize + 14) + 18 * min(
            pixels, _COMPARED_SIDE**2
        )
        # A colour picture's planes are always kept, as the preview asks for them tile by tile.
        affordable = _CACHE_BYTES // plane_bytes // (2 * reach + 1)
        capacity = (2 * reach + 1) * max(min(stride, affordable), stack.length("S"))
        self._planes = RecentlyUsed[tuple[int, ...], NormalisedPlane](capacity)

    def read(self, index: PlaneIndex, noise: PlaneNoise) -> tuple[NormalisedPlane, Adjacent]:
        """Return a plane and those beside it. An end plane looks farther in."""
        stack, count = self._stack, 2 * self._reach
        found = []
        for distance, axis, sign in product(range(1, count + 1), "TZ", (-1, 1)):
            if 0 <= (place := stack.position(index, axis) + sign * distance) < stack.length(axis):
                n = stack.axes.index(axis)
                found.append(((axis, sign * distance), (*index[:n], place, *index[n + 1 :])))
        own = self._plane(index, noise)
        return own, [(step, self._plane(other, noise)) for step, other in found[:count]]

    def _plane(self, index: PlaneIndex, noise: PlaneNoise) -> NormalisedPlane:
        plane = self._planes.get(position_of(index))
        # Under a gain ramp, each slice sees the others in its own units.
        if plane is None or plane.noise.model != noise.model:
            raw = plane.raw if plane else self._stack.read_plane(index)
            plane = NormalisedPlane(raw, noise, self._examined(index) if self._examined else None)
            self._planes.put(position_of(index), plane)
        return plane
