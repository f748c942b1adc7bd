"""Naming the result of each input."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import is_plain_folder, stem
from napari_nlbayes.io.protection import real_path
from napari_nlbayes.io.write import format_named, suffix_of
from napari_nlbayes.runs.files import Files
from napari_nlbayes.stack import Stack

MARK, REPORT, _ERROR_BARS = "_denoised", "report.html", "_sd"


def name_targets(files: Files, file_format: str | None, default_format: str) -> dict[Path, Path]:
    """Pair each input with its result, and refuse an output that could not serve them."""
    output = files.output
    if is_one_file(output):
        if len(files.inputs) > 1:
            raise InputError(
                f"{len(files.inputs)} images need a folder as output, not {output.name}."
            )
        if file_format not in (None, format_named(output)):
            raise InputError(f"The name {output.name} does not fit the format {file_format}.")
        return {files.inputs[0]: output}
    if not output.is_dir() and (output.exists() or output.suffix[1:].isalpha()):
        raise InputError(
            f"The output {output.name} must be a TIFF file, an OME-Zarr, a PNG file or a folder."
        )
    if real_path(output) in map(real_path, files.inputs):
        raise InputError(f"A result in {output} would join the series; choose another folder.")
    origins = {name for path in files.inputs for name in (stem(path), path.name.replace(".", "_"))}
    inputs = [path for path in files.inputs if not _is_result(path, files, origins)]
    if not inputs:
        raise InputError("All of these images are the results of an earlier batch.")
    ending = MARK + suffix_of(file_format or default_format)
    names = zip(inputs, _distinct_names(inputs, files), strict=True)
    targets = [output / files.subfolder(path) / (name + ending) for path, name in names]
    # Many file systems ignore letter case.
    for name, count in Counter(str(t.relative_to(output)).casefold() for t in targets).items():
        if count > 1:
            raise InputError(f"Two inputs would both be saved as {name}; rename one.")
    return dict(zip(inputs, targets, strict=True))


def for_scenes(target: Path, scenes: Sequence[Stack]) -> list[Path]:
    """Number a file's scenes. A folder's are named after their files, as wells come and go."""
    origins = [stem(scene.files[0]) for scene in scenes]
    counts, seen, targets = Counter(map(str.casefold, origins)), Counter[str](), []
    for origin in origins:
        seen[key := origin.casefold()] += 1
        mark = f"_{origin}" if len(counts) > 1 else ""
        targets.append(_marked(target, mark + (f"_scene{seen[key]}" if counts[key] > 1 else "")))
    return targets


def for_error_bars(target: Path) -> Path:
    return _marked(target, _ERROR_BARS)


def is_one_file(output: Path) -> bool:
    return is_png(output) or bool(format_named(output) and not is_plain_folder(output))


def is_png(path: Path) -> bool:
    return path.suffix.lower() == ".png" and not path.is_dir()


def _marked(target: Path, mark: str) -> Path:
    name = stem(target)
    return target.with_name(name + mark + target.name.removeprefix(name))


def _distinct_names(inputs: Sequence[Path], files: Files) -> list[str]:
    """Keep the extension in the name where a.czi lies beside its export a.tif."""
    names = [path.resolve().name if is_plain_folder(path) else stem(path) for path in inputs]
    places = [(files.subfolder(p), name.casefold()) for p, name in zip(inputs, names, strict=True)]
    counts = Counter(places)
    return [
        name if counts[place] == 1 else path.name.replace(".", "_")
        for name, place, path in zip(names, places, inputs, strict=True)
    ]


def _is_result(path: Path, files: Files, origins: set[str]) -> bool:
    """Recognise an earlier run's result, beside its input or in a subfolder with a report."""
    origin, mark, scene = stem(path).rpartition(MARK)
    if not mark:
        return False
    subfolders = path.parents[: len(files.subfolder(path).parts)]
    return any((folder / REPORT).exists() for folder in subfolders) or (
        bool(re.fullmatch(rf"(_scene\d+)?({_ERROR_BARS})?", scene))
        and origin in origins
        and real_path(path.parent) == real_path(files.output / files.subfolder(path))
    )
