"""A widget's run, kept so that it can be copied."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from napari_nlbayes.core.jobs import Job, as_job
from napari_nlbayes.plugin.layers.stacks import SelectedImage, source_files
from napari_nlbayes.runs.copy_as import calls
from napari_nlbayes.runs.copy_as.sources import locate

COPYING = "Copying"
# Returns where something that the run used is stored, asking the user to save it if need be.
FileFinder = Callable[[], Path | None]


class Run(Protocol):
    """Each method may ask the user for a file, and then returns a job that gives the text."""

    def python(self) -> Job[str]: ...

    def command(self) -> Job[str]: ...

    def methods(self) -> Job[str]: ...

    def left_out(self, form: str) -> str:
        """Say what of the run a form does not repeat."""
        return ""


def with_inputs(
    images: Sequence[SelectedImage], write: Callable[[list[calls.Input]], str]
) -> Job[str]:
    def describe(image: SelectedImage) -> calls.Input:
        first = image.layers[0]
        source = locate(image.stack, [*source_files(first), *image.stack.files[:1]])
        names = tuple(layer.name for layer in image.layers)
        return calls.Input(names, image.stack.axes, source, first.multiscale)

    return as_job(lambda: write(list(map(describe, images))), COPYING)
