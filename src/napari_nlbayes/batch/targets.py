"""Naming the result of each input."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from napari_nlbayes.batch.files import Files
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import is_plain_folder, stem
from napari_nlbayes.io.write import format_named, suffix_of

_MARK = "_denoised"


def name_targets(files: Files, file_format: str | None, default_format: str) -> dict[Path, Path]:
    """Pair each input with its result, and refuse an output that could not serve them."""
    output = files.output
    if is_png(output) or (format_named(output) and not is_plain_folder(output)):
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
    if any(output.resolve() == path.resolve() for path in files.inputs):
        raise InputError(f"A result in {output} would join the series; choose another folder.")
    inputs = [path for path in files.inputs if not _is_result(path, files)]
    ending = _MARK + suffix_of(file_format or default_format)
    targets = [output / (name + ending) for name in _distinct_names(inputs)]
    # Many file systems ignore letter case.
    for name, count in Counter(target.name.casefold() for target in targets).items():
        if count > 1:
            raise InputError(f"Two inputs would both be saved as {name}; rename one.")
    return dict(zip(inputs, targets, strict=True))


def for_scene(target: Path, number: int, scenes: int) -> Path:
    if scenes == 1:
        return target
    name = stem(target)
    return target.with_name(f"{name}_scene{number + 1}{target.name.removeprefix(name)}")


def is_png(path: Path) -> bool:
    return path.suffix.lower() == ".png" and not path.is_dir()


def _distinct_names(inputs: Sequence[Path]) -> list[str]:
    """Keep the extension in the name where a.czi lies beside its export a.tif."""
    names = [path.resolve().name if is_plain_folder(path) else stem(path) for path in inputs]
    counts = Counter(name.casefold() for name in names)
    return [
        name if counts[name.casefold()] == 1 else path.name.replace(".", "_")
        for name, path in zip(names, inputs, strict=True)
    ]


def _is_result(path: Path, files: Files) -> bool:
    """Recognise an earlier run's result, where results are saved beside their inputs."""
    origin, mark, scene = stem(path).rpartition(_MARK)
    return (
        bool(mark and re.fullmatch(r"(_scene\d+)?", scene))
        and path.parent.resolve() == files.output.resolve()
        and any(origin in (stem(other), other.name.replace(".", "_")) for other in files.inputs)
    )
