"""Recognising the raw image of a result by its pixels, as names change and files move."""

import hashlib

import numpy as np

from napari_nlbayes.denoising.filters import cell_sums
from napari_nlbayes.records import is_from_denoising
from napari_nlbayes.stack import Stack, middle_of

_HASHED_SIDE, _COMPARED_SIDE, _BLOCK = 256, 1024, 32
# A block's squared sum over its sum of squares is 1 on average for plain noise. Blocks that hold
# defects are left out by taking a low quantile, which is then 0.15.
_QUANTILE, _MAX_IMBALANCE = 0.3, 0.07


def fingerprints(raw: Stack) -> list[str]:
    """Digest the middle of each channel's first and middle planes. Noise makes that unique."""
    digests = []
    for planes in raw.channels():
        digest = hashlib.sha256()
        for index in (planes[0], planes[len(planes) // 2]):
            middle = middle_of(raw.read_plane(index), _HASHED_SIDE)
            upright = middle if raw.axes.index("Y") < raw.axes.index("X") else middle.T
            digest.update(np.nan_to_num(upright.astype("<f8")).tobytes())
        digests.append(digest.hexdigest()[:16])
    return digests


def is_raw_of(raw: Stack, result: Stack) -> bool:
    if raw.shape != result.shape or is_from_denoising(raw.record):
        return False
    if len(recorded := result.record.get("raw_fingerprints", ())) == len(result.channels()):
        return bool(recorded == fingerprints(Stack.of(raw, result.axes)))
    return _has_the_same_light(raw, result)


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
