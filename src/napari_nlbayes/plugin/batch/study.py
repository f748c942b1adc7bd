"""The Batch widget's page for a study of fibre videos."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from magicgui.widgets import CheckBox, FileEdit, FloatSpinBox, LineEdit, PushButton
from napari import Viewer

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.fibres.settings import MIN_PROBABILITY
from napari_nlbayes.plugin.common.controls import (
    BUSY,
    SAFETENSORS,
    block,
    column,
    form,
    optional_axes,
)
from napari_nlbayes.plugin.common.job_panel import JobPanel
from napari_nlbayes.plugin.common.loading import load_fibres
from napari_nlbayes.plugin.common.table_view import TableView, led_by
from napari_nlbayes.plugin.fibres.options import FibreOptions
from napari_nlbayes.plugin.fibres.widget import open_review
from napari_nlbayes.runs.count import summary
from napari_nlbayes.runs.count.request import CountingFiles, Pictures, ProbeFiles, VideoRequest
from napari_nlbayes.runs.outcomes import FAILED

_HEADINGS = {
    "bright_per_frame": "bright",
    "bright_low": "95% from",
    "bright_high": "to",
    "bright_tracks": "tracks",
    "bright_per_mm2": "per mm²",
}
_MAX_FAILURES_QUOTED = 3


class StudyPage:
    """`controls` go above the job panel, and `outcome` below it.

    `folders` returns the folder of videos and that for the results.
    """

    def __init__(
        self, viewer: Viewer, panel: JobPanel, folders: Callable[[], tuple[Path, Path]]
    ) -> None:
        self._viewer, self._panel, self._folders = viewer, panel, folders
        self.flat = FileEdit(label="Flat field", tooltip="An evenly lit field, for all videos.")
        self.pixel_size = FloatSpinBox(
            label="Pixel size",
            max=1000,
            step=0.001,
            tooltip="At the tissue. Densities need it, and most videos do not state it.",
        )
        self.pixel_size.native.setSuffix(" µm")
        self.pixel_size.native.setSpecialValueText("From the files")
        self.dark = FileEdit(label="Dark frame", tooltip="A frame taken with no light.")
        self.bundle = FileEdit(
            label="Calibration", filter=SAFETENSORS, tooltip="A saved one, in place of those two."
        )
        self.control = FileEdit(
            label="Control", tooltip="Frames with no bacteria. They set the threshold."
        )
        self.false_objects = FloatSpinBox(
            label="False objects", value=1, step=0.1, tooltip="That the control may give per frame."
        )
        self.threshold = FloatSpinBox(
            label="Threshold",
            value=0.5,
            min=MIN_PROBABILITY,
            max=0.99,
            step=0.01,
            tooltip="Count the objects whose probability is above this.",
        )
        self.region = FileEdit(label="Count in", tooltip="An image that is not 0 where to count.")
        self.axes = optional_axes()
        self.pictures = CheckBox(
            text="Save pictures of each frame", tooltip="They take 12 bytes per pixel."
        )
        self.overwrite = CheckBox(
            text="Replace earlier results",
            tooltip="Your reviews are kept. Otherwise, finished videos are not run again.",
        )
        self.scheduler = LineEdit(
            label="Cluster",
            tooltip="The address of a dask scheduler whose workers see the same files.",
        )
        self.scheduler.native.setPlaceholderText("This computer")
        advanced = (
            *(self.dark, self.bundle, self.control, self.false_objects, self.threshold),
            *(self.region, self.axes, self.pictures, self.overwrite, self.scheduler),
        )
        self.options = FibreOptions(*advanced)
        self.options.csv_order.visible = self.options.csv_origin.visible = False
        self.lasting = self.flat, self.pixel_size, *advanced
        self.run_button = PushButton(
            text="Count in every video", tooltip="Save each one's results, and one table of all."
        )
        self.review_button = PushButton(
            text="Review the selected video", tooltip="Open its results in Fibre outliers."
        )
        self.table = TableView(_HEADINGS)
        self.table.setMinimumHeight(180)
        self._form = form(self.flat, self.pixel_size)
        self.controls = column(self._form.native, self.options, self.run_button.native)
        self.outcome = column(self.table, self.review_button.native)

        self.rows: list[summary.Row] = []
        self._results = Path()
        self.run_button.changed.connect(lambda: panel.start(self._make_job, self._summarise))
        self.review_button.changed.connect(self._review)
        self.control.changed.connect(self._update)
        panel.busy_changed.connect(self._update)
        self._update()

    def _update(self) -> None:
        idle, has_control = not self._panel.is_busy, _path(self.control) is not None
        self._form.enabled = idle
        self.options.setEnabled(idle)
        self.threshold.visible, self.false_objects.visible = not has_control, has_control
        block(self.run_button, "" if idle else BUSY)
        self.table.setVisible(bool(self.rows))
        self.review_button.visible = bool(self.rows)

    def _make_job(self) -> Job[tuple[list[summary.Row], Path]]:
        (videos, self._results), control = self._folders(), _path(self.control)
        settings = self.options.chosen()
        # Left at its default, it gives way to a threshold that was chosen in a review.
        threshold = None if control or self.threshold.value == 0.5 else self.threshold.value
        request = VideoRequest(
            ProbeFiles(
                _path(self.flat),
                _path(self.dark),
                bundle=_path(self.bundle),
                spacing=self.options.spacing.value or None,
            ),
            replace(settings, false_per_frame=self.false_objects.value) if control else settings,
            CountingFiles(threshold, control, _path(self.region)),
            Pictures(self.pictures.value),
            self.axes.value.strip() or None,
            self.pixel_size.value or None,
            self.overwrite.value,
        )
        self.rows = []
        scheduler = self.scheduler.value.strip() or None
        return _study(videos, self._results, request, scheduler, self._panel.relay(self._add_row))

    def _add_row(self, row: summary.Row) -> None:
        self._show([*self.rows, row])

    def _show(self, rows: list[summary.Row]) -> None:
        self.rows = rows
        self.table.show_table(led_by(summary.as_table(rows), ["video", *_HEADINGS, "status"]))
        self._update()

    def _summarise(self, outcome: tuple[list[summary.Row], Path]) -> None:
        rows, table = outcome
        self._show(rows)
        failures = [f"{r['video']}: {r['notes']}" for r in rows if r["status"] == FAILED]
        where = f"The table is {table.name}, in {table.parent.name}."
        self._panel.say("\n".join([summary.totals(rows), where, *failures[:_MAX_FAILURES_QUOTED]]))

    def _review(self) -> None:
        chosen = [self.rows[number]["results"] for number in sorted(self.table.selected_labels())]
        try:
            if not (name := next(filter(None, chosen), None)):
                raise InputError("First select the row of a video that was counted.")
            open_review(self._viewer, self._results / name)
        except (InputError, OSError) as error:
            self._panel.say(explain(error))


def _study(
    videos: Path,
    results: Path,
    request: VideoRequest,
    scheduler: str | None,
    announce: Callable[[summary.Row], None],
) -> Job[tuple[list[summary.Row], Path]]:
    yield from load_fibres()
    from napari_nlbayes.runs.count.study import study_job

    return (yield from study_job([videos], results, request, scheduler, announce))


def _path(field: FileEdit) -> Path | None:
    return Path(name).expanduser() if (name := field.line_edit.value.strip()) else None
