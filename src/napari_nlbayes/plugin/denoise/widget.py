"""The Denoise widget."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from magicgui.widgets import CheckBox, PushButton
from napari.components import ViewerModel
from napari.layers import Image

from napari_nlbayes.denoising.noise.channels import KnownNoise
from napari_nlbayes.denoising.noise.detector import describe
from napari_nlbayes.denoising.run.verdict import FINE
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.errors import InputError, explain
from napari_nlbayes.jobs import Job
from napari_nlbayes.plugin.common.controls import (
    BUSY,
    AxesField,
    block,
    button_row,
    form,
    keep_narrow,
    plain_label,
)
from napari_nlbayes.plugin.common.dialogs import ask_where
from napari_nlbayes.plugin.common.job_widget import JobWidget
from napari_nlbayes.plugin.common.layer_picker import LayerPicker
from napari_nlbayes.plugin.denoise import jobs
from napari_nlbayes.plugin.denoise.check_panel import CheckPanel
from napari_nlbayes.plugin.denoise.jobs import LayerResult
from napari_nlbayes.plugin.denoise.lazy_view import LazyView
from napari_nlbayes.plugin.denoise.options import Options, keep_defects_box, keep_type_box
from napari_nlbayes.plugin.denoise.preview import Preview
from napari_nlbayes.plugin.denoise.priors import PRIORS, PriorPicker, save_prior_button
from napari_nlbayes.plugin.denoise.runs import DenoiseRun
from napari_nlbayes.plugin.layers.results import add_result, stand_in
from napari_nlbayes.plugin.layers.stacks import SelectedImage, guess_layer_axes, select_images
from napari_nlbayes.plugin.measure.panel import RegionPanel

_IMAGE_FORMATS = {"OME-TIFF": ".ome.tif", "ImageJ TIFF": ".tif", "OME-Zarr": ".ome.zarr"}


class DenoiseWidget(JobWidget):
    """Tick layers and pick a prior; get denoised layers or a file."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.layers = LayerPicker(napari_viewer)
        self.axes = AxesField(guess_layer_axes)
        self.prior = PriorPicker()
        self.uncertainty = CheckBox(
            text="Add error bars",
            tooltip="A layer with each pixel's standard deviation, and a way to measure regions.",
        )
        self.previewing = CheckBox(
            text="Preview",
            tooltip="Denoise just what is in view, as you pan and move the sliders. "
            "Press Denoise before you measure.",
        )
        self.preview, self.preview_status = Preview(napari_viewer, self), plain_label()
        self.keep_type, self.keep_defects = keep_type_box(), keep_defects_box()
        self.file_button = PushButton(
            text="Denoise to a file…", tooltip="For stacks of any size: planes go straight to disk."
        )
        self.options = Options(
            napari_viewer, self.axes, last=(self.keep_defects, self.keep_type, self.file_button)
        )
        self.run_button = PushButton(text="Denoise", tooltip="Add a denoised copy of each image.")
        self.save_button = save_prior_button()
        self.check = CheckPanel(napari_viewer, self.panel)
        self.regions = RegionPanel(napari_viewer, self.panel)
        self._form = form(self.prior, self.prior.file, self.save_button)
        keep_narrow(self.prior)
        self.lay_out(
            self.layers,
            self.axes.summary,
            self._form,
            button_row(self.previewing, self.uncertainty),
            self.preview_status,
            self.options.noise.notice,
            self.options,
            self.run_button,
            self.panel,
            button_row(self.check.button, self.copy_button),
            self.check.defects_button,
            self.check,
            self.regions,
        )

        self.prior.follow_registry(self)
        self.layers.changed.connect(self._on_changed)
        for field in (
            self.axes,
            self.prior,
            self.prior.file,
            self.previewing,
            self.keep_defects,
            *self.options.for_denoising,
        ):
            field.changed.connect(self._on_changed)
        self.preview.said.connect(self.preview_status.setText)
        self.preview.dismissed.connect(self._end_preview)
        self.run_button.changed.connect(lambda: self._run(None))
        self.file_button.changed.connect(self._run_to_file)
        self.save_button.changed.connect(self._save_prior)
        self.panel.busy_changed.connect(self._update)
        self.refresh_layers()

    def refresh_layers(self) -> None:
        self.regions.refresh()
        self.check.refresh()
        self._update()

    def stop_work(self) -> None:
        super().stop_work()
        self._end_preview()

    def _update(self) -> None:
        layers, idle = self.layers.value, not self.panel.is_busy
        self.axes.follow(layers[0] if layers else None, has_choice=self.layers.count() > 0)
        self.options.noise.follow(frozenset(layer.unique_id for layer in layers))
        self.layers.setVisible(self.layers.count() > 0)
        self.save_button.visible = self.prior.value in PRIORS.priors
        self.preview_status.setVisible(self.previewing.value)
        self._form.enabled = self.uncertainty.enabled = idle
        self.layers.setEnabled(idle)
        self.options.setEnabled(idle)
        reason = BUSY if not idle else "" if layers else self.axes.summary.text()
        for button in (self.run_button, self.file_button, self.previewing):
            block(button, reason)

    def _on_changed(self) -> None:
        self._update()
        if not (self.previewing.value and self.layers.value):
            self._end_preview()
            return
        try:
            images, settings = self._selected(), self._settings(uncertainty=False)
            pairs = (zip(i.layers, i.channels, strict=True) for i in images)
            stacks = dict(pair for own in pairs for pair in own)
            self.preview.follow(stacks, settings, jobs.noise_by_layer(images, settings.noise))
        except InputError as error:
            self.preview.stop()
            self.preview_status.setText(explain(error))

    def _end_preview(self) -> None:
        self.previewing.value = False
        self.preview.stop()

    def _selected(self) -> list[SelectedImage]:
        """The field's axes serve every layer whose guessed ones are the first layer's."""
        layers = self.layers.value
        guesses = [guess_layer_axes(layer) for layer in layers]
        return select_images(
            layers, [self.axes.value if own == guesses[0] else own for own in guesses]
        )

    def _settings(self, uncertainty: bool) -> DenoiseSettings:
        keep_defects = self.keep_defects.value
        return self.options.denoise_settings(self.prior, uncertainty, keep_defects=keep_defects)

    def _run_to_file(self) -> None:
        if target := ask_where(self, "denoised", _IMAGE_FORMATS):
            self._run(target)

    def _run(self, target: Path | None) -> None:
        self._end_preview()
        self.panel.start(partial(self._make_job, target), partial(self._show_results, target))

    def _make_job(self, target: Path | None) -> Job[list[LayerResult | None]]:
        self._inputs, images = self.layers.value, self._selected()
        settings = self._settings(self.uncertainty.value)
        self._started = images, settings
        # As soon as training ends, so that cancelling the denoising does not lose the prior.
        keep_prior = self.panel.relay(PRIORS.add)
        if target is None:
            return jobs.denoise(images, settings, keep_prior)
        if self.uncertainty.value:
            raise InputError("A file holds no error bars; untick them, or press Denoise.")
        if len(images) > 1:
            raise InputError("A file holds one image; tick one, or use Batch for many.")
        return jobs.denoise_to(target, self.keep_type.value, images[0], settings, keep_prior)

    def _show_results(
        self, target: Path | None, outcomes: list[LayerResult | None]
    ) -> Iterator[None]:
        images, settings = self._started
        sources = [layer for image in images for layer in image.layers]
        results = {s: result for s, result in zip(sources, outcomes, strict=True) if result}
        layers = []
        for source, result in results.items():
            layers.append(self._add(source, result))
            yield
            if settings.uncertainty:
                self._add_error_bars(source, result)
                self.regions.add(layers[-1], result.denoised)
                yield
        self.viewer.layers.selection = {x for x in layers if x in self.viewer.layers}
        lines = [f"Added {layers[0].name if len(layers) == 1 else f'{len(layers)} layers'}."]
        lines += [f"It is saved as {target.name}."] if target else []
        lines += [f"{s.name} has no noise to remove." for s in sources if s not in results]
        self.panel.say("\n".join(lines + _remarks(list(results.values()), settings.noise)))
        self.check.offer(results, layers)
        first = next(iter(results.values()))
        self.copy_button.offer(
            DenoiseRun(
                images,
                [result.denoised.record for result in results.values()],
                partial(PRIORS.file_of, settings, self, first.denoised.prior),
                settings,
                bool(target) and self.keep_type.value,
                bool(target or first.lazy),
            )
        )

    def _add(self, source: Image, result: LayerResult) -> Image:
        denoised = result.denoised
        layer = add_result(self.viewer, source, denoised.image, denoised.record, "denoised")
        stand_in(self.viewer, layer, source)
        if result.lazy:
            LazyView(self.viewer, layer, result.lazy, is_wanted=True)
        else:
            layer.visible = True
        return layer

    def _add_error_bars(self, source: Image, result: LayerResult) -> None:
        # No pixel's error is much larger than its noise.
        top = max(m.variance(source.contrast_limits[1]) for m in result.denoised.noise if m) ** 0.5
        record = {**result.denoised.record, "quantity": "standard deviation"}
        look = {
            "colormap": "inferno",
            "contrast_limits": (0, top or 1),
            "gamma": 1,
            "blending": "translucent",
        }
        layer = add_result(self.viewer, source, result.denoised.std, record, "SD", **look)
        if result.lazy:
            LazyView(self.viewer, layer, result.lazy, is_wanted=False)

    def _save_prior(self) -> None:
        if message := PRIORS.ask_and_save(PRIORS.priors[self.prior.value], self):
            self.panel.say(message)


def _remarks(results: list[LayerResult], known: KnownNoise) -> list[str]:
    lines, models = [], [model for result in results for model in result.denoised.noise if model]
    if any(result.lazy for result in results):
        lines.append("Planes are denoised as you look at them, or when you save them.")
    if known:
        lines.append(describe(known))
    elif len(models) == 1:
        lines.append(
            f"Noise: gain {models[0].gain:.3g}, and SD {models[0].read_noise:.3g} "
            f"at the dark level of {models[0].offset:.4g}."
        )
    if correlation := max(max(model.correlation) for model in models):
        lines.append(f"Adjacent pixels' noise is correlated ({correlation:.2f}).")
    if zooms := [zoom for result in results for zoom in result.denoised.record["zoom"] if zoom]:
        lines.append(
            f"It was enlarged {max(zooms[0]):.2g}×, and is denoised on its original pixels."
        )
    if all(result.denoised.verdict == FINE for result in results):
        lines.append("Checked: what was removed looks like noise.")
    notes = (note for result in results for note in result.denoised.notes)
    return lines + list(dict.fromkeys(notes))
