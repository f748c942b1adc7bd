"""The checks that keep a result from destroying an input or an earlier result."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from napari_nlbayes.core.files import check_writable, real_path
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import is_zarr, stem


class ProtectedFiles:
    """Inputs, indexed once, so that checking a target takes no longer if there are thousands."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities, self._paths = set[tuple[int, int]](), set[Path]()
        for path in paths:
            with suppress(OSError):
                self._identities.add(_identity(path))
                self._paths.add(real_path(path))
        self._folders = {folder for path in self._paths for folder in path.parents}

    def check_free(self, target: Path, overwrite: bool) -> None:
        """Raise an `InputError` unless `target` can be written and nothing is lost unasked."""
        if not (is_zarr(target) and target.suffix.lower() == ".zarr"):
            check_writable(target)
        resolved = real_path(target)
        is_within = any(folder in self._paths and is_zarr(folder) for folder in resolved.parents)
        is_same = target.exists() and _identity(target) in self._identities
        if is_same or is_within or resolved in self._folders:
            raise InputError(f"{target} is one of the inputs; choose another output.")
        if os.path.lexists(target) and not overwrite:
            raise InputError(
                f"{target} already exists; choose another name, or ask to overwrite it."
            )


def check_free(target: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    ProtectedFiles(inputs).check_free(target, overwrite)


def still_free(target: Path, overwrite: bool = False) -> Path:
    """Return the target, or a numbered name beside it if it was taken while the work ran."""
    if overwrite:
        return target
    name = stem(target) if not target.is_dir() else target.name
    ending = target.name.removeprefix(name)
    paths = (target.with_name(f"{name}_{n}{ending}") if n > 1 else target for n in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    # Some network drives number no files.
    return status.st_dev, status.st_ino or hash(real_path(path))
