"""The folder NAME.partial, in which a result lies until it is complete.

The names in it are short, as Windows limits a whole path to 260 characters.
"""

import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from napari_nlbayes.core.files import atomic_file, locked, move, remove
from napari_nlbayes.errors import InputError

_NEW, _OLD, _JOURNAL, _LOCK = "new", "old", "progress.json", "lock"


class PartialOutput:
    """Moves `path` to the target on success. Otherwise it is deleted, or kept to be continued.

    Attributes
    ----------
    planes_done, remarks
        How many planes an earlier run of the same job left in it, and what it said of them.
    """

    def __init__(self, target: Path, job: str = "", overwrite: bool = False) -> None:
        self._target, self._job, self._overwrite = target, job, overwrite
        self._folder = target.with_name(f"{target.name}.partial")
        self.path, self._journal = self._folder / _NEW, self._folder / _JOURNAL
        self._lock, self._is_published = ExitStack(), False
        self.planes_done = 0
        self.remarks: Any = None

    def __enter__(self) -> "PartialOutput":
        self._take_folder()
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

    def recover(self) -> None:
        """Finish after a process that died while it gave the result its name."""
        if self._folder.is_dir():
            with suppress(InputError, OSError):
                self._take_folder()
                self._leave(is_kept=self.path.exists() or not self._target.exists())

    def note_progress(self, planes_done: int, remarks: Any) -> None:
        self.planes_done, self.remarks = planes_done, remarks
        with atomic_file(self._journal) as file:
            file.write(json.dumps({self._job: (planes_done, remarks)}).encode())

    def publish(self) -> None:
        """Give the result its name now, and not at the end of the block."""
        where = f"The new result is {self.path}."
        if self._is_taken():
            raise InputError(
                f"{self._target.name} appeared while this result was made, and is left as it is. "
                + where
            )
        try:
            # A folder cannot take the place of another in one step.
            if self._target.is_dir():
                remove(self._folder / _OLD)
                move(self._target, self._folder / _OLD)
            move(self.path, self._target)
        except InputError as refusal:
            raise InputError(f"{refusal} {where}") from refusal
        finally:
            self._put_back()
        self._is_published = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        is_kept = True
        try:
            if error is None and not self._is_published:
                self.publish()
            is_kept = not self._is_published and bool(self._job and self.planes_done)
        finally:
            self._leave(is_kept)

    def _take_folder(self) -> None:
        names = {entry.name for entry in self._folder.glob("[!.]*")}
        if _JOURNAL not in names and names - {_NEW, _OLD, _LOCK}:
            raise InputError(f"The folder {self._folder} is in the way; move or rename it.")
        self._folder.mkdir(exist_ok=True)
        busy = f"Another run is writing {self._target.name}."
        self._lock.enter_context(locked(self._folder / _LOCK, busy))
        self._put_back()

    def _put_back(self) -> None:
        """Undo a replacement that got only half way."""
        old = self._folder / _OLD
        if old.exists() and self.path.exists() and not os.path.lexists(self._target):
            move(old, self._target)

    def _is_taken(self) -> bool:
        """Our other runs write under the same lock, so none can take the name after this."""
        return not self._overwrite and os.path.lexists(self._target)

    def _leave(self, is_kept: bool) -> None:
        """Empty the folder before the lock is released, as the next run may be waiting for it."""
        with self._lock:
            for entry in () if is_kept else list(self._folder.iterdir()):
                if entry.name != _LOCK:
                    remove(entry)
        if not is_kept:
            with suppress(OSError):
                (self._folder / _LOCK).unlink(missing_ok=True)
                self._folder.rmdir()
