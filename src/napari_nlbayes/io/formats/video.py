"""AVI and MP4 videos, decoded whole as 8-bit frames."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.scene import Scene

# Containers may overstate their length by a frame or two.
_TOLERATED_SHORTFALL = 2
# A frame that the end of the file cuts would be decoded with a made-up remainder.
_WHOLE_FRAMES = {"fflags": "+discardcorrupt"}
# Before version 19, which dropped this option, PyAV refuses a title that is not UTF-8.
_ANY_TITLE: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_NO_VIDEO = "it holds no video that can be decoded"


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    try:
        container = av.open(str(path.resolve()), options=_WHOLE_FRAMES, **_ANY_TITLE)
    except (av.InvalidDataError, av.EOFError) as error:
        raise InputError(_NO_VIDEO) from error
    with container:
        if not container.streams.video:
            raise InputError(_NO_VIDEO)
        stream = container.streams.video[0]
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        promised = stream.frames or round(rate * (container.duration or 0) / av.time_base)
        frames = list(_frames(container.decode(stream)))
    if not frames:
        raise InputError(_NO_VIDEO)
    if len(frames) < promised - _TOLERATED_SHORTFALL:
        raise InputError(f"it is cut short, with {len(frames)} of its {promised} frames")
    pixels = np.stack(np.broadcast_arrays(*frames))
    data, axes = (pixels[..., 0], "TYX") if pixels.shape[-1] == 1 else (pixels, "TYXS")
    return [Scene.of(data, axes, interval=1 / rate if rate > 0 else None)]


def _frames(decoded: Iterator[av.VideoFrame]) -> Iterator[NDArray[Any]]:
    """Yield upright frames up to the first that is damaged, the grey ones with one sample."""
    with suppress(av.InvalidDataError, av.DecoderNotFoundError):
        for frame in decoded:
            rgb = frame.to_ndarray(format="bgr24", interpolation="BICUBIC")[..., ::-1]
            rgb = np.rot90(rgb, round(frame.rotation / 90))
            yield rgb[..., :1].copy() if (rgb == rgb[..., :1]).all() else rgb
