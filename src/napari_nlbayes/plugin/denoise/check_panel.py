"""The part of the Denoise widget that checks a result without ground truth."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from magicgui.widgets import PushButton
from napari.components import ViewerModel
from napari.layers import Image, Labels
from napari.utils.colormaps import DirectLabelColormap
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_nlbayes.plugin.common.controls import BUSY, PlotSlot, block, plain_label
from napari_nlbayes.plugin.common.job_panel import JobPanel
from napari_nlbayes.plugin.denoise import jobs
from napari_nlbayes.plugin.denoise.jobs import LayerResult
from napari_nlbayes.plugin.denoise.lazy_view import LazyView
from napari_nlbayes.plugin.layers.results import add_result, placement

if TYPE_CHECKING:
    from napari_nlbayes.denoising.check import Check

_SDS_SHOWN = 2


class CheckPanel(QWidget):
    """The verdict and the plot. The owner places the buttons, and the job runs in its panel."""

    def __init__(self, viewer: ViewerModel, panel: JobPanel) -> None:
        super().__init__()
        self._viewer, self._panel = viewer, panel
        self._results: dict[Image, LayerResult] = {}
        self._residuals: list[Image] = []
        self.button = PushButton(
            text="Check the result",
            tooltip="Show what was removed, and the noise that was measured.",
        )
        self.defects_button = PushButton(
            text="Show defective pixels",
            tooltip="Add a layer of the hot pixels, dead pixels and cosmic rays that were found.",
        )
        self.verdict, self.plot = plain_label(), PlotSlot("NoisePlot")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.verdict)
        layout.addWidget(self.plot)
        self.button.changed.connect(self._run)
        self.defects_button.changed.connect(self._add_defects)
        panel.busy_changed.connect(self.refresh)
        self.offer({})

    def offer(self, results: dict[Image, LayerResult], layers: Sequence[Image] = ()) -> None:
        """Take the latest run's results, by their sources, for as long as any of `layers` lasts."""
        self._results, self._layers, self._residuals = results, layers, []
        self.refresh()

    def refresh(self) -> None:
        if not any(layer in self._viewer.layers for layer in self._layers):
            self._results, self._layers, self._residuals = {}, (), []
        self.button.visible = bool(self._results)
        self.defects_button.visible = bool(self._with_defects())
        is_checked = any(layer in self._viewer.layers for layer in self._residuals)
        done = "This result has been checked." if is_checked else ""
        block(self.button, BUSY if self._panel.is_busy else done)
        self.setVisible(bool(self._residuals))

    def _with_defects(self) -> dict[Image, LayerResult]:
        """A lazy result's defects are not counted yet, so it may have some."""
        return {
            source: result
            for source, result in self._results.items()
            if result.lazy or result.denoised.record["defective_pixels"]
        }

    def _add_defects(self) -> None:
        for source, result in self._with_defects().items():
            defects = result.denoised.defects
            marks = (defects.any(axis=-1) if source.rgb else defects).astype(np.uint8)
            colours = {None: "transparent", 1: "magenta"}
            self._viewer.add_layer(
                Labels(
                    marks,
                    name=f"{source.name} defects",
                    colormap=DirectLabelColormap(color_dict=colours),
                    opacity=1,
                    **placement(source),
                )
            )

    def _run(self) -> None:
        results = self._results
        self._panel.start(lambda: jobs.check(list(results.values())), partial(self._show, results))

    def _show(self, results: dict[Image, LayerResult], checks: "list[Check]") -> Iterator[None]:
        pairs = list(zip(results.items(), checks, strict=True))
        # The worst comes last, and so lies on top.
        ranked = sorted(pairs, key=lambda pair: pair[1].worst.severity)
        worst = ranked[-1][1]
        for (source, result), check in ranked:
            layer = self._add_residual(source, result, check)
            self._residuals.append(layer)
            yield
            if result.lazy:
                LazyView(self._viewer, layer, result.lazy, is_wanted=check is worst)
            else:
                layer.visible = check is worst
            yield
        if len({check.explanation for check in checks}) == 1:
            self.verdict.setText(worst.explanation)
        else:
            lines = (f"{source.name}: {check.explanation}" for (source, _), check in pairs)
            self.verdict.setText("\n".join(lines))
        self.plot.content.show_noise([channel for check in checks for channel in check.channels])
        self._panel.say("Added the residual, which should look like noise alone.")
        self.refresh()

    def _add_residual(self, source: Image, result: LayerResult, check: "Check") -> Image:
        limit = (
            _SDS_SHOWN
            * max(
                own.model.variance(np.quantile(source.contrast_limits, 0.3))
                for own in check.channels
            )
            ** 0.5
        )
        look = {"colormap": "gray", "gamma": 1, "blending": "translucent", "opacity": 1}
        record = {**result.denoised.record, "quantity": "residual"}
        return add_result(
            self._viewer, source, check.residual, record, "residual",
            contrast_limits=(-limit, limit), **look,
        )  # fmt: skip
