"""Opening one file, whatever its format, with errors that name it."""

import errno
import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.blocks import lazy_array
from napari_nlbayes.core.optional import require
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import format_of
from napari_nlbayes.io.layout import as_described
from napari_nlbayes.io.scene import AxesGuess, Scene
from napari_nlbayes.stack import Stack, guess_axes

LAZY_ABOVE_BYTES = 2**26
_DISK_FAULTS = (errno.EIO, errno.EMFILE, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)


def open_stacks(path: Path, lazy: bool | None, guess: AxesGuess = guess_axes) -> list[Stack]:
    if not path.exists():
        if path.is_symlink():
            raise InputError(f"{path.name} cannot be read: it is a link that leads to no file.")
        raise InputError(f"There is no file at {path}.")
    file = _OpenFile(path.absolute())
    if lazy is None:
        lazy = sum(scene.nbytes for scene in file.scenes) > LAZY_ABOVE_BYTES
    stacks = []
    for number, scene in enumerate(file.scenes):
        data = file.lazy(number) if lazy else file.load(number)
        with _naming(path.name):
            own = [as_described(stack, scene.description) for stack in scene.stacks(data, guess)]
        stacks += [replace(stack, files=(path.resolve(), *scene.companions)) for stack in own]
    if not stacks:
        raise InputError(f"{path.name} cannot be read: none of its planes were acquired.")
    if len(stacks) == 1:
        return [replace(stacks[0], name=path.name)]
    return [
        replace(stack, name=f"{path.name}, {stack.name or f'scene {number}'}")
        for number, stack in enumerate(stacks, 1)
    ]


class _OpenFile:
    """A file that stays open for as long as an array may read from it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        with _naming(path.name), ExitStack() as resources:
            kind = format_of(path)
            if kind.package:
                require(kind.package, "it")
            module = import_module(f"napari_nlbayes.io.formats.{kind.module}")
            self.scenes = [_as_numbers(scene) for scene in module.scenes(path, resources)]
            if not self.scenes:
                raise InputError("it holds no image")
            weakref.finalize(self, resources.pop_all().close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._path, self._path.stat().st_mtime_ns)

    def lazy(self, number: int) -> Any:
        scene = self.scenes[number]
        return lazy_array(scene.shape, scene.dtype, scene.split, partial(self._block, number))

    def load(self, number: int) -> NDArray[Any]:
        scene = self.scenes[number]
        if scene.read_all:
            with self._lock, _naming(self._path.name):
                return scene.read_all().astype(scene.dtype, copy=False)
        data = np.empty(scene.shape, scene.dtype)
        for index in np.ndindex(scene.shape[: scene.split]):
            data[index] = self._block(number, index)
        return data

    def _block(self, number: int, index: tuple[int, ...]) -> NDArray[Any]:
        with self._lock, _naming(self._path.name):
            return self.scenes[number].block(index)


def _as_numbers(scene: Scene) -> Scene:
    if scene.dtype.kind not in "buif":
        raise InputError(f"its pixels are {scene.dtype}, not integers or real numbers")
    dtype = np.dtype(np.uint8) if scene.dtype.kind == "b" else scene.dtype.newbyteorder("=")
    return replace(scene, dtype=dtype)


@lru_cache(8)
def _reopened(path: Path, modified: int) -> _OpenFile:
    """Let a lazy array travel to another process."""
    return _OpenFile(path)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError, ImportError):
        raise
    except Exception as error:  # Decoders raise all kinds of errors on a damaged file.
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, FileNotFoundError) and error.filename:
            cause = f"it needs the file {Path(error.filename).name}, which is not there"
        elif isinstance(error, NotImplementedError):
            cause = f"it is of a kind that is not supported ({cause})"
        elif not (isinstance(error, InputError) and cause.startswith(("it ", "its "))):
            # The fault may be ours rather than the file's.
            logging.getLogger("napari_nlbayes").info("Reading %s failed", name, exc_info=error)
            cause = (
                f"it is cut short, damaged or of an unusual kind ({cause or type(error).__name__})"
            )
        raise InputError(f"{name} cannot be read: {cause}.") from error
