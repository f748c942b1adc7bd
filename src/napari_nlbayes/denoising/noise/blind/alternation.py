"""Finding rows that alternate in place, and pixels that alternate in colour."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from napari_nlbayes.denoising.noise.interleaving import Interleaving, RowOffset
from napari_nlbayes.denoising.noise.missing import fill_in
from napari_nlbayes.stack import middle_of

_Plane = NDArray[Any]

_MIN_SIDE, _EXAMINED_SIDE = 32, 512
_BANDS, _MIN_SIGNIFICANCE = 16, 6.0
# In pixels. An offset this near to a whole number is taken for it.
_OFFSETS, _NEARLY_WHOLE = np.arange(-12 * 16, 12 * 16 + 1) / 16, 0.15
# The power of a mosaic's pattern over that of the specimen and the noise at lower frequencies.
_MIN_MOSAIC = 30.0


def find_interleaving(planes: Sequence[_Plane]) -> Interleaving | None:
    """Examine some planes of one channel, in which NaN is missing."""
    if min(shape := planes[0].shape) < _MIN_SIDE:
        return None
    middles = [_standardised(middle_of(plane, _EXAMINED_SIDE)) for plane in planes]
    for axis in (0, 1):
        if pixels := _row_offset([plane.swapaxes(0, axis) for plane in middles]):
            # The middle may start at an odd row.
            sign = -1 if max(shape[axis] - _EXAMINED_SIDE, 0) // 2 % 2 else 1
            return Interleaving(shape, RowOffset(sign * pixels, axis))
    return Interleaving(shape) if _is_mosaic(middles) else None


def _standardised(plane: _Plane) -> NDArray[np.float32]:
    plane = fill_in(plane) - np.float64(0)
    plane -= plane.mean()
    return np.asarray(plane / (np.abs(plane).max() or 1), np.float32)


def _row_offset(planes: Sequence[_Plane]) -> float:
    """Compare the step from an even row to an odd one with the step from an odd to an even one.

    A slanted specimen makes both steps alike. An offset δ adds to one and takes from the other, so
    their cross-spectra differ in phase by 2 ω δ.
    """
    pairs = (len(planes[0]) - 1) // 2
    starts = np.unique(np.arange(_BANDS) * pairs // _BANDS)
    omega = 2 * np.pi * fft.rfftfreq(planes[0].shape[1])
    # Higher frequencies hold mostly noise, or a mosaic.
    omega = omega[omega < np.pi / 2]
    steps = np.zeros((2, len(starts), len(omega)), complex)
    for plane in planes:
        waves = fft.rfft(plane * np.hanning(plane.shape[1]).astype(np.float32))[:, : len(omega)]
        crossed = (waves[1:] * waves[:-1].conj())[: 2 * pairs]
        steps += np.add.reduceat(crossed.reshape(pairs, 2, -1), starts).swapaxes(0, 1)
    turns = steps[0] * steps[1].conj() * omega**3
    turns /= np.abs(turns).sum(axis=1, keepdims=True) + 1e-300
    pooled = turns.sum(axis=0)
    agreement = np.einsum("k,kd->d", pooled, np.exp(2j * np.outer(omega, _OFFSETS))).real
    offset = _OFFSETS[agreement.argmax()]
    gains = (turns * (np.exp(2j * omega * offset) - (pooled.sum().real > 0))).real.sum(axis=1)
    if gains.mean() <= _MIN_SIGNIFICANCE * gains.std() / (len(gains) - 1) ** 0.5:
        return 0.0
    return float(round(offset) if abs(offset - round(offset)) < _NEARLY_WHOLE else offset)


def _is_mosaic(planes: Sequence[_Plane]) -> bool:
    """Sites that differ in sensitivity copy the specimen to the highest frequency of an axis."""
    taper = np.outer(*map(np.hanning, planes[0].shape)).astype(np.float32)
    powers = sum(np.abs(fft.rfft2(plane * taper)) ** 2 for plane in planes)
    along_y, along_x = np.abs(fft.fftfreq(len(taper))), fft.rfftfreq(planes[0].shape[1])

    def near(y: float, x: float) -> float:
        rows, columns = np.abs(along_y - y) <= 1 / 32, np.abs(along_x - x) <= 1 / 32
        return float(np.asarray(powers)[rows][:, columns].mean())

    corners = (0, 0.5), (0.5, 0), (0.5, 0.5)
    return any(near(y, x) > _MIN_MOSAIC * near(y * 9 / 16, x * 9 / 16) for y, x in corners)
