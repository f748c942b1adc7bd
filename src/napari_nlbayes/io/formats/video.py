"""AVI and MP4 videos, decoded whole as 8-bit frames."""

from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.scene import Scene

# Containers may overstate their length by a frame or two.
_TOLERATED_SHORTFALL = 2


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    video = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    try:
        promised, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        frames = []
        while (bgr := video.read()[1]) is not None:
            is_grey = (bgr == bgr[..., :1]).all()
            frames.append(bgr[..., :1].copy() if is_grey else bgr[..., ::-1])
    finally:
        video.release()
    if not frames:
        raise InputError("it holds no video that can be decoded")
    if len(frames) < promised - _TOLERATED_SHORTFALL:
        raise InputError(f"it is cut short, with {len(frames)} of its {promised:.0f} frames")
    pixels = np.stack(np.broadcast_arrays(*frames))
    data, axes = (pixels[..., 0], "TYX") if pixels.shape[-1] == 1 else (pixels, "TYXS")
    return [Scene.of(data, axes, interval=1 / rate if rate > 0 else None)]
