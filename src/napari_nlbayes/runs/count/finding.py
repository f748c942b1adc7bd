"""Telling the videos in a study's files and folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.io.detection import (
    entries_in,
    is_image,
    is_plain_folder,
    is_video,
    stem,
    why_unsupported,
)
from napari_nlbayes.io.protection import real_path
from napari_nlbayes.runs.count import folders
from napari_nlbayes.runs.files import is_one_frame, open_frames


@dataclass(frozen=True)
class Source:
    """A file or a folder of frames, with its files or with the reason why it is no video.

    `name` is its path within the study, and `results` that of its results within the study's.
    """

    path: Path
    files: list[Path] = field(default_factory=list)
    why_skipped: str = ""
    name: str = ""
    results: str = ""


def one_video(paths: Sequence[Path], ignored: Collection[Path]) -> list[Path] | None:
    """Return the files of the video that these paths are, or None if they are a study."""
    if len(paths) == 1 and is_plain_folder(paths[0]):
        entries = _entries(paths[0], set(map(real_path, ignored)))
        if len(series := _numbered_frames(entries)) > 1:
            return None
        return list(filter(is_image, entries)) if series else _only_frames(entries) or None
    if len(paths) == 1 or any(_is_frame(path) for path in paths):
        return list(paths)
    return None


def find_videos(paths: Sequence[Path], ignored: Collection[Path]) -> list[Source]:
    """List what each path holds, in folders of any depth, but for the `ignored` ones."""
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    left_out = set(map(real_path, ignored))
    sources = [
        source
        for path in dict.fromkeys(paths)
        for source in (_in_folder(path, left_out) if is_plain_folder(path) else [_file(path)])
    ]
    if not any(source.files for source in sources):
        raise InputError(f"There are no videos in {', '.join(map(str, paths))}.")
    # A folder that was given is the root, unless it is a video itself.
    listed = {source.path for source in sources}
    root = os.path.commonpath([path.parent if path in listed else path for path in paths])
    names = [source.path.relative_to(root) for source in sources]
    bare = [
        name if is_plain_folder(source.path) else name.with_name(stem(name))
        for source, name in zip(sources, names, strict=True)
    ]
    counts = Counter(str(own).casefold() for own, s in zip(bare, sources, strict=True) if s.files)
    return [
        replace(
            source,
            name=name.as_posix(),
            results=(own if counts[str(own).casefold()] == 1 else name).as_posix(),
        )
        for source, name, own in zip(sources, names, bare, strict=True)
    ]


def _in_folder(folder: Path, ignored: set[Path]) -> Iterator[Source]:
    entries = _entries(folder, ignored)
    if series := _numbered_frames(entries):
        yield from (Source(own[0] if len(series) > 1 else folder, own) for own in series)
        frames = {path for own in series for path in own}
        entries = [path for path in entries if path not in frames]
    for path in entries:
        if not is_plain_folder(path):
            yield _file(path)
        elif path.is_symlink():
            yield Source(path, why_skipped="It is a link to a folder, which is not followed.")
        else:
            try:
                yield from _in_folder(path, ignored)
            except OSError as error:
                yield Source(path, why_skipped=explain(error))


def _file(path: Path) -> Source:
    if path.exists() and not (is_image(path) or is_video(path)):
        return Source(path, why_skipped=f"It was not read: {why_unsupported(path)}.")
    if _is_frame(path):
        return Source(path, why_skipped="It is a single frame, not a video.")
    return Source(path, [path])


def _entries(folder: Path, ignored: set[Path]) -> list[Path]:
    return [p for p in entries_in(folder) if real_path(p) not in ignored and not _is_ours(p)]


def _is_ours(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix == ".safetensors"
    return folders.holds_results(path) or path.name.startswith(folders.RUN)


def _numbered_frames(entries: list[Path]) -> list[list[Path]]:
    """Return each series of single frames, if they are most of what a folder holds."""
    images, alike = list(filter(is_image, entries)), defaultdict[str, list[Path]](list)
    for path in images:
        alike[re.sub(r"\d+", "0", path.name)].append(path)
    series = [
        own
        for paths in alike.values()
        for own in _recordings(paths)
        if len(own) > 1 and next((v for v in map(_is_frame, own) if v is not None), False)
    ]
    total = len(images) + sum(map(_holds_frames, entries))
    return series if sum(map(len, series)) > total / 2 else []


def _recordings(paths: list[Path]) -> list[list[Path]]:
    """Split names of one pattern where the frames' number starts again, as in mouse2_000."""
    columns = list(zip(*(re.findall(r"\d+", path.name) for path in paths), strict=True))
    counter = max(reversed(columns), key=lambda own: len(set(own)), default=())
    if len(set(counter)) in (0, len(paths)):
        return [paths]
    groups = defaultdict[tuple[str, ...], list[Path]](list)
    for row, path in enumerate(paths):
        groups[tuple(own[row] for own in columns if own is not counter)].append(path)
    return list(groups.values())


def _only_frames(entries: list[Path]) -> list[Path]:
    images = list(filter(is_image, entries))
    verdicts = set() if any(map(_holds_frames, entries)) else set(map(_is_frame, images))
    return images if verdicts - {None} == {True} else []


def _holds_frames(path: Path) -> bool:
    return is_video(path) or is_plain_folder(path)


def _is_frame(path: Path) -> bool | None:
    """None is for a file that cannot be read."""
    if _holds_frames(path):
        return False
    with suppress(InputError, OSError):
        return all(map(is_one_frame, open_frames(path)))
    return None
