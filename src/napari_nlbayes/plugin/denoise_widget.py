"""The Denoise widget."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from magicgui.widgets import CheckBox, ComboBox, PushButton
from napari.components import ViewerModel
from napari.layers import Image

from napari_nlbayes.plugin import jobs
from napari_nlbayes.plugin.controls import (
    AxesField,
    ask_and_save,
    ask_where,
    button_row,
    form,
    keep_narrow,
)
from napari_nlbayes.plugin.job_widget import JobWidget
from napari_nlbayes.plugin.layers import add_result, guess_layer_axes, show_result, stack_of
from napari_nlbayes.plugin.lazy_view import LazyView
from napari_nlbayes.plugin.options import Options, keep_type_box
from napari_nlbayes.plugin.priors import FILE_NAME, SHELF, PriorPicker
from napari_nlbayes.plugin.region_panel import RegionPanel
from napari_nlbayes.progress import Job, Progress

if TYPE_CHECKING:
    from napari_nlbayes.denoising.pipeline import Denoised

_IMAGE_FORMATS = {"OME-TIFF": ".ome.tif", "ImageJ TIFF": ".tif", "OME-Zarr": ".ome.zarr"}


class DenoiseWidget(JobWidget):
    """Pick a layer and a prior; get a denoised layer or file."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.layer = ComboBox(label="Image", choices=self.layer_choices)
        self.axes = AxesField(guess_layer_axes)
        self.prior = PriorPicker()
        self.uncertainty = CheckBox(
            text="Add error bars",
            tooltip="A layer with each pixel's standard deviation, and a way to measure regions.",
        )
        self.regions = RegionPanel(napari_viewer, self.panel)
        self.keep_type = keep_type_box()
        self.options = Options(self.keep_type)
        self.run_button = PushButton(text="Denoise")
        self.file_button = PushButton(
            text="Denoise to a file…", tooltip="For stacks of any size: planes go straight to disk."
        )
        self.save_button = PushButton(text="Save prior…")
        self._form = form(self.layer, self.axes, self.prior, self.prior.file)
        self._form.native.layout().insertWidget(2, self.axes.summary)
        keep_narrow(self.layer, self.prior)
        for part in (
            self._form.native,
            self.save_button.native,
            self.uncertainty.native,
            self.options,
        ):
            self.column.addWidget(part)
        self.column.addLayout(button_row(self.run_button, self.file_button))
        self.column.addWidget(self.panel)
        self.column.addWidget(self.regions)

        if (active := napari_viewer.layers.selection.active) in self.layer.choices:
            self.layer.value = active
        self.prior.follow_shelf(self)
        for field in (self.layer, self.prior):
            field.changed.connect(self._update)
        self.run_button.changed.connect(lambda: self._run(None))
        self.file_button.changed.connect(self._run_to_file)
        self.save_button.changed.connect(self._save_prior)
        self.panel.busy_changed.connect(self._update)
        self.panel.progressed.connect(self._keep_trained_prior)
        self.refresh_layers()

    def refresh_layers(self) -> None:
        self.layer.reset_choices()
        self.regions.refresh()
        self._update()

    def _update(self) -> None:
        layer, idle = self.layer.value, not self.panel.is_busy
        self.axes.follow(layer)
        self.save_button.visible = self.prior.value in SHELF.priors
        self._form.enabled = self.uncertainty.enabled = idle
        self.options.setEnabled(idle)
        self.run_button.enabled = self.file_button.enabled = idle and layer is not None

    def _run(self, target: Path | None) -> None:
        self.panel.start(partial(self._make_job, target), partial(self._show_result, target))

    def _run_to_file(self) -> None:
        if target := ask_where(self, "denoised", _IMAGE_FORMATS):
            self._run(target)

    def _make_job(self, target: Path | None) -> "Job[Denoised]":
        self._inputs = [self.layer.value]
        stack = stack_of(self.layer.value, self.axes.value)
        prior, chosen = self.prior.chosen(), self.options.chosen()
        if target:
            return jobs.denoise_to(target, self.keep_type.value, stack, prior, chosen)
        return jobs.denoise(stack, prior, chosen, self.uncertainty.value)

    def _keep_trained_prior(self, progress: Progress) -> None:
        # As soon as training ends, so that cancelling the denoising does not lose it.
        if progress.fraction == 1 and (best := getattr(progress, "best", None)):
            SHELF.add(best)

    def _show_result(self, target: Path | None, result: "Denoised") -> None:
        (source,) = self._inputs
        layer = add_result(self.viewer, source, result.image, result.record, "denoised")
        lines = [f"Added {layer.name}."]
        if result.std is not None:
            self._add_error_bars(source, result)
            self.regions.add(layer, result)
            self.viewer.layers.selection.active = layer
        if target:
            lines.append(f"It is saved as {target.name}.")
        if result.on_demand:
            LazyView(self.viewer, source, layer, result.on_demand)
            lines.append("Its planes are denoised as you look at them, or when you save it.")
        else:
            show_result(layer, source, True)
        if len(result.noise) == 1 and (noise := result.noise[0]):
            lines.append(
                f"Noise: gain {noise.gain:.3g}, and SD {noise.read_noise:.3g} "
                f"at the dark level of {noise.offset:.4g}."
            )
            if noise.spectrum:
                lines.append(
                    f"Adjacent pixels' noise is correlated ({max(noise.correlation):.2f})."
                )
        self.panel.say("\n".join([*lines, *result.notes]))

    def _add_error_bars(self, source: Image, result: "Denoised") -> None:
        # No pixel's error is much larger than its noise.
        top = max(m.variance(source.contrast_limits[1]) for m in result.noise if m) ** 0.5
        record = {**result.record, "quantity": "standard deviation"}
        look = {
            "colormap": "inferno",
            "contrast_limits": (0, top or 1),
            "gamma": 1,
            "blending": "translucent",
        }
        layer = add_result(self.viewer, source, result.std, record, "SD", **look)
        if result.on_demand:
            LazyView(self.viewer, None, layer, result.on_demand)

    def _save_prior(self) -> None:
        if message := ask_and_save(self, FILE_NAME, SHELF.priors[self.prior.value].save):
            self.panel.say(message)
