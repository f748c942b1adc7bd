"""Non-local search for similar patches, in plain torch.

Patches are compared by their rings alone. Comparing the noisy patches themselves would pick
neighbours that share the patch's noise, which a network then learns to put back.

Distances are sums of integers, so every device and tiling picks the same neighbours, and the
patch's own pixels cancel exactly when the inner box is taken from the outer one.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import minimum_filter
from torch import Tensor

from napari_nlbayes.denoising.patches.geometry import Geometry, flatten
from napari_nlbayes.denoising.patches.window import Window

# A candidate's key is its distance as a float32, whose low bits are replaced by its number.
NUMBER_MASK = 0xFFF
NO_CANDIDATE = np.iinfo(np.int32).max
# In guide units. It keeps the largest box's sum inside int32.
LARGEST_DIFFERENCE = 1023
_STEPS_AN_SD = 16
_CANDIDATES_AT_ONCE = 32


@dataclass(frozen=True)
class Search:
    """What to compare for the patches of one window.

    Attributes
    ----------
    guide
        The window averaged 3×3 and scaled to even noise, in whole steps.
    barred
        `NO_CANDIDATE` where a patch and its ring hold mirrored or missing pixels, else 0.
    inner, outer
        The guide is compared farther than `inner` from a centre, up to `outer`. Both keep one
        pixel inside the ring, because the averaging reaches that far.
    """

    guide: NDArray[np.int32]
    barred: NDArray[np.int32]
    inner: int
    outer: int

    @classmethod
    def of(cls, window: Window, geometry: Geometry) -> "Search":
        padded = np.pad(window.pixels.astype(np.float64), 1, mode="edge")
        rows = padded[:-2] + padded[1:-1] + padded[2:]
        smooth = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9
        even = window.noise.stabilise(smooth)
        guide = np.rint(even * _STEPS_AN_SD).clip(-(2**29), 2**29).astype(np.int32)
        whole = minimum_filter(window.measured, 2 * geometry.extent + 1)
        barred = np.where(whole, 0, NO_CANDIDATE).astype(np.int32)
        return cls(guide, barred, geometry.hole + 1, geometry.extent - 1)


def find_neighbours(window: Window, geometry: Geometry, device: torch.device) -> Tensor:
    """Return the flat step from each patch centre to its neighbours, the most similar first.

    The shape is (patches, neighbours). A step of 0 means that no candidate was left.
    """
    height, width = window.tile_shape
    best = torch.full(
        (geometry.neighbours, height, width), NO_CANDIDATE, dtype=torch.int32, device=device
    )
    if not geometry.neighbours:
        return best.flatten(1).T.long()
    search = Search.of(window, geometry)
    guide, barred = (torch.from_numpy(array).to(device) for array in (search.guide, search.barred))

    def shifted(array: Tensor, offset: list[int], border: int) -> Tensor:
        top, left = (window.margin + step - border for step in offset)
        return array[top : top + height + 2 * border, left : left + width + 2 * border]

    offsets = geometry.search_offsets()
    for first in range(0, len(offsets), _CANDIDATES_AT_ONCE):
        batch = offsets[first : first + _CANDIDATES_AT_ONCE].tolist()
        candidates = torch.stack([shifted(guide, offset, search.outer) for offset in batch])
        difference = (candidates - shifted(guide, [0, 0], search.outer)).abs()
        squares = difference.clamp(max=LARGEST_DIFFERENCE).square()
        band = search.outer - search.inner
        distance = _box_sum(squares, search.outer) - _box_sum(
            squares[:, band:-band, band:-band], search.inner
        )
        numbers = torch.arange(first, first + len(batch), dtype=torch.int32, device=device)
        keys = distance.float().view(torch.int32) & ~NUMBER_MASK | numbers[:, None, None]
        keys |= torch.stack([shifted(barred, offset, 0) for offset in batch])
        best = torch.cat([best, keys]).topk(geometry.neighbours, dim=0, largest=False).values
    steps = torch.from_numpy(steps_by_number(window, geometry)).to(device)
    return steps[(best & NUMBER_MASK).long()].flatten(1).T.long()


def steps_by_number(window: Window, geometry: Geometry) -> NDArray[np.int32]:
    """Return the flat step to each numbered candidate; `NO_CANDIDATE`'s number gives 0."""
    offsets = geometry.search_offsets()
    steps = np.zeros(NUMBER_MASK + 1, np.int32)
    steps[: len(offsets)] = flatten(offsets, window.pixels.shape[1])
    return steps


def _box_sum(values: Tensor, half: int) -> Tensor:
    for axis in (1, 2):
        values = values.unfold(axis, 2 * half + 1, 1).sum(-1, dtype=torch.int32)
    return values
