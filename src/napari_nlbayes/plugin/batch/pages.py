"""The Batch widget's pages: the controls of each task, and the settings that they give."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from napari.components import ViewerModel
from qtpy.QtWidgets import QWidget

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.plugin.common.controls import Advanced, column, form, keep_narrow
from napari_nlbayes.plugin.common.loading import load_denoising, load_fibres
from napari_nlbayes.plugin.common.option_controls import OptionControls
from napari_nlbayes.plugin.denoise.options import Options
from napari_nlbayes.plugin.denoise.priors import PriorPicker
from napari_nlbayes.runs.settings import CountBatch, DenoiseBatch
from napari_nlbayes.runs.sheets import COUNTING, DENOISING, Sheet

if TYPE_CHECKING:
    from napari_nlbayes.runs.driver import Task


class Page(Protocol):
    """`folder` names the results by default, and `action` and `purpose` describe the button."""

    title: str
    folder: str
    action: str
    purpose: str
    command: str
    sheet: Sheet
    controls: OptionControls[Any]
    content: QWidget
    lasting: Sequence[Any]

    def settings(self) -> Any: ...

    def task(self, output: Path, settings: Any) -> "Job[Task[Any]]":
        """Import what the task needs, which is slow, and make it."""


class DenoisingPage:
    title, folder, command, sheet = "Denoising", "denoised", "denoise", DENOISING
    action, purpose = "Denoise the folder", "Save a denoised copy of each image in it."

    def __init__(self, viewer: ViewerModel) -> None:
        self.prior = PriorPicker()
        without = *self.prior.OPTIONS, "summary"
        self.controls = OptionControls(DenoiseBatch, without, self.prior.facts)
        self.options = Options(viewer, *self.controls.take("subfolders"), *self.controls.rest())
        self.lasting: Sequence[Any] = *self.controls.all, *self.options.lasting
        self._form = form(self.prior, self.prior.file)
        keep_narrow(self.prior)
        self.content = column(self._form.native, self.options.noise.notice, self.options)
        self.prior.changed.connect(self.controls.refresh)

    def settings(self) -> DenoiseBatch:
        return self.controls.settings(**self.prior.chosen(), noise=self.options.noise.chosen())

    def task(self, output: Path, settings: DenoiseBatch) -> "Job[Task[Any]]":
        yield from load_denoising()
        from napari_nlbayes.runs.denoise.task import DenoiseTask

        return DenoiseTask(output, settings)


class CountingPage:
    title, folder, command, sheet = "Fibre videos", "outliers", "fibres", COUNTING
    action, purpose = "Count in every video", "Save each one's results, and one table of all."

    def __init__(self) -> None:
        self.controls = OptionControls(CountBatch)
        first = self.controls.take("flat", "control", "pixel_size")
        self._forms = form(*first), form(*self.controls.rest())
        self.options = Advanced(self._forms[1].native)
        self.lasting: Sequence[Any] = self.controls.all
        self.content = column(self._forms[0].native, self.options)

    def settings(self) -> CountBatch:
        return self.controls.settings()

    def task(self, output: Path, settings: CountBatch) -> "Job[Task[Any]]":
        yield from load_fibres()
        from napari_nlbayes.runs.count.task import CountTask

        return CountTask(output, settings)
