"""The live plot of training and validation loss."""

import pyqtgraph

# Both read well on napari's dark and light themes.
_LEARNING, _VALIDATION, _AXES = "#3a9ad9", "#e8833a", "#8c939e"


class LossPlot(pyqtgraph.PlotWidget):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setStyleSheet("background: transparent")
        self.setFixedHeight(170)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.setToolTip("Lower is better. The prior with the lowest validation loss is kept.")
        for side, title in (("bottom", "step"), ("left", "loss")):
            axis = self.getAxis(side)
            axis.enableAutoSIPrefix(False)
            axis.setTextPen(_AXES)
            axis.setLabel(title)
        self.addLegend(offset=(-5, 1), labelTextColor=_AXES)
        self.learning = self.plot(pen=pyqtgraph.mkPen(_LEARNING, width=2), name="training")
        self.validation = self.plot(pen=pyqtgraph.mkPen(_VALIDATION, width=2), name="validation")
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
