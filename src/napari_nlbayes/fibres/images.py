"""Frames, flat fields and dark frames as (rows, columns, channels) pictures."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.stack import PlaneIndex, Stack

Picture = NDArray[np.float32]


class Frames:
    """A stack read one frame at a time. Any one axis of T, Z or N counts as time."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        long = [
            (n, a)
            for n, (a, size) in enumerate(zip(stack.axes, stack.shape, strict=True))
            if size > 1
        ]
        time, colour = ([n for n, axis in long if axis in letters] for letters in ("TZN", "CS"))
        if len(time) > 1 or len(colour) > 1:
            raise ValueError(
                f"Fibre frames can have one time axis and one colour axis, not {stack.axes!r}."
            )
        self.time_axis = time[0] if time else None
        by_frame: dict[object, list[PlaneIndex]] = {}
        for index in stack.planes():
            if not stack.is_alpha(index):
                by_frame.setdefault(index[time[0]] if time else 0, []).append(index)
        self._planes = list(by_frame.values())

    def __len__(self) -> int:
        return len(self._planes)

    def read(self, frame: int) -> Picture:
        planes = [self.stack.read_plane(index) for index in self._planes[frame]]
        return np.stack(planes, axis=-1, dtype=np.float32)

    def mean(self, most: int = 64) -> Picture:
        """Average up to `most` frames, spread over the stack."""
        chosen = range(0, len(self), math.ceil(len(self) / most))
        total = self.read(0)
        for frame in chosen[1:]:
            total += self.read(frame)
        return total / np.float32(len(chosen))

    def blank(self) -> NDArray[np.float32]:
        """Return an array like the stack, with its alpha if it has one."""
        image = np.zeros(self.stack.shape, np.float32)
        for index in filter(self.stack.is_alpha, self.stack.planes()):
            image[index] = self.stack.read_plane(index)
        return image

    def write(self, image: NDArray[np.float32], frame: int, picture: Picture) -> None:
        for channel, index in enumerate(self._planes[frame]):
            image[index] = picture[..., channel]


def as_picture(image: Any, role: str) -> Picture:
    """Average a grey or colour image, or a stack of them, into one picture."""
    try:
        if not isinstance(image, Stack):
            shape = np.shape(image)
            image = Stack.of(image, camera_axes(shape, rgb=len(shape) > 2 and shape[-1] in (3, 4)))
        return Frames(image).mean()
    except ValueError as error:
        raise ValueError(f"The {role} cannot be used: {error}") from error


def camera_axes(shape: tuple[int, ...], *, rgb: bool) -> str:
    """Guess the axes of a camera's frames, where a short first axis is time and not colour."""
    if not rgb and len(shape) > 2 and shape[-1] <= 4:
        return camera_axes(shape[:-1], rgb=False) + "C"
    extra = max(len(shape) - rgb - 2, 0)
    return ("TC" + "N" * extra)[:extra] + "YX" + "S" * rgb
