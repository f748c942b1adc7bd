"""Denoising one stack straight into a file, so that memory does not grow with its length."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes import __version__
from napari_nlbayes.batch.targets import is_png
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.run.executor import Runner, run_here
from napari_nlbayes.denoising.run.plan import DenoiseSettings, Plan
from napari_nlbayes.io.formats import png
from napari_nlbayes.io.layout import convert
from napari_nlbayes.io.write import open_output
from napari_nlbayes.jobs import Job
from napari_nlbayes.stack import Stack


def denoise_to_file(
    plan: Plan, target: Path, keep_type: bool, job: str = "", run: Runner = run_here
) -> Job[list[str]]:
    """Write the result and return the notes. A `job_id` lets an interrupted file be continued."""
    stack, planes = plan.stack, list(plan.stack.planes())
    if is_png(target):
        image = np.empty(stack.shape, np.float32)
        notes = yield from run(plan, planes, 0, lambda i, plane: image.__setitem__(i, plane.image))
        png.write(target, replace(stack, data=convert(image, stack.data.dtype)))
        return [*plan.notes, *notes, "PNG rounds to whole grey levels; use TIFF for measurements."]

    dtype = stack.data.dtype if keep_type else np.float32
    result = plan.result(stack.data, **({"job": job} if job else {}))
    # A prior that is trained again may differ, as when the inputs have changed.
    with open_output(target, result, dtype, job and job + plan.prior.checksum) as output:
        notes = yield from run(
            plan, planes, output.done, lambda i, plane: output.put(i, plane.image)
        )
    return [*plan.notes, *notes]


def job_id(stack: Stack, prior: Prior | None, settings: DenoiseSettings, keep_type: bool) -> str:
    """Digest all that decides a result: the input's files, the version and the settings."""
    parts = [part for file in stack.files for part in (file, *sorted(file.rglob("*")))]
    # A Mac adds files of its own to any folder that is looked at.
    parts = [p for p in parts if p.is_file() and not p.name.startswith((".DS_Store", "._"))]
    identity: list[Any] = [
        __version__,
        [(part.name, part.stat().st_size, part.stat().st_mtime_ns) for part in parts],
        (stack.name, stack.axes, keep_type),
        (prior.checksum, asdict(prior.geometry), asdict(prior.architecture)) if prior else None,
        asdict(replace(settings, device="", precision="", seed=0 if prior else settings.seed)),
    ]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
