"""An image as its file describes it, and the stacks that it becomes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.lazy import BlockReader
from napari_nlbayes.stack import Stack, guess_axes

MAX_PLANE = 2**30
MAX_PLANES = 2**24
CUT_SHORT = "it is cut short, so some planes are missing"

# Letters for the axes that a `Stack` lacks.
POSITION, WAVELENGTH, DETECTOR, UNLABELLED = "P", "W", "D", "?"
_CHANNEL_LIKE = "C" + WAVELENGTH + DETECTOR

# Names the axes that a file leaves unlabelled; called as `guess_axes` is.
AxesGuess = Callable[..., str]


@dataclass(frozen=True)
class Scene:
    """What a format's module tells about one image, before any pixel is read.

    Attributes
    ----------
    axes
        A `Stack`'s letters and the four above. The plane is Y and X, unless `plane` differs.
    split, read
        `read` takes an index along the first `split` axes, and returns the rest.
    sizes, interval
        Micrometres by axis letter, and seconds. None stands for unknown.
    names, colours
        One for each entry of the C axis. Lists that are incomplete are dropped.
    plane
        The axes that were scanned first, such as "ZX".
    description
        What this package stored in a file that it wrote.
    companions
        The other files that hold its pixels.
    """

    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    split: int
    read: BlockReader
    sizes: Mapping[str, float | None] = field(default_factory=dict)
    interval: float | None = None
    names: Sequence[str | None] = ()
    colours: Sequence[str | None] = ()
    name: str = ""
    plane: str = "YX"
    wavelengths: Sequence[float] = ()
    description: Mapping[str, Any] = field(default_factory=dict)
    companions: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        sizes = dict(zip(self.axes, self.shape, strict=True))
        rows, columns = (sizes.get(axis, 1) for axis in self.plane)
        check_size(rows, columns, math.prod(self.shape))

    @classmethod
    def of(cls, pixels: NDArray[Any], axes: str, **known: Any) -> "Scene":
        """Describe pixels that are already in memory."""
        return cls(axes, pixels.shape, pixels.dtype, 0, lambda _: pixels, **known)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stacks(self, data: Any, guess: AxesGuess = guess_axes) -> list[Stack]:
        """Give the scene's pixels, loaded or lazy, a stack's axes: one stack a position."""
        pairs = list(zip(self.axes, self.shape, strict=True))
        kept = [(axis, size) for axis, size in pairs if _is_kept(axis, size, self.plane)]
        choices = [
            [slice(None)] if _is_kept(axis, size, self.plane) else range(size)
            for axis, size in pairs
        ]
        indices = list(product(*choices))
        stacks = []
        for number, index in enumerate(indices, 1):
            position = f"position {number}" if len(indices) > 1 else ""
            part = data[index] if len(kept) < len(pairs) else data
            letters = "".join(axis for axis, _ in kept)
            stacks.append(self._stack(part, letters, f"{self.name} {position}".strip(), guess))
        return stacks

    def _stack(self, data: Any, axes: str, name: str, guess: AxesGuess) -> Stack:
        # A scan of X against Z or T takes the place of Y, and Y that of the axis displaced.
        swap = str.maketrans(self.plane[0] + "Y", "Y" + self.plane[0])
        axes = axes.translate(swap)
        names, colours = self._channels(axes, data.shape)
        data, axes = _merge_channels(data, axes)
        axes = _name_unlabelled(axes, guess(data.shape, rgb=axes.endswith("S")))
        sizes = {axis.translate(swap): size for axis, size in self.sizes.items()}
        return Stack(
            data,
            axes,
            {axis: size for axis in "ZYX" if axis in axes and (size := sizes.get(axis))},
            names,
            name,
            self.interval if "T" in axes else None,
            colours,
        )

    def _channels(
        self, axes: str, shape: tuple[int, ...]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Name and colour every combination of channel, wavelength and detector."""
        counts = [(a, n) for a, n in zip(axes, shape, strict=True) if a in _CHANNEL_LIKE]
        channels = dict(counts).get("C", 1)
        own_names = self.names if len(self.names) == channels else [None] * channels
        has_colours = len(self.colours) == channels and all(self.colours)
        names, colours = [], []
        for index in np.ndindex(*(count for _, count in counts)):
            places = list(zip((axis for axis, _ in counts), index, strict=True))
            channel = dict(places).get("C", 0)
            words = [self._place_name(*place) for place in places if place[0] != "C"]
            fallback = f"channel {channel + 1}" if channels > 1 else ""
            names.append(" ".join([own_names[channel] or fallback, *words]).strip())
            colours += [str(self.colours[channel])] if has_colours else []
        is_named = any(own_names) or any(axis != "C" for axis, _ in counts)
        return tuple(names) if is_named else (), tuple(colours)

    def _place_name(self, axis: str, index: int) -> str:
        if axis == WAVELENGTH and index < len(self.wavelengths):
            return f"{self.wavelengths[index]:.4g} nm"
        return f"{'wavelength' if axis == WAVELENGTH else 'detector'} {index + 1}"


def check_size(rows: int, columns: int, pixels: int) -> None:
    """Refuse what a header claims, before anything of that size is made."""
    if rows * columns > MAX_PLANE:
        raise InputError(
            f"its header claims planes of {rows:,}×{columns:,} pixels, "
            f"over the limit of {MAX_PLANE:,} pixels per plane"
        )
    if pixels > MAX_PLANES * rows * columns:
        raise InputError(f"its header claims more planes than the limit of {MAX_PLANES:,}")


def _is_kept(axis: str, size: int, plane: str) -> bool:
    return axis in plane or (size > 1 and axis != POSITION)


def _merge_channels(data: Any, axes: str) -> tuple[Any, str]:
    merged = [number for number, axis in enumerate(axes) if axis in _CHANNEL_LIKE]
    if not merged:
        return data, axes
    first = merged[0]
    if len(merged) > 1:
        data = np.moveaxis(data, merged, range(first, first + len(merged)))
        data = data.reshape(*data.shape[:first], -1, *data.shape[first + len(merged) :])
    return data, axes[:first] + "C" + "".join(a for a in axes[first:] if a not in _CHANNEL_LIKE)


def _name_unlabelled(axes: str, guesses: str) -> str:
    letters = ""
    for axis, guess in zip(axes, guesses, strict=True):
        letters += axis if axis != UNLABELLED else "N" if guess in axes + letters else guess
    return letters
