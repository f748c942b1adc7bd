"""The part of the Denoise widget that measures regions of a result."""

from typing import TYPE_CHECKING, Any

from magicgui.widgets import ComboBox, PushButton
from napari.components import ViewerModel
from napari.layers import Image, Labels, Shapes
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.tables import write_table
from napari_nlbayes.jobs import Job
from napari_nlbayes.plugin.common.controls import (
    BUSY,
    block,
    button_row,
    by_name,
    form,
    keep_narrow,
    refresh_choices,
)
from napari_nlbayes.plugin.common.dialogs import ask_and_save
from napari_nlbayes.plugin.common.job_panel import JobPanel
from napari_nlbayes.plugin.common.table_view import TableView
from napari_nlbayes.plugin.measure.marks import Marks

if TYPE_CHECKING:
    from napari_nlbayes.denoising.run.result import Denoised

_TABLE_HEIGHT = 160


class RegionPanel(QWidget):
    """Shows once there is a result with error bars. Its jobs run in the widget's panel."""

    def __init__(self, viewer: ViewerModel, panel: JobPanel) -> None:
        super().__init__()
        self._viewer, self._panel = viewer, panel
        self._results: dict[Image, Denoised] = {}
        self.image = ComboBox(
            label="Result",
            choices=lambda _: by_name(self._results),
            tooltip="The layer to measure.",
        )
        self.regions = ComboBox(
            label="Regions",
            choices=lambda _: by_name(x for x in viewer.layers if isinstance(x, Labels | Shapes)),
            tooltip="A Labels or Shapes layer. Shapes are numbered from 1, in the order drawn.",
        )
        self.run_button = PushButton(
            text="Measure", tooltip="The mean of each region, with its standard error."
        )
        self.save_button = PushButton(text="Save table…", tooltip="As a CSV file.")
        self.view = TableView()
        self.view.setMinimumHeight(_TABLE_HEIGHT)
        self.table: Any = None
        self._measured: tuple[Any, Any] | None = None
        keep_narrow(self.image, self.regions)
        self._form = form(self.image, self.regions)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self._form.native)
        layout.addLayout(button_row(self.run_button, self.save_button))
        layout.addWidget(self.view)
        self.run_button.changed.connect(lambda: panel.start(self._make_job, self._show_table))
        self.save_button.changed.connect(self._save)
        self._form.changed.connect(lambda _: self.refresh())
        panel.busy_changed.connect(self.refresh)

    def add(self, layer: Image, result: "Denoised") -> None:
        self._results[layer] = result
        self.refresh()
        self.image.value = layer
        self.refresh()

    def refresh(self) -> None:
        self._results = {x: r for x, r in self._results.items() if x in self._viewer.layers}
        refresh_choices(self.image, self.regions)
        # A table must not stay under the name of a result or of regions that it is not about.
        if self._measured != (self.image.value, self.regions.value):
            self.table, self._measured = None, None
        self.setVisible(bool(self._results))
        self._form.enabled = not self._panel.is_busy
        block(self.run_button, BUSY if self._panel.is_busy else "")
        self.save_button.visible = self.table is not None
        self.view.setVisible(self.table is not None)

    def _make_job(self) -> Job[Any]:
        if self.regions.value is None:
            raise InputError("Add a Labels or Shapes layer, and mark the regions to measure.")
        result = self._results[self.image.value]
        self.table, self._measured = None, (self.image.value, self.regions.value)
        return _measure(result, Marks(self.regions.value, self.image.value, result.stack))

    def _show_table(self, table: Any) -> None:
        self.table = table
        self.view.show_table(table.rename(columns={"standard_error": "SE"}))
        self.refresh()
        self.view.resizeColumnsToContents()
        count = table.region.nunique()
        self._panel.say(f"Regions measured: {count}." if count else "No region lies on the image.")

    def _save(self) -> None:
        if message := ask_and_save(self, "regions.csv", lambda p: write_table(p, self.table)):
            self._panel.say(message)


def _measure(result: "Denoised", marks: Marks) -> Job[Any]:
    from napari_nlbayes.denoising.regions import Regions, measure_job, regions_of

    regions = Regions(
        lambda index: [part for labels in marks.in_plane(index) for part in regions_of(labels)],
        marks.spans_depth,
    )
    return measure_job(result, regions)
