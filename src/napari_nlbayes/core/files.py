"""The one way in which files are put in place, on any system and on network drives.

A file is written under a temporary name and then renamed. Windows refuses to rename, replace or
delete a file that is open, be it in this process, in Excel or for a moment in a virus scanner.
"""

import os
import re
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol
from weakref import WeakSet

import psutil
from filelock import FileLock, Timeout

from napari_nlbayes.errors import InputError

# The seconds to wait before each new try, about two in all.
_PAUSES = (0, 0.02, 0.05, 0.1, 0.25, 0.5, 1)
# A temporary name holds its computer and its process, so that it can be removed once that is dead.
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"[:6]
_TEMPORARY = re.compile(rf"(?:\.nlb|nlbayes-){_HOST}(?P<process>[0-9a-f]{{1,7}})-\w+")


class Reader(Protocol):
    def release(self, target: Path) -> None:
        """Close what is open at or within this path, which has no links in it."""


# Everything in this process that keeps a file open.
READERS: WeakSet[Reader] = WeakSet()


@contextmanager
def atomic_file(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it has been written in full.

    One that `is_durable` is also on the disk by then, and outlasts a power cut.
    """
    check_writable(path)
    # A video's frames are not durable. Listing their folder for each would take too long.
    if is_durable:
        remove_leftovers(path.parent)
    temporary = path.with_name(f".nlb{_owner()}{secrets.token_hex(3)}")
    try:
        with temporary.open("x+b") as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        move(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder. A file at the target is replaced."""
    _insist(partial(os.replace, source, target), source, target)


def remove(path: Path) -> None:
    if os.path.lexists(path):
        is_folder = path.is_dir() and not path.is_symlink()
        _insist(partial(shutil.rmtree, path) if is_folder else partial(path.unlink, True), path)


def check_closed(paths: Iterable[Path]) -> None:
    """Raise an `InputError` that names the first of these files that could not be replaced."""
    for path in filter(Path.is_file, paths):
        # Giving a file its own name changes nothing, and is refused just as replacing it would be.
        move(path, path)


def check_writable(path: Path) -> None:
    """Raise an `InputError` that says why `path` cannot be written."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder is read-only.")


@contextmanager
def locked(path: Path, busy: str, seconds: float = 0) -> Iterator[None]:
    """Hold a lock file, if its drive has locks. After waiting in vain, raise the message `busy`."""
    lock = FileLock(path, timeout=seconds, thread_local=False)
    with suppress(OSError, NotImplementedError):
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(busy) from error
    try:
        yield
    finally:
        lock.release()


def temporary_folder() -> Path:
    """Make a folder in the system's temporary one. A later process removes it if this one dies."""
    remove_leftovers(Path(tempfile.gettempdir()))
    return Path(tempfile.mkdtemp(prefix=f"nlbayes-{_owner()}"))


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary files and folders of this computer's dead processes."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            found = _TEMPORARY.fullmatch(entry.name)
            if found and not psutil.pid_exists(int(found["process"], 16)):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    Path(entry).unlink(missing_ok=True)


def with_home(path: str | os.PathLike[str]) -> Path:
    """Like `Path.expanduser`, which raises an error for a name such as Excel's ~$table.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, which before Python 3.13 raises an error for a link that loops."""
    return Path(os.path.realpath(path))


def _owner() -> str:
    return f"{_HOST}{os.getpid():x}-"


def _insist(action: Callable[[], object], *paths: Path) -> None:
    """If the system refuses, close our own handles and try again for a moment."""
    for pause in (*_PAUSES, None):
        try:
            action()
        except PermissionError as refusal:
            if pause is None:
                name = next((path for path in reversed(paths) if path.exists()), paths[-1])
                raise InputError(
                    f"{name} cannot be changed: it is open in another program, such as Excel, or "
                    "is protected. Close it and try again."
                ) from refusal
            for reader in list(READERS):
                for path in paths:
                    reader.release(real_path(path))
            time.sleep(pause)
        else:
            return
