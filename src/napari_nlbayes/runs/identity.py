"""Recognising work by its settings and its files' content, and noticing if a file changes."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from napari_nlbayes.core.digests import digest
from napari_nlbayes.core.files import real_path
from napari_nlbayes.core.lazy import computed_once
from napari_nlbayes.core.options import Settings
from napari_nlbayes.errors import InputError
from napari_nlbayes.runs.reading import files_in

_SAMPLE_BYTES = 2**16


def work_id(settings: Settings, *more: object) -> str:
    """Digest all that decides a result. A file among the settings counts by its content."""
    identity = {
        name: InputState([value]).digest if isinstance(value, Path) else value
        for name, value in settings.identity().items()
    }
    return digest(identity, *more)


def signature(path: Path) -> tuple[str, str]:
    """Return short digests of where an input lies, and of a sample from the middle of it."""
    sample = b""
    with suppress(OSError, ValueError):
        largest = max(files_in(path), key=lambda file: file.stat().st_size)
        with largest.open("rb") as file:
            file.seek(max(largest.stat().st_size - _SAMPLE_BYTES, 0) // 2)
            sample = file.read(_SAMPLE_BYTES)
    place, content = (hashlib.sha256(x).hexdigest()[:16] for x in (bytes(real_path(path)), sample))
    return place, content


class InputState:
    """An image's files as they are now. Of a folder and a part of it, only the part counts."""

    def __init__(self, paths: Iterable[Path]) -> None:
        listed = list(dict.fromkeys(paths))
        folders = {folder for path in listed for folder in path.parents}
        self._paths = [path for path in listed if path not in folders]
        self.stamps = self._stamps()

    @computed_once
    def digest(self) -> str:
        total = hashlib.sha256()
        for path, *_ in self.stamps:
            with Path(path).open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        # It would otherwise be that of other pixels than those that were opened.
        if self._stamps() != self.stamps:
            raise self._changed()
        return total.hexdigest()

    def check_unchanged(self) -> None:
        """Go by the content if that is known, as a backup or a sync also touches a file."""
        if self._stamps() != self.stamps and (
            vars(self).get("digest") is None or InputState(self._paths).digest != self.digest
        ):
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self._paths[0].name} changed while it was being read; run it again.")

    def _stamps(self) -> tuple[tuple[str, int, int, int], ...]:
        parts = ((part, part.stat()) for path in self._paths for part in files_in(path))
        # A copy can keep the size and the time of modification, but not the time of the change.
        return tuple((str(p), own.st_size, own.st_mtime_ns, own.st_ctime_ns) for p, own in parts)
