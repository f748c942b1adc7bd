"""AVI, MP4, MOV and MKV videos, decoded whole."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.scene import Scene
from napari_nlbayes.io.timing import timing

# Containers may overstate their length by a frame or two.
_TOLERATED_SHORTFALL = 2
# A frame that the end of the file cuts would be decoded with a made-up remainder.
_WHOLE_FRAMES = {"fflags": "+discardcorrupt"}
# Before version 19, which dropped this option, PyAV refuses a title that is not UTF-8.
_ANY_TITLE: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_NO_VIDEO = "it holds no video that can be decoded"
# What FFmpeg puts in an AVI's header when it cannot go back to write the length.
_UNKNOWN_LENGTH = 2**30


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    try:
        container = av.open(str(path.resolve()), options=_WHOLE_FRAMES, **_ANY_TITLE)
    except (av.InvalidDataError, av.EOFError) as error:
        raise InputError(_NO_VIDEO) from error
    with container:
        if not container.streams.video:
            raise InputError(_NO_VIDEO)
        stream = container.streams.video[0]
        frames, times, end = _decode(container, stream)
        if not frames:
            raise InputError(_NO_VIDEO)
        rate = stream.average_rate or stream.guessed_rate
        stated = float(1 / rate) if rate else None
        step = float(np.median(np.diff(times))) if len(times) > 1 else stated or 0
        # By time, as trimming and dropped frames leave fewer frames than the header counts.
        lacking = round(
            (_promised_end(container, stream) - max(end, times[-1] + step)) / (step or 1)
        )
    if lacking > _TOLERATED_SHORTFALL:
        promised = len(frames) + lacking
        raise InputError(f"it is cut short, with {len(frames)} of its {promised} frames")
    pixels = np.stack(np.broadcast_arrays(*frames))
    data, axes = (pixels[..., 0], "TYX") if pixels.shape[-1] == 1 else (pixels, "TYXS")
    timed = timing(times if len(times) == len(frames) else (), stated)
    timed["interval"] = timed["interval"] or step or None
    notes = (f"{path.name} lacks {lacking} of the frames that it lists.",) if lacking > 0 else ()
    return [Scene.of(data, axes, notes=notes, **timed)]


def _decode(container: Any, stream: Any) -> tuple[list[NDArray[Any]], list[float], float]:
    """Return the frames up to the first that is damaged, their times, and when the last ends."""
    frames, ticks, end = list[NDArray[Any]](), [], 0
    with suppress(av.InvalidDataError, av.DecoderNotFoundError):
        for packet in container.demux(stream):
            decoded = packet.decode()
            if any(frame.is_corrupt for frame in decoded):
                break
            frames += map(_pixels, decoded)
            # An AVI stores only the order of decoding.
            is_avi = container.format.name == "avi"
            tick = packet.dts if is_avi or packet.pts is None else packet.pts
            if tick is not None and not packet.is_discard:
                ticks.append(tick)
                end = max(end, tick + (packet.duration or 0))
    unit = float(stream.time_base)
    return frames, [tick * unit for tick in sorted(ticks)] or [0], end * unit


def _promised_end(container: Any, stream: Any) -> float:
    """Return the second at which the header says that the pictures end; sound may last longer."""
    if container.format.name == "avi":
        return float(stream.frames % _UNKNOWN_LENGTH * stream.time_base)
    if stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    if stated := stream.metadata.get("DURATION"):
        return float(pd.Timedelta(stated).total_seconds())
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


def _pixels(frame: av.VideoFrame) -> NDArray[Any]:
    """Return a frame upright and at its full depth, with one sample if it is grey."""
    if frame.format.components[0].bits <= 8:
        rgb = frame.to_ndarray(format="bgr24", interpolation="BICUBIC")[..., ::-1]
    elif frame.format.name.startswith("gray") and frame.format.components[0].bits <= 16:
        # As stored: a conversion would stretch 12 bits over 16.
        order = ">" if frame.format.is_big_endian else "<"
        rows = np.frombuffer(bytes(frame.planes[0]), f"{order}u2").reshape(frame.height, -1)
        rgb = rows[:, : frame.width, None].astype(np.uint16)
    else:
        rgb = frame.to_ndarray(format="rgb48le", interpolation="BICUBIC")
    rgb = np.rot90(rgb, round(frame.rotation / 90))
    return rgb[..., :1].copy() if (rgb == rgb[..., :1]).all() else rgb
