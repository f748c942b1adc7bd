"""Denoising files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_nlbayes import io
from napari_nlbayes.batch.files import Files, Written, read_stacks
from napari_nlbayes.denoising.pipeline import DenoiseSettings, denoise_job
from napari_nlbayes.denoising.prior import Prior
from napari_nlbayes.denoising.training import train_job
from napari_nlbayes.io import png
from napari_nlbayes.progress import Job, Progress


def denoise_files(files: Files, prior: Prior | None, settings: DenoiseSettings) -> Job[None]:
    """Denoise every scene of every file. With no prior, one is first trained on them all."""
    targets = yield from _plan(files)
    if prior is None:
        prior = yield from train_job(read_stacks(files.inputs, files.axes), settings.training())
    for stack, target in zip(read_stacks(files.inputs, files.axes), targets, strict=True):
        try:
            result = yield from denoise_job(stack, prior, settings)
        except ValueError as error:
            raise ValueError(f"{stack.name}: {error}") from error
        pixels, notes = result.image, result.notes
        if _is_png(target):
            pixels = pixels.round().clip(0, np.iinfo(stack.data.dtype).max).astype(stack.data.dtype)
            notes += ("PNG rounds to whole grey levels; use TIFF for measurements.",)
        io.write(target, replace(stack, data=pixels), result.record)
        yield Written("Saving", path=target, notes=notes)


def _plan(files: Files) -> Job[list[Path]]:
    """Name every output, and refuse a bad input or a taken name before any long work."""
    output = files.output
    one_file = output.suffix.lower() in io.SUFFIXES and not output.is_dir()
    if not one_file and not output.is_dir() and (output.exists() or output.suffix[1:].isalpha()):
        raise ValueError(f"The output {output.name} must be a TIFF file, a PNG file or a folder.")
    if one_file and output.stem.lower().endswith(".ome"):
        raise ValueError("OME-TIFF cannot be written; leave .ome out of the output's name.")
    if one_file and len(files.inputs) > 1:
        raise ValueError(f"{len(files.inputs)} images need a folder as output, not {output.name}.")

    targets: dict[str, Path] = {}
    for done, source in enumerate(files.inputs):
        yield Progress("Checking the files", done / len(files.inputs))
        stacks = list(read_stacks([source], files.axes))
        base = output if one_file else output / f"{source.stem.removesuffix('.ome')}_denoised.tif"
        for scene, stack in enumerate(stacks, 1):
            target = base.with_stem(f"{base.stem}_scene{scene}") if len(stacks) > 1 else base
            if _is_png(target) and not png.can_hold(stack):
                raise ValueError(
                    f"A PNG holds one plane of 8 or 16 bits; save {source.name} as TIFF."
                )
            # Many file systems ignore letter case.
            if target.name.casefold() in targets:
                raise ValueError(f"Two inputs would both be saved as {target.name}; rename one.")
            targets[target.name.casefold()] = target
    if not one_file:
        output.mkdir(parents=True, exist_ok=True)
    for target in targets.values():
        files.check_free(target)
    return list(targets.values())


def _is_png(path: Path) -> bool:
    return path.suffix.lower() == ".png"
