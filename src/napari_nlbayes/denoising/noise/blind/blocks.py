"""Small overlapping blocks of pixels, in which the noise is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from napari_nlbayes.denoising.noise.missing import bridge
from napari_nlbayes.errors import InputError

_Floats = NDArray[np.float64]

BLOCK = 8
MAX_BLOCKS = 40_000
# With a larger share of clipped pixels, the correction rests too much on Gaussian tails.
MAX_CLIPPING = 0.3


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

    def where(self, chosen: NDArray[Any]) -> "Blocks":
        names = "detail", "level", "low", "high"
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    @classmethod
    def of(cls, groups: Sequence[Sequence[NDArray[Any]]], max_blocks: int = MAX_BLOCKS) -> "Blocks":
        """Cut up single planes, or else pairs of frames of one scene. NaN is missing."""
        cut = [_cut(group, max_blocks // len(groups)) for group in groups]
        pixels, gaps = (np.concatenate(parts, axis=1) for parts in zip(*cut, strict=True))
        gaps = np.where(np.isfinite(pixels).all(axis=(0, 2, 3)), gaps.sum(axis=0), np.inf)
        if not np.isfinite(gaps).any():
            raise NoNoiseError("Too few pixels are neither NaN nor a fill to measure the noise.")
        # Bridged gaps hide a little noise, so they are let in only if most blocks have some.
        pixels = pixels[:, gaps <= np.quantile(gaps[np.isfinite(gaps)], 0.2)]
        lowest, highest = float(pixels.min()), float(pixels.max())
        is_low, is_high = _piled_up(pixels, lowest), _piled_up(-pixels, -highest)
        low, high = is_low.mean(axis=(0, 2, 3)), is_high.mean(axis=(0, 2, 3))
        usable = _vary(np.ptp(pixels, axis=(2, 3)).min(axis=0)) & (high <= MAX_CLIPPING)
        usable &= ~(_repeat(pixels) | _repeat(pixels.swapaxes(2, 3)))
        if not usable.any():
            raise NoNoiseError("The image is constant in its areas, so it has no noise to remove.")
        # A range of 0 to 1 keeps the sums accurate whatever the units are.
        span = highest - lowest
        scaled = (pixels[:, usable] - lowest) / span
        level = scaled.mean(axis=0)
        detail = level
        if len(scaled) == 2:
            detail = (scaled[0] - scaled[1]) / 2**0.5
            detail += (level - detail).mean(axis=(1, 2), keepdims=True)
        step = np.diff(np.unique(scaled[0, :: len(level) // 200 + 1])).min()
        clipped = float(low.mean()), float(high.mean())
        floor = step**2 / 12 if sum(map(len, groups)) == 1 else 1.0
        return cls(detail, level, low[usable], high[usable], lowest, span, clipped, floor)


def stable_order(values: _Floats) -> NDArray[np.intp]:
    """Sort so that rounding, which depends on the image's units, does not break ties."""
    return np.argsort(np.round(values / (values.max() or 1) * 999_983), kind="stable")


def _cut(planes: Sequence[NDArray[Any]], max_blocks: int) -> tuple[_Floats, NDArray[Any]]:
    """Return (planes, blocks, 8, 8), and the number of pixels that were bridged in each block."""
    if min(shape := planes[0].shape) < BLOCK:
        raise InputError(
            f"Planes of {shape[0]}×{shape[1]} pixels are too small to measure the "
            f"noise, which takes {BLOCK}×{BLOCK}; check the axes, or enter the noise yourself."
        )
    gaps = [np.isnan(plane) for plane in planes]
    measured = planes[0].size - np.count_nonzero(gaps[0])
    stride = max(BLOCK // 2, int(np.ceil(np.sqrt(measured / max_blocks))))

    def windows(plane: NDArray[Any]) -> NDArray[Any]:
        return sliding_window_view(plane, (BLOCK, BLOCK))[::stride, ::stride]

    counts = np.zeros((len(planes), *windows(gaps[0]).shape[:2]), int)
    if any(own.any() for own in gaps):
        counts = np.stack([windows(own).sum(axis=(2, 3)) for own in gaps])
    wanted = counts.max(axis=0) < BLOCK**2 // 2
    pixels = np.stack([windows(bridge(plane))[wanted] for plane in planes]).astype(np.float64)
    return pixels, counts[:, wanted]


def _repeat(pixels: _Floats) -> NDArray[np.bool_]:
    """Mark the blocks that end in three copies of a row, as where a plane's edge was extended."""
    ends = np.stack([pixels[:, :, :3], pixels[:, :, -3:]])
    are_copies = (ends[..., 1:, :] == ends[..., :1, :]).all(axis=(-2, -1))
    varies = (ends[..., 0, 1:] != ends[..., 0, :-1]).sum(axis=-1) > BLOCK // 2
    repeats: NDArray[np.bool_] = (are_copies & varies).any(axis=(0, 1))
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


def _piled_up(pixels: _Floats, lowest: float) -> NDArray[np.bool_]:
    """Mark the pixels at the lowest value, if they are too many to be the tail of the noise."""
    is_lowest: NDArray[np.bool_] = pixels == lowest
    next_lowest = pixels.min(where=~is_lowest, initial=np.inf)
    # Blocks overlap, so one pixel is counted up to four times.
    return is_lowest & bool(is_lowest.sum() > max((pixels == next_lowest).sum(), 16))
