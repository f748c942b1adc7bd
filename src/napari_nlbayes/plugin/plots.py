"""The training loss and the chains' traces."""

import numpy as np
import pyqtgraph
from numpy.typing import NDArray

# These read well on napari's dark and light themes.
_LINES, _AXES = ("#3a9ad9", "#e8833a", "#4daf7c", "#c667b8"), "#8c939e"


class _Plot(pyqtgraph.PlotWidget):  # type: ignore[misc]
    def __init__(self, across: str, up: str | None) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setStyleSheet("background: transparent")
        self.setFixedHeight(170)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        for side, title in (("bottom", across), ("left", up)):
            axis = self.getAxis(side)
            axis.enableAutoSIPrefix(False)
            axis.setTextPen(_AXES)
            axis.setLabel(title)


class LossPlot(_Plot):
    def __init__(self) -> None:
        super().__init__("step", "loss")
        self.setToolTip("Lower is better. The prior with the lowest validation loss is kept.")
        self.addLegend(offset=(-5, 1), labelTextColor=_AXES)
        self.learning = self.plot(pen=pyqtgraph.mkPen(_LINES[0], width=2), name="training")
        self.validation = self.plot(pen=pyqtgraph.mkPen(_LINES[1], width=2), name="validation")
        self.points: list[tuple[int, float, float]] = []

    def restart(self) -> None:
        self.points.clear()
        self.learning.clear()
        self.validation.clear()

    def add(self, step: int, loss: float, validation_loss: float) -> None:
        self.points.append((step, loss, validation_loss))
        steps, losses, validation_losses = zip(*self.points, strict=True)
        self.learning.setData(steps, losses)
        self.validation.setData(steps, validation_losses)


class TracePlot(_Plot):
    def __init__(self) -> None:
        super().__init__("sweep", None)
        self.setToolTip(
            "One line a chain. After the first fifth, they should overlap and be level."
        )

    def show_chains(self, chains: NDArray[np.float64]) -> None:
        self.clear()
        for number, chain in enumerate(chains):
            self.plot(chain, pen=_LINES[number % len(_LINES)])
