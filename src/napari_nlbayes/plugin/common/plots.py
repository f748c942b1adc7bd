"""The training loss, the noise against brightness, and the chains' traces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyqtgraph
from numpy.typing import NDArray

if TYPE_CHECKING:
    from napari_nlbayes.denoising.check import ChannelCheck

# These read well on napari's dark and light themes.
_LINES, _AXES = ("#3a9ad9", "#e8833a", "#4daf7c", "#c667b8"), "#8c939e"


class _Plot(pyqtgraph.PlotWidget):  # type: ignore[misc]
    def __init__(self, across: str, up: str | None) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setStyleSheet("background: transparent")
        self.setFixedHeight(170)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.getPlotItem().setContentsMargins(0, 0, 0, 6)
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

    def show_losses(self, points: Sequence[tuple[int, float, float]]) -> None:
        steps, losses, validation_losses = zip(*points, strict=True)
        self.learning.setData(steps, losses)
        self.validation.setData(steps, validation_losses)


class NoisePlot(_Plot):
    def __init__(self) -> None:
        super().__init__("brightness", "noise SD")
        self.setToolTip(
            "The measured noise should follow the fitted curve. One colour per channel."
        )
        self.addLegend(offset=(5, 1), labelTextColor=_AXES, verSpacing=-6)

    def show_noise(self, channels: "Sequence[ChannelCheck]") -> None:
        self.clear()
        for number, channel in enumerate(channels):
            if not channel.intensity.size:
                continue
            colour = _LINES[number % len(_LINES)]
            measured, fitted = (None, None) if number else ("measured", "fitted")
            dots = {"symbol": "o", "symbolSize": 6, "symbolBrush": colour, "symbolPen": None}
            self.plot(channel.intensity, channel.variance**0.5, pen=None, name=measured, **dots)
            levels = np.linspace(channel.intensity.min(), channel.intensity.max())
            self.plot(levels, channel.model.variance(levels) ** 0.5, pen=colour, name=fitted)


class TracePlot(_Plot):
    def __init__(self) -> None:
        super().__init__("sweep", None)
        self.setToolTip(
            "One line per chain. After the first fifth, they should overlap and be level."
        )

    def show_chains(self, chains: NDArray[np.float64]) -> None:
        self.clear()
        for number, chain in enumerate(chains):
            self.plot(chain, pen=_LINES[number % len(_LINES)])
