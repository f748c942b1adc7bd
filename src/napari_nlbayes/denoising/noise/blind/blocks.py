"""Small overlapping blocks of pixels, in which the noise is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

from napari_nlbayes.denoising.noise.missing import bridge
from napari_nlbayes.errors import InputError

_Floats = NDArray[np.float64]

BLOCK = 8
MAX_BLOCKS = 40_000
# With a larger share of clipped pixels, the correction rests too much on Gaussian tails.
MAX_CLIPPING = 0.3


COSINES = fft.dct(np.eye(BLOCK), norm="ortho", axis=0).T
# The frequencies of a block's coefficients, and those that hold its coarsest detail.
VERTICAL, HORIZONTAL = np.indices((BLOCK, BLOCK))
COARSE = (VERTICAL + HORIZONTAL > 0) & (VERTICAL + HORIZONTAL <= 2)


class NoNoiseError(InputError):
    """The pixels hold no noise that can be measured."""


@dataclass(frozen=True)
class Blocks:
    """Blocks that are not constant or saturated, scaled so that the pixels span 0 to 1.

    Attributes
    ----------
    detail
        (blocks, 8, 8) whose fine detail is noise: the pixels, or a difference between frames.
    level
        The brightness of each of those pixels.
    low, high
        The share of each block that is piled up at the lowest and the highest value.
    clipped
        Those two shares of all pixels.
    white_floor
        The most variance that may be white whatever was done to the rest: that of rounding to
        whole grey levels or, among several planes, that of one which was not shifted.
    """

    detail: _Floats
    level: _Floats
    low: _Floats
    high: _Floats
    lowest: float
    span: float
    clipped: tuple[float, float]
    white_floor: float

    def pixel_variance(self) -> float:
        """Return the variance of a frame. The mean of a pair has only half of its noise."""
        if np.array_equal(self.detail, self.level):
            return float(self.level.var())
        return float(self.level.var() + self.detail.var(axis=(1, 2)).mean() / 2)

    def where(self, chosen: NDArray[Any]) -> "Blocks":
        if chosen.dtype == bool and chosen.all():
            return self
        names = "detail", "level", "low", "high"
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    @classmethod
    def of(cls, groups: Sequence[Sequence[NDArray[Any]]], max_blocks: int = MAX_BLOCKS) -> "Blocks":
        """Cut up single planes, or else pairs of frames of one scene. NaN is missing."""
        cut = [_cut(group, max_blocks // len(groups)) for group in groups]
        pixels, gaps = (np.concatenate(parts, axis=-1) for parts in zip(*cut, strict=True))
        least, most = pixels.min(axis=(1, 2)), pixels.max(axis=(1, 2))
        gaps = np.where(
            (np.isfinite(least) & np.isfinite(most)).all(axis=0), gaps.sum(axis=0), np.inf
        )
        if not np.isfinite(gaps).any():
            raise NoNoiseError("Too few pixels are neither NaN nor a fill to measure the noise.")
        # Bridged gaps hide a little noise, so they are let in only if most blocks have some.
        if not (whole := gaps <= np.quantile(gaps[np.isfinite(gaps)], 0.2)).all():
            pixels, least, most = (own.compress(whole, axis=-1) for own in (pixels, least, most))
        lowest, highest = float(least.min()), float(most.max())
        low, high = _piled_up(pixels, least), _piled_up(-pixels, -most)
        usable = _vary((most.astype(np.float64) - least).min(axis=0)) & (high <= MAX_CLIPPING)
        usable &= ~(_repeat(pixels) | _repeat(pixels.swapaxes(1, 2)))
        if not usable.any():
            raise NoNoiseError("The image is constant in its areas, so it has no noise to remove.")
        # A range of 0 to 1 keeps the sums accurate whatever the units are.
        span = highest - lowest
        scaled = np.moveaxis(pixels, -1, 1)[:, usable].astype(np.float64, order="C")
        scaled -= lowest
        scaled /= span
        detail = level = scaled[0]
        if len(scaled) == 2:
            level, detail = scaled.mean(axis=0), (scaled[0] - scaled[1]) / 2**0.5
            detail += (level - detail).mean(axis=(1, 2), keepdims=True)
        step = np.diff(np.unique(scaled[0, :: len(level) // 200 + 1])).min()
        clipped = float(low.mean()), float(high.mean())
        floor = step**2 / 12 if sum(map(len, groups)) == 1 else 1.0
        return cls(detail, level, low[usable], high[usable], lowest, span, clipped, floor)


def energies(blocks: _Floats, basis: _Floats) -> _Floats:
    """Return the squares of each block's coefficients in a basis that is the same on both axes."""
    coefficients = basis.T @ (blocks.reshape(-1, BLOCK) @ basis).reshape(blocks.shape)
    return np.square(coefficients, out=coefficients)


