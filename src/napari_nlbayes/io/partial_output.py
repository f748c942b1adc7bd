"""The folder NAME.partial, in which a result lies until it is complete."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from filelock import FileLock, Timeout

from napari_nlbayes.core.storage import atomic_file
from napari_nlbayes.errors import InputError


class PartialOutput:
    """Moves `path` to the target on success. Otherwise it is deleted, or kept to be continued.

    Attributes
    ----------
    planes_done, remarks
        How many planes an earlier run of the same job left in it, and what it said of them.
    """

    def __init__(self, target: Path, job: str, overwrite: bool) -> None:
        self._target, self._job, self._overwrite = target, job, overwrite
        self._folder = target.with_name(f"{target.name}.partial")
        self.path, self._journal = self._folder / "unfinished", self._folder / "progress.json"
        self._lock = FileLock(self._folder / "lock", blocking=False, thread_local=False)
        self.planes_done = 0
        self.remarks: Any = None

    def __enter__(self) -> "PartialOutput":
        ours = (self.path.name, self._journal.name, "lock", "replaced")
        if any(entry.name not in ours for entry in self._folder.glob("[!.]*")):
            raise InputError(f"The folder {self._folder} is in the way; move or rename it.")
        self._folder.mkdir(exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"Another run is writing {self._target.name}.") from error
        if self._is_taken():
            self._leave(is_kept=bool(self._job) and self._journal.exists())
            raise InputError(f"{self._target} already exists; another run has just written it.")
        if self._job and self._journal.exists() and self.path.exists():
            journal = json.loads(self._journal.read_bytes())
            self.planes_done, self.remarks = journal.get(self._job, (0, None))
        if not self.planes_done:
            remove(self._journal)
            remove(self.path)
        return self

    def note_progress(self, planes_done: int, remarks: Any) -> None:
        self.planes_done, self.remarks = planes_done, remarks
        with atomic_file(self._journal) as file:
            file.write(json.dumps({self._job: (planes_done, remarks)}).encode())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        is_kept = True
        try:
            if error is None:
                self._publish()
            is_kept = error is not None and bool(self._job and self.planes_done)
        finally:
            self._leave(is_kept)

    def _is_taken(self) -> bool:
        """Our other runs write under the same lock, so none can take the name after this."""
        return not self._overwrite and os.path.lexists(self._target)

    def _publish(self) -> None:
        if self._is_taken():
            raise InputError(
                f"{self._target.name} appeared while this result was made, and is left as it is. "
                f"The new result is {self.path}."
            )
        try:
            # A folder cannot take the place of another in one step.
            if self._target.is_dir():
                remove(self._folder / "replaced")
                self._target.rename(self._folder / "replaced")
            self.path.replace(self._target)
        except PermissionError as refusal:
            raise InputError(
                f"{self._target.name} cannot be replaced; close it in other programs. "
                f"The new result is {self.path}."
            ) from refusal

    def _leave(self, is_kept: bool) -> None:
        """Empty the folder before the lock is released, as the next run may be waiting for it."""
        lock = Path(self._lock.lock_file)
        try:
            for entry in () if is_kept else list(self._folder.iterdir()):
                if entry.name != lock.name:
                    remove(entry)
        finally:
            self._lock.release()
        if not is_kept:
            with suppress(OSError):
                lock.unlink(missing_ok=True)
                self._folder.rmdir()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
