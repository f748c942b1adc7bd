"""The Batch widget."""

from functools import partial
from pathlib import Path

from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, ComboBox, FileEdit, LineEdit, PushButton
from napari.components import ViewerModel
from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QTabBar

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.denoising.noise.detector import describe
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.tables import write_table
from napari_nlbayes.plugin.batch.study import StudyPage
from napari_nlbayes.plugin.common.controls import (
    BUSY,
    block,
    button_row,
    column,
    form,
    keep_narrow,
    optional_axes,
)
from napari_nlbayes.plugin.common.dialogs import ask_and_save
from napari_nlbayes.plugin.common.job_widget import JobWidget
from napari_nlbayes.plugin.common.memory import Choices
from napari_nlbayes.plugin.common.table_view import TableView, led_by
from napari_nlbayes.plugin.denoise import jobs
from napari_nlbayes.plugin.denoise.options import (
    Options,
    adjacent_planes_box,
    keep_defects_box,
    keep_type_box,
)
from napari_nlbayes.plugin.denoise.priors import PRIORS, PriorPicker
from napari_nlbayes.plugin.denoise.runs import BatchRun
from napari_nlbayes.runs.outcomes import FAILED, Outcome, as_table, totals
from napari_nlbayes.runs.report import report_path
from napari_nlbayes.runs.selection import Selection

_FORMATS = [("ImageJ TIFF", "tiff"), ("OME-TIFF", "ome-tiff"), ("OME-Zarr", "ome-zarr")]
# For each job.
_DEFAULT_FOLDERS = ("denoised", "outliers")
_TABLE_HEIGHT = 180
_MAX_FAILURES_QUOTED = 3


