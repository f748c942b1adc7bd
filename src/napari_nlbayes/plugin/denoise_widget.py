"""The Denoise widget."""

from pathlib import Path
from typing import TYPE_CHECKING

from magicgui.widgets import ComboBox, FileEdit, PushButton
from napari.components import ViewerModel

from napari_nlbayes.plugin import jobs
from napari_nlbayes.plugin.controls import (
    SAFETENSORS,
    AxesField,
    ask_and_save,
    form,
    keep_narrow,
)
from napari_nlbayes.plugin.job_widget import JobWidget
from napari_nlbayes.plugin.layers import add_result, guess_layer_axes, stack_of
from napari_nlbayes.plugin.options import Options
from napari_nlbayes.plugin.priors import FILE_NAME, SHELF
from napari_nlbayes.progress import Job, Progress

if TYPE_CHECKING:
    from napari_nlbayes.denoising.pipeline import Denoised
    from napari_nlbayes.denoising.prior import Prior

TRAIN_NOW = "Train one on this layer"
FROM_FILE = "Load from a file"


class DenoiseWidget(JobWidget):
    """Pick a layer and a prior; get a denoised layer."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.layer = ComboBox(label="Image", choices=self.layer_choices)
        self.axes = AxesField(guess_layer_axes)
        self.prior = ComboBox(
            label="Prior",
            choices=lambda _: [TRAIN_NOW, FROM_FILE, *SHELF.priors],
            tooltip="What clean images look like, learnt from noisy ones. Training takes up to a "
            "minute or so; the prior then serves other images of similar specimens.",
        )
        self.prior_file = FileEdit(label="File", filter=SAFETENSORS)
        self.options = Options()
        self.run_button = PushButton(text="Denoise")
        self.save_button = PushButton(text="Save prior…")
        self._form = form(self.layer, self.axes, self.prior, self.prior_file)
        self._form.native.layout().insertWidget(2, self.axes.summary)
        keep_narrow(self.layer, self.prior)
        for part in (self._form.native, self.save_button.native, self.options):
            self.column.addWidget(part)
        self.column.addWidget(self.run_button.native)
        self.column.addWidget(self.panel)

        if (active := napari_viewer.layers.selection.active) in self.layer.choices:
            self.layer.value = active
        if SHELF.priors:
            self.prior.value = list(SHELF.priors)[-1]
        for field in (self.layer, self.prior):
            field.changed.connect(self._update)
        SHELF.added.connect(self._select_prior)
        self.run_button.changed.connect(self._run)
        self.save_button.changed.connect(self._save_prior)
        self.panel.busy_changed.connect(self._update)
        self.panel.progressed.connect(self._keep_trained_prior)
        self._update()

    def refresh_layers(self) -> None:
        self.layer.reset_choices()
        self._update()

    def _select_prior(self, name: str) -> None:
        self.prior.reset_choices()
        self.prior.value = name

    def _update(self) -> None:
        layer, idle = self.layer.value, not self.panel.is_busy
        self.axes.follow(layer)
        self.prior_file.visible = self.prior.value == FROM_FILE
        self.save_button.visible = self.prior.value in SHELF.priors
        self._form.enabled = idle
        self.options.setEnabled(idle)
        self.run_button.enabled = idle and layer is not None

    def _run(self) -> None:
        self.panel.start(self._make_job, self._show_result)

    def _make_job(self) -> "Job[Denoised]":
        self._inputs = [self.layer.value]
        stack = stack_of(self.layer.value, self.axes.value)
        return jobs.denoise(stack, self._chosen_prior(), self.options.chosen())

    def _chosen_prior(self) -> "Prior | Path | None":
        if self.prior.value != FROM_FILE:
            return SHELF.priors.get(self.prior.value)
        if not (name := self.prior_file.line_edit.value.strip()):
            raise ValueError("Choose a prior file first.")
        return Path(name)

    def _keep_trained_prior(self, progress: Progress) -> None:
        # As soon as training ends, so that cancelling the denoising does not lose it.
        if progress.fraction == 1 and (best := getattr(progress, "best", None)):
            SHELF.add(best)

    def _show_result(self, result: "Denoised") -> None:
        layer = add_result(self.viewer, self._inputs[0], result.image, result.record, "denoised")
        lines = [f"Added {layer.name}."]
        if len(result.noise) == 1 and (noise := result.noise[0]):
            lines.append(
                f"Noise: gain {noise.gain:.3g}, and SD {noise.read_noise:.3g} "
                f"at the dark level of {noise.offset:.4g}."
            )
        self.panel.say("\n".join([*lines, *result.notes]))

    def _save_prior(self) -> None:
        if message := ask_and_save(self, FILE_NAME, SHELF.priors[self.prior.value].save):
            self.panel.say(message)
