"""Reviewing a run's outliers: the threshold, the tables, the user's decisions and export."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from magicgui.widgets import FloatSlider
from napari.components import ViewerModel
from qtpy.QtCore import QModelIndex, QTimer
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QPushButton, QTabWidget, QVBoxLayout, QWidget

from napari_nlbayes.fibres.kinds import ACCEPTED, REJECTED
from napari_nlbayes.io.table import write_table
from napari_nlbayes.plugin.controls import PlotSlot, form, plain_label
from napari_nlbayes.plugin.dialogs import ask_and_save
from napari_nlbayes.plugin.fibres.layers import OutlierLayers
from napari_nlbayes.plugin.table_view import TableView

if TYPE_CHECKING:
    from napari_nlbayes.fibres.api import Restored

_SHOWN_FIRST = ["frame", "core", "kind", "probability", "review"]
_SCREEN_SIZE_OF_A_POINT = 20
_SCREEN_AREA_A_LABEL = 6_000


class Review(QWidget):
    """Keeps one run's points and tables in step. Nothing here samples again."""

    def __init__(self, viewer: ViewerModel, run: "Restored", layers: OutlierLayers) -> None:
        super().__init__()
        self._viewer, self.run, self.layers = viewer, run, layers
        self.threshold = FloatSlider(
            label="Threshold",
            value=0.5,
            min=0.05,
            max=0.99,
            step=0.01,
            tooltip="Show the cores whose probability of being an outlier is above this.",
        )
        self._form = form(self.threshold)
        self.summary = plain_label()
        self.outliers, self.counts, self.traces = TableView(), TableView(), PlotSlot("TracePlot")
        self.accept_button, self.reject_button = QPushButton("Accept"), QPushButton("Reject")
        self.export_button, self.export_counts_button = (
            QPushButton("Export…"),
            QPushButton("Export…"),
        )
        self.accept_button.setToolTip("Count the selected cores as outliers, at any threshold.")
        self.reject_button.setToolTip("Leave the selected cores out of the counts.")
        for button in (self.export_button, self.export_counts_button):
            button.setToolTip("Save this table as a CSV file.")
        self._quantity = QComboBox()
        self._quantity.addItems(list(run.traces[0]) or ["outliers"])
        self.tabs = QTabWidget()
        self.tabs.setMinimumHeight(250)
        buttons = self.accept_button, self.reject_button, self.export_button
        self.tabs.addTab(_page(self.outliers, *buttons), "Outliers")
        self.tabs.addTab(_page(self.counts, self.export_counts_button), "Counts")
        self.tabs.addTab(_page(self.traces, self._quantity), "Traces")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for part in (self._form.native, self.summary, self.tabs):
            layout.addWidget(part)

        self._is_refreshing = False
        self.threshold.changed.connect(self.refresh)
        self.outliers.clicked.connect(self._centre_on)
        self.outliers.selection_changed.connect(self._select_points)
        self.accept_button.clicked.connect(lambda: self._decide_selected(ACCEPTED))
        self.reject_button.clicked.connect(lambda: self._decide_selected(REJECTED))
        self.export_button.clicked.connect(lambda: self._export("outliers.csv", self.table))
        self.export_counts_button.clicked.connect(lambda: self._export("counts.csv", self._counts))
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
        self.hide()
        self.deleteLater()

    def refresh(self) -> None:
        findings = self.run.findings
        self.table = findings.table(self.threshold.value)
        self._counts = findings.counts(self.table)
        others = [name for name in self.table if name not in _SHOWN_FIRST]
        self.outliers.show_table(self.table[_SHOWN_FIRST + others])
        self.counts.show_table(self._counts)
        self.summary.setText(findings.summary(self.table, self._counts))
        self._is_refreshing = True
        self.layers.show(self.table)
        self._is_refreshing = False
        self._declutter()

    def _declutter(self, _: Any = None) -> None:
        """Hide the labels while they would cover the picture; zooming in brings them back."""
        frame_area = np.prod(self.run.findings.bundle.shape) * self._on_screen(1) ** 2
        room = frame_area * len(self._counts) / max(len(self.table), 1)
        self.layers.points.text.visible = bool(room > _SCREEN_AREA_A_LABEL)

    def _on_screen(self, pixels: float) -> float:
        return float(
            pixels * abs(self.layers.points.extent.step[-1]) * self._viewer.scene.camera.zoom
        )

    def _centre_on(self, index: QModelIndex) -> None:
        points, dims, camera = self.layers.points, self._viewer.dims, self._viewer.scene.camera
        row = self.outliers.label(index.row())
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
        scrolled = self.outliers.currentIndex().row()
        self.refresh()
        self.outliers.selectRow(scrolled)

    def _decide(self, rows: Any, decision: str) -> None:
        for frame, core in self.table.loc[list(rows), ["frame", "core"]].to_numpy().tolist():
            self.run.findings.decisions[frame, core] = decision

    def _on_points_edited(self, event: Any) -> None:
        """Take a deleted point for a rejection, and an added one for its nearest core."""
        if self._is_refreshing or event.action not in ("added", "removed", "changed"):
            return
        findings = self.run.findings
        if event.action == "removed":
            self._decide(event.data_indices, REJECTED)
        elif event.action == "added":
            frame, place = self.layers.place_of(self.layers.points.data[-1])
            if 0 <= frame < len(findings.shifts):
                distances = np.hypot(*(findings.bundle.centres + findings.shifts[frame] - place).T)
                if distances.min() < findings.bundle.graph.spacing:
                    findings.decisions[frame, int(distances.argmin())] = ACCEPTED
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

    def _export(self, name: str, table: Any) -> None:
        if message := ask_and_save(self, name, partial(write_table, table=table)):
            self.summary.setText(message)


def _page(main: QWidget, *below: QWidget) -> QWidget:
    page, row = QWidget(), QHBoxLayout()
    layout = QVBoxLayout(page)
    layout.setContentsMargins(2, 2, 2, 2)
    layout.addWidget(main)
    layout.addLayout(row)
    for control in below:
        row.addWidget(control)
    return page
