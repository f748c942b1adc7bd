"""Recognising the raw image of a result by its pixels, as names change and files move."""

import hashlib
import math

import numpy as np

from napari_nlbayes.core.records import is_from_denoising, looks_denoised
from napari_nlbayes.denoising.filters import cell_sums
from napari_nlbayes.stack import Stack, middle_of

_HASHED_SIDE, _COMPARED_SIDE, _BLOCK = 256, 1024, 32
# A block's squared sum over its sum of squares is 1 on average for plain noise. Blocks that hold
# defects are left out by taking a low quantile, which is then 0.15.
_QUANTILE, _MAX_IMBALANCE = 0.3, 0.07


def fingerprints(raw: Stack) -> list[str]:
    """Digest a grid of pixels in three planes of each channel. Their noise makes that unique."""
    digests, step = [], math.ceil(max(raw.plane_shape) / _HASHED_SIDE)
    for planes in raw.channels():
        digest = hashlib.sha256()
        for number in sorted({0, len(planes) // 2, len(planes) - 1}):
            grid = raw.read_plane(planes[number])[::step, ::step]
            upright = grid if raw.axes.index("Y") < raw.axes.index("X") else grid.T
            digest.update(np.nan_to_num(upright.astype("<f8")).tobytes())
        digests.append(digest.hexdigest()[:16])
    return digests


def is_raw_of(raw: Stack, result: Stack) -> bool:
    if raw.shape != result.shape or is_from_denoising(raw.record):
        return False
    if len(recorded := result.record.get("raw_fingerprints", ())) == len(result.channels()):
        return bool(recorded == fingerprints(Stack.of(raw, result.axes)))
    return not looks_denoised(raw.record, raw.name) and _has_the_same_light(raw, result)


def _has_the_same_light(raw: Stack, result: Stack) -> bool:
    """Serve results that were saved without fingerprints.

    Denoising keeps the light of each area, with that exposure's noise in it. The difference from
    the true raw image therefore cancels over a block, and that from another exposure does not.
    """
    planes = list(result.planes())
    middle = len(planes) // 2
    for index in planes[middle:] + planes[:middle]:
        first, second = (middle_of(own.read_plane(index), _COMPARED_SIDE) for own in (raw, result))
        with np.errstate(invalid="ignore", over="ignore"):
            residual = np.subtract(first, second, dtype=np.float64)
        residual[~np.isfinite(residual)] = 0
        sums, powers = (cell_sums(own, _BLOCK) for own in (residual, residual**2))
        # A blank plane is left as it is, and tells nothing.
        if (changed := powers > 0).any():
            imbalance = np.quantile(sums[changed] ** 2 / powers[changed], _QUANTILE)
            return bool(imbalance < _MAX_IMBALANCE)
    return True
