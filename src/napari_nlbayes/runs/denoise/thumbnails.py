"""Small pictures of a channel before and after denoising."""

import math
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.stack import Stack

_SIDE, _QUALITY = 200, 92
_SHOWN = (0.001, 0.999)


def thumbnails(raw: Stack, result: Stack, channel: int) -> tuple[bytes, bytes]:
    """Return two JPEGs of the middle plane, with the same contrast.

    Pixels are skipped and not averaged, which would make the raw image look cleaner than it is.
    """
    planes = raw.channels()[channel]
    step = math.ceil(max(raw.plane_shape) / _SIDE)
    before, after = (
        own.read_plane(planes[len(planes) // 2])[::step, ::step].astype(np.float64)
        for own in (raw, result)
    )
    finite = before[np.isfinite(before)]
    low, high = np.quantile(finite, _SHOWN) if finite.size else (0, 1)

    def encoded(plane: NDArray[Any]) -> bytes:
        grey = np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1) * 255
        return bytes(imagecodecs.jpeg8_encode(grey.round().astype(np.uint8), _QUALITY))

    return encoded(before), encoded(after)