def band_means(energy: _Floats, band: NDArray[Any]) -> _Floats:
    """Return each block's mean over a band of its coefficients, given as a mask or weights."""
    means: _Floats = np.einsum("nij,ij->n", energy, band / band.sum())
    return means


def stable_order(values: _Floats) -> NDArray[np.intp]:
    """Sort so that rounding, which depends on the image's units, does not break ties."""
    return np.argsort(np.round(values / (values.max() or 1) * 999_983), kind="stable")


def _cut(planes: Sequence[NDArray[Any]], max_blocks: int) -> tuple[_Floats, NDArray[Any]]:
    """Return (planes, 8, 8, blocks), and the number of pixels that were bridged in each block.

    With the blocks innermost, sums over each of them are quick.
    """
    if min(shape := planes[0].shape) < BLOCK:
        raise InputError(
            f"Planes of {shape[0]}×{shape[1]} pixels are too small to measure the "
            f"noise, which takes {BLOCK}×{BLOCK}; check the axes, or enter the noise yourself."
        )
    gaps = [np.isnan(plane) for plane in planes]
    measured = planes[0].size - np.count_nonzero(gaps[0])
    stride = max(BLOCK // 2, int(np.ceil(np.sqrt(measured / max_blocks))))

    def windows(plane: NDArray[Any]) -> NDArray[Any]:
        squares = sliding_window_view(plane, (BLOCK, BLOCK))[::stride, ::stride]
        return squares.transpose(2, 3, 0, 1).reshape(BLOCK, BLOCK, -1)

    pixels = np.stack([windows(bridge(plane)) for plane in planes])
    pixels = pixels.astype(np.result_type(pixels.dtype, np.float32), copy=False)
    if not any(own.any() for own in gaps):
        return pixels, np.zeros((len(planes), pixels.shape[-1]), int)
    counts = np.stack([windows(own).sum(axis=(0, 1), dtype=np.uint8) for own in gaps]).astype(int)
    wanted = counts.max(axis=0) < BLOCK**2 // 2
    return pixels.compress(wanted, axis=-1), counts[:, wanted]


def _repeat(pixels: _Floats) -> NDArray[np.bool_]:
    """Mark the blocks that end in three copies of a row, as where a plane's edge was extended."""
    repeats = np.zeros(pixels.shape[-1], bool)
    for end in (pixels[:, :3], pixels[:, -3:]):
        are_copies = (end[:, 1:] == end[:, :1]).all(axis=(1, 2))
        varies = (end[:, 0, 1:] != end[:, 0, :-1]).sum(axis=1) > BLOCK // 2
        repeats |= (are_copies & varies).any(axis=0)
    return repeats


def _vary(ranges: _Floats) -> NDArray[np.bool_]:
    """Mark the blocks that hold more than the ringing of photons that were interpolated afar."""
    if not ranges.any():
        return ranges > 0
    # Ringing fades over decades, whereas read noise, a grey level or a photon sets a floor.
    faintest, typical = np.quantile(ranges[ranges > 0], [0.02, 0.6])
    is_ringing = typical > 100 * faintest and ranges[ranges > 0].min() < faintest / 1.1
    varies: NDArray[np.bool_] = ranges > (0.05 * typical if is_ringing else 0)
    return varies


def _piled_up(pixels: _Floats, least: _Floats) -> _Floats:
    """Return each block's share at the lowest value, if too many are to be the noise's tail.

    `least` holds the lowest value of each block in each plane.
    """
    lowest = least.min()
    counts = (pixels == lowest).sum(axis=(0, 1, 2), dtype=np.uint8)
    # Blocks overlap, so one pixel is counted up to four times.
    if counts.sum() <= 16:
        return np.zeros(len(counts))
    next_lowest = np.where(pixels == lowest, np.inf, pixels).min()
    is_piled_up = counts.sum() > np.count_nonzero(pixels == next_lowest)
    shares: _Floats = counts * is_piled_up / pixels[..., 0].size
    return shares