class BatchWidget(JobWidget):
    """Pick a folder of images or videos; get a folder of results and a table with a row each."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        folder = FileDialogMode.EXISTING_DIRECTORY
        self.job = QTabBar()
        for title in ("Denoising", "Fibre videos"):
            self.job.addTab(title)
        self.images = FileEdit(
            label="Images", mode=folder, tooltip="A folder of raw images or videos."
        )
        self.results = FileEdit(
            label="Results",
            mode=folder,
            tooltip="Left empty, it is a folder of the name shown, inside the folder of images.",
        )
        self.prior = PriorPicker()
        self.format = ComboBox(
            label="Save as", choices=_FORMATS, tooltip="Fiji opens both kinds of TIFF."
        )
        self.axes, self.keep_type = optional_axes(), keep_type_box()
        self.series = CheckBox(
            text="The files are one numbered series", tooltip="Read the folder as one stack."
        )
        self.overwrite = CheckBox(
            text="Replace earlier results",
            tooltip="Otherwise, images that were denoised with these settings are skipped.",
        )
        self.subfolders = CheckBox(
            text="Include subfolders", tooltip="The results get the same subfolders."
        )
        self.match = LineEdit(
            label="Names",
            tooltip="Take only files whose names hold this text, or fit a pattern such as *.czi. "
            "Put commas between several.",
        )
        self.channels = LineEdit(
            label="Channels", tooltip="Their names, or their numbers from 1, with commas between."
        )
        for field in (self.match, self.channels):
            field.native.setPlaceholderText("All")
        self.uncertainty = CheckBox(
            text="Save error bars", tooltip="Each pixel's standard deviation, in a file ending _sd."
        )
        self.keep_defects, self.adjacent_planes = keep_defects_box(), adjacent_planes_box()
        advanced = (
            *(self.subfolders, self.match, self.channels, self.series, self.axes),
            *(self.format, self.uncertainty, self.keep_type, self.overwrite),
            *(self.adjacent_planes, self.keep_defects),
        )
        self.options = Options(self.viewer, *advanced)
        self.run_button = PushButton(
            text="Denoise the folder", tooltip="Save a denoised copy of each image in it."
        )
        self.save_button = PushButton(text="Save table…", tooltip="As a CSV file.")
        self.report_button = PushButton(
            text="Open the report", tooltip="Each image before and after, the doubtful ones first."
        )
        self.table = TableView()
        self.table.setMinimumHeight(_TABLE_HEIGHT)
        self.study = StudyPage(self.viewer, self.panel, self._folders)
        self._form = form(self.images, self.results)
        self._prior_form = form(self.prior, self.prior.file)
        keep_narrow(self.prior)
        buttons = button_row(self.save_button, self.copy_button)
        self._controls = column(
            self._prior_form.native, self.options.noise.notice, self.options, self.run_button.native
        )
        self._outcome = column(self.report_button.native, self.table, buttons)
        self.lay_out(self.job, self._form, self._controls, self.study.controls, self.panel)
        self.lay_out(self._outcome, self.study.outcome)

        self.outcomes: list[Outcome] = []
        self._report: Path | None = None
        self.prior.follow_registry(self)
        lasting = self.images, self.results, *advanced, *self.options.lasting
        self.choices += [
            self.prior.remembered(self.viewer, "Batch"),
            Choices(self.viewer, "Batch", *lasting, *self.study.lasting),
        ]
        self.report_button.changed.connect(self._open_report)
        self.run_button.changed.connect(lambda: self.panel.start(self._make_job, self._summarise))
        self.images.changed.connect(self._update)
        self.job.currentChanged.connect(self._show_job)
        self.save_button.changed.connect(self._save_table)
        self.panel.busy_changed.connect(self._update)
        self._show_job()

    def _show_job(self) -> None:
        is_study = self.job.currentIndex() == 1
        self.results.line_edit.native.setPlaceholderText(_DEFAULT_FOLDERS[self.job.currentIndex()])
        for part in (self._controls, self._outcome, self.study.controls, self.study.outcome):
            part.setVisible(is_study == (part in (self.study.controls, self.study.outcome)))
        self.panel.say("")
        self._update()

    def _folders(self) -> tuple[Path, Path]:
        images, results = (f.line_edit.value.strip() for f in (self.images, self.results))
        if not images:
            raise InputError("Choose a folder of images first.")
        folder, default = Path(images).expanduser(), _DEFAULT_FOLDERS[self.job.currentIndex()]
        return folder, Path(results).expanduser() if results else folder / default

    def _update(self) -> None:
        idle = not self.panel.is_busy
        self.options.noise.follow(self.images.line_edit.value.strip())
        self._form.enabled = self._prior_form.enabled = idle
        for button in (self.run_button, self.save_button):
            block(button, "" if idle else BUSY)
        self.options.setEnabled(idle)
        self.job.setEnabled(idle)
        self.table.setVisible(bool(self.outcomes))
        self.save_button.visible = bool(self.outcomes)
        self.report_button.visible = idle and self._report is not None
        if self.outcomes:
            self.table.show_table(led_by(as_table(self.outcomes), ["image", "verdict", "status"]))

    def _make_job(self) -> Job[list[Outcome]]:
        request = jobs.FolderRequest(
            *self._folders(),
            self.axes.value.strip() or None,
            self.format.value,
            Selection(self.subfolders.value, self.match.value.strip(), self.series.value),
            self.channels.value.strip(),
            self.keep_type.value,
            self.overwrite.value,
            self.options.denoise_settings(
                self.prior,
                self.uncertainty.value,
                keep_defects=self.keep_defects.value,
                adjacent_planes=self.adjacent_planes.value,
            ),
        )
        self._started, self.outcomes, self._report = request, [], None
        return jobs.denoise_folder(request, self.panel.relay(self._add_outcome))

    def _add_outcome(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self._update()

    def _summarise(self, outcomes: list[Outcome]) -> None:
        self.outcomes, self._report = outcomes, report_path(self._started.results)
        self._update()
        finder = partial(PRIORS.file_of, self._started.settings, self)
        self.copy_button.offer(BatchRun(self._started, outcomes, finder))
        failures = [outcome.explanation for outcome in outcomes if outcome.status == FAILED]
        known = [describe(noise)] if (noise := self._started.settings.noise) else []
        self.panel.say("\n".join([totals(outcomes), *known, *failures[:_MAX_FAILURES_QUOTED]]))

    def _open_report(self) -> None:
        assert self._report is not None
        if not QDesktopServices.openUrl(QUrl.fromLocalFile(str(self._report.absolute()))):
            self.panel.say(f"No browser opened it. The report is {self._report}.")

    def _save_table(self) -> None:
        table = as_table(self.outcomes)
        if message := ask_and_save(self, "summary.csv", lambda path: write_table(path, table)):
            self.panel.say(message)
