"""Reviewing a run's objects: the tables, the user's decisions and export."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Points
from qtpy.QtCore import QModelIndex, QTimer
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QPushButton, QTabWidget, QVBoxLayout, QWidget

from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.kinds import ACCEPTED, REJECTED
from napari_nlbayes.io.tables import write_table
from napari_nlbayes.plugin.common.controls import PlotSlot, plain_label
from napari_nlbayes.plugin.common.dialogs import ask_and_save
from napari_nlbayes.plugin.common.table_view import TableView, led_by
from napari_nlbayes.plugin.fibres.criteria import Criteria
from napari_nlbayes.plugin.fibres.layers import OutlierLayers

if TYPE_CHECKING:
    from napari_nlbayes.fibres.restored import Restored

_OBJECT_COLUMNS = ["frame", "object", "kind", "probability", "review", "cores", "amplitude"]
_CORE_COLUMNS = ["frame", "core", "kind", "probability", "object", "persistent"]
_COUNT_COLUMNS = ["frame", "bright_objects", "bright_low", "bright_high", "bright_per_mm2"]
_HEADINGS = {
    "object": "no.",
    "probability": "prob.",
    "bright_objects": "bright",
    "bright_low": "95% from",
    "bright_high": "to",
    "bright_per_mm2": "per mm²",
}
_SCREEN_SIZE_OF_A_POINT = 40
_SCREEN_AREA_PER_LABEL = 6_000


class Review(QWidget):
    """Keeps one run's points, pictures and tables in step. Nothing here samples again."""

    def __init__(self, viewer: ViewerModel, run: "Restored", layers: OutlierLayers) -> None:
        super().__init__()
        self._viewer, self.run, self.layers = viewer, run, layers
        self.criteria = Criteria(viewer, run, layers.source)
        self.threshold, self.summary = self.criteria.threshold, plain_label()
        self.outliers, self.cores, self.counts = (TableView(_HEADINGS) for _ in range(3))
        self.traces = PlotSlot("TracePlot")
        self.accept_button, self.reject_button = QPushButton("Accept"), QPushButton("Reject")
        self.accept_button.setToolTip("Count the selected objects, at any threshold.")
        self.reject_button.setToolTip("Leave the selected objects out of the counts.")
        self.export_button = self._exporter("objects.csv", lambda: self.table)
        self.export_cores_button = self._exporter("outliers.csv", lambda: self._cores)
        self.export_counts_button = self._exporter("counts.csv", lambda: self._counts)
        self._quantity = QComboBox()
        self._quantity.addItems(list(run.traces[0]) or ["outliers"])
        self.tabs = QTabWidget()
        self.tabs.setMinimumHeight(230)
        buttons = self.accept_button, self.reject_button, self.export_button
        self.tabs.addTab(_page(self.outliers, *buttons), "Objects")
        self.tabs.addTab(_page(self.counts, self.export_counts_button), "Counts")
        self.tabs.addTab(_page(self.cores, self.export_cores_button), "Cores")
        self.tabs.addTab(_page(self.traces, self._quantity), "Traces")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for part in (self.criteria.form.native, self.summary, self.tabs):
            layout.addWidget(part)

        self._is_refreshing = False
        self.criteria.changed.connect(self.refresh)
        self.outliers.clicked.connect(partial(self._centre_on, self.outliers, layers.points))
        self.cores.clicked.connect(partial(self._centre_on, self.cores, layers.cores))
        self.outliers.selection_changed.connect(self._select_points)
        self.accept_button.clicked.connect(lambda: self._decide_selected(ACCEPTED))
        self.reject_button.clicked.connect(lambda: self._decide_selected(REJECTED))
        self._quantity.currentTextChanged.connect(self._show_traces)
        self.tabs.currentChanged.connect(self._show_traces)
        viewer.dims.events.point.connect(self._show_traces)
        viewer.scene.camera.events.zoom.connect(self._declutter)
        layers.points.events.data.connect(self._on_points_edited)
        self.refresh()

    def retire(self) -> None:
        """Leave the layers as they are, with the decisions in their features."""
        self._viewer.dims.events.point.disconnect(self._show_traces)
        self._viewer.scene.camera.events.zoom.disconnect(self._declutter)
        self.layers.points.events.data.disconnect(self._on_points_edited)
        self.layers.points.editable = False
        self.criteria.retire()
        self.hide()
        self.deleteLater()

    def refresh(self) -> None:
        try:
            findings, remark = self.criteria.findings(), ""
        except InputError as error:
            findings, remark = self.run.findings, f"\n{error} The whole field is counted."
        threshold = self.criteria.probability
        self.table, self._cores = findings.objects(threshold), findings.table(threshold)
        self._counts = findings.counts(self._cores)
        self.outliers.show_table(led_by(self.table, _OBJECT_COLUMNS))
        self.cores.show_table(led_by(self._cores, _CORE_COLUMNS))
        self.counts.show_table(led_by(self._counts, _COUNT_COLUMNS))
        if self.criteria.false_per_frame is not None:
            remark += f"\nThe control sets the threshold to {threshold:.7g}."
        self.summary.setText(findings.summary(self._counts) + remark)
        self._is_refreshing = True
        self.layers.show(self.table, self._cores)
        self._is_refreshing = False
        self._declutter()

    def _exporter(self, name: str, table: Callable[[], Any]) -> QPushButton:
        def export() -> None:
            if message := ask_and_save(self, name, partial(write_table, table=table())):
                self.summary.setText(message)

        button = QPushButton("Export…")
        button.setToolTip("Save this table as a CSV file.")
        button.clicked.connect(export)
        return button

    def _declutter(self, _: Any = None) -> None:
        """Hide the labels while they would cover the picture; zooming in brings them back."""
        frame_area = np.prod(self.run.findings.bundle.shape) * self._on_screen(1) ** 2
        room = frame_area * len(self._counts) / max(len(self.table), 1)
        self.layers.points.text.visible = bool(room > _SCREEN_AREA_PER_LABEL)

    def _on_screen(self, pixels: float) -> float:
        return float(
            pixels * abs(self.layers.points.extent.step[-1]) * self._viewer.scene.camera.zoom
        )

    def _centre_on(self, view: TableView, points: Points, index: QModelIndex) -> None:
        dims, camera, row = self._viewer.dims, self._viewer.scene.camera, view.label(index.row())
        own = points.data_to_world(points.data[row])
        position = np.array([*dims.point[: dims.ndim - len(own)], *own])
        dims.set_point(dims.not_displayed, position[list(dims.not_displayed)].tolist())
        camera.center = position[list(dims.displayed)]
        camera.zoom *= max(_SCREEN_SIZE_OF_A_POINT / self._on_screen(points.size[row]), 1)

    def _select_points(self) -> None:
        self.layers.points.selected_data = self.outliers.selected_labels()

    def _decide_selected(self, decision: str) -> None:
        rows = set(self.layers.points.selected_data)
        if not rows:
            self.summary.setText("First select rows of the table, or points in the viewer.")
            return
        self._decide(rows, decision)
        self.refresh()
        self.outliers.select_labels(rows)

    def _decide(self, rows: Any, decision: str) -> None:
        chosen = self.table.loc[list(rows), ["frame", "brightest_core"]]
        for frame, core in chosen.to_numpy().tolist():
            self.run.findings.decide(frame, core, decision)
        self.layers.redraw()

    def _on_points_edited(self, event: Any) -> None:
        """Take a deleted point for a rejection, and an added one for the object on its core."""
        if self._is_refreshing or event.action not in ("added", "removed", "changed"):
            return
        if event.action == "removed":
            self._decide(event.data_indices, REJECTED)
        elif event.action == "added":
            self.run.findings.accept_at(*self.layers.place_of(self.layers.points.data[-1]))
            self.layers.redraw()
        # napari has not finished with the edit yet.
        QTimer.singleShot(0, self.refresh)

    def _show_traces(self, _: Any) -> None:
        if self.tabs.currentWidget() is self.traces.parent():
            position = self.layers.points.world_to_data(self._viewer.dims.point)
            frame, _ = self.layers.place_of(np.asarray(position))
            traces = self.run.traces[np.clip(frame, 0, len(self.run.traces) - 1)]
            self.traces.content.show_chains(
                traces.get(self._quantity.currentText(), np.empty((0, 0)))
            )


def _page(main: QWidget, *below: QWidget) -> QWidget:
    page, row = QWidget(), QHBoxLayout()
    layout = QVBoxLayout(page)
    layout.setContentsMargins(2, 2, 2, 2)
    layout.addWidget(main)
    layout.addLayout(row)
    for control in below:
        row.addWidget(control)
    return page
