"""How the kernels are compiled: on first use, with a cache on disk.

Kernels release the GIL and run on our own threads: numba's ``parallel=True`` aborts the process
on some installs when two threads enter it.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from napari_nlbayes.jobs import COMPILING

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _CompileWatcher(event.Listener):
    def on_start(self, started: object) -> None:
        COMPILING.append(started)

    def on_end(self, ended: object) -> None:
        COMPILING.pop()


event.register("numba:compile", _CompileWatcher())  # type: ignore[no-untyped-call]


def kernel(function: _Function) -> _Function:
    return _compile(function, {"contract", "reassoc", "nsz"})


def short_loop_kernel(function: _Function) -> _Function:
    """Keep sums in order, so that a loop over a few neighbours is not slowed by vectorising."""
    return _compile(function, {"contract", "nsz"})


def _compile(function: _Function, fastmath: set[str]) -> _Function:
    compile_ = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath=fastmath)
    return cast(_Function, compile_(function))
