"""How the kernels are compiled: on first use, with a cache on disk.

Kernels release the GIL and run on our own threads: numba's ``parallel=True`` aborts the process
on some installs when two threads enter it.
"""

import ast
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KERNELS: list[Any] = []


def kernel(function: _Function) -> _Function:
    return _compile(function, {"contract", "reassoc", "nsz"})


def short_loop_kernel(function: _Function) -> _Function:
    """Keep sums in order, so that a loop over a few neighbours is not slowed by vectorising."""
    return _compile(function, {"contract", "nsz"})


def is_compiling() -> bool:
    """Say whether a kernel was not in the cache and is not ready yet, as on a first run."""
    return any(
        len(each.stats.cache_misses) + len(each.stats.cache_hits) > len(each.overloads)
        for each in _KERNELS
    )


def _compile(function: _Function, fastmath: set[str]) -> _Function:
    import numba

    # numba notices changes to a kernel's own file alone, but names its cache after the kernel.
    function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename))}"
    # Two that share a name are mistaken for each other, if different processes compiled them.
    function.__qualname__ += "".join(f"_{c.cell_contents}" for c in function.__closure__ or ())
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    # With no folder to write to, each process compiles for itself.
    with suppress(RuntimeError):
        compiled.enable_caching()
    _KERNELS.append(compiled)
    return cast(_Function, compiled)


@cache
def _source_digest(path: Path) -> str:
    """Digest a module with all of ours that it imports, from which a kernel may take constants."""
    source = path.read_bytes()
    digest = hashlib.sha256(source)
    for line in ast.parse(source).body:
        if isinstance(line, ast.ImportFrom) and line.module:
            # What is imported may be a module itself.
            for name in (line.module, *(f"{line.module}.{each.name}" for each in line.names)):
                file = Path(__file__).parents[2] / f"{name.replace('.', '/')}.py"
                if name.startswith("napari_nlbayes.") and file.is_file():
                    digest.update(_source_digest(file).encode())
    return digest.hexdigest()[:8]
