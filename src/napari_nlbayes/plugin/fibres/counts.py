"""A review's counts for each frame, as a table and as a plot over time."""

from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_nlbayes.plugin.common.controls import PlotSlot
from napari_nlbayes.plugin.common.table_view import TableView, led_by

_COLUMNS = ["frame", "bright_objects", "left_out", "bright_low", "bright_high", "bright_per_mm2"]
_HEADINGS = {
    "bright_objects": "bright",
    "bright_low": "95% from",
    "bright_high": "to",
    "bright_per_mm2": "per mm²",
}


class Counts(QWidget):
    """Plots the objects of one kind. The plot is slow to import, so it waits until it is seen."""

    picked = Signal(int)

    def __init__(self, kind: str, is_video: bool) -> None:
        super().__init__()
        self.table, self.plot = TableView(_HEADINGS), PlotSlot("CountPlot")
        self._column, self._is_video, self._has_plot = f"{kind}_objects", is_video, False
        self._counts: Any = None
        self._frame = 0
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.plot)
        layout.addWidget(self.table)
        self.plot.setVisible(is_video)
        self.table.clicked.connect(lambda index: self.picked.emit(self.table.label(index.row())))

    def show_counts(self, counts: Any) -> None:
        self._counts = counts
        self.table.show_table(led_by(counts, _COLUMNS))
        if self._has_plot:
            self.plot.content.show_counts(
                *(counts[x].to_numpy() for x in (self._column, "left_out"))
            )

    def show_frame(self, frame: int) -> None:
        self._frame = frame
        if self._has_plot:
            self.plot.content.show_frame(frame)

    def showEvent(self, event: Any) -> None:
        if self._is_video and not self._has_plot:
            self._has_plot = True
            self.plot.content.picked.connect(self.picked)
            self.show_counts(self._counts)
            self.show_frame(self._frame)
        super().showEvent(event)
