"""Importing what is slow to import in a worker, so that the window never waits for it."""

import ctypes
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from napari_nlbayes.jobs import Job, as_job

# What showing any result needs. dask imports distributed when it first computes.
_FOR_RESULTS = ("pandas", "dask.array", "distributed", "napari_nlbayes.plugin.common.plots")


def load_denoising() -> Job[None]:
    yield from as_job(_open_torch_s_library, "Loading")
    yield from _load(
        "denoising.check", "denoising.run.preview", "denoising.regions", "batch.denoise"
    )


def load_fibres() -> Job[object]:
    return _load("fibres.run")


def _load(*modules: str) -> Job[object]:
    names = (*(f"napari_nlbayes.{module}" for module in modules), *_FOR_RESULTS)
    return as_job(lambda: list(map(import_module, names)), "Loading")


def _open_torch_s_library() -> None:
    """An import holds the interpreter while the library opens; a call through ctypes does not."""
    if sys.platform == "linux" and (torch := find_spec("torch")) and torch.origin:
        library = Path(torch.origin).with_name("lib") / "libtorch_cpu.so"
        # If this fails, the import opens the library as usual.
        ctypes.CDLL(None).dlopen(bytes(library), os.RTLD_NOW)
