"""The Advanced section of the denoising widgets."""

import sys

from magicgui.widgets import CheckBox, ComboBox, Widget
from napari.components import ViewerModel

from napari_nlbayes.denoising.settings import DenoiseSettings, TrainingSettings
from napari_nlbayes.plugin.common.controls import (
    Advanced,
    automatic_count,
    form,
    keep_narrow,
    seed_field,
)
from napari_nlbayes.plugin.denoise.noise_picker import NoisePicker
from napari_nlbayes.plugin.denoise.priors import TRAIN, PriorPicker


class Options(Advanced):
    def __init__(self, viewer: ViewerModel, *first: Widget, last: tuple[Widget, ...] = ()) -> None:
        """Put a widget's own options before and after the shared ones."""
        self.noise = NoisePicker(viewer)
        self.known_noise = self.noise.is_known
        self.gain, self.offset, self.read_noise = self.noise.table.rows[0]
        self.steps = automatic_count(
            "Training steps",
            1_000_000,
            "It then trains for as long as the amount of data supports.",
        )
        self.seed = seed_field()
        gpu = ("Apple GPU", "mps") if sys.platform == "darwin" else ("NVIDIA GPU", "cuda")
        self.device = ComboBox(
            label="Compute on",
            choices=[("Automatic", "auto"), ("CPU", "cpu"), gpu],
            tooltip="Automatic uses an NVIDIA graphics card if there is one.",
        )
        self.for_denoising = (self.noise, self.device)
        self.shared = (*self.for_denoising, self.steps, self.seed)
        # Entered values are not among them, as they end with the images that they were for.
        self.lasting = (self.device, self.steps, self.seed, self.noise.file, self.noise)
        self._form = form(*first, self.device, self.steps, self.seed, *last)
        keep_narrow(*(field for field in self._form if isinstance(field, ComboBox)))
        super().__init__(self.noise, self._form.native)

    def denoise_settings(
        self,
        prior: PriorPicker,
        uncertainty: bool = False,
        *,
        keep_defects: bool,
        adjacent_planes: bool,
    ) -> DenoiseSettings:
        trains = prior.value == TRAIN
        return DenoiseSettings(
            prior=prior.chosen(),
            train=trains,
            training_steps=(self.steps.value or None) if trains else None,
            seed=self.seed.value,
            uncertainty=uncertainty,
            keep_defects=keep_defects,
            adjacent_planes=adjacent_planes,
            noise=self.noise.chosen(),
            device=self.device.value,
        )

    def training_settings(self, preset: str, patch: int, neighbours: int) -> TrainingSettings:
        return TrainingSettings(
            preset=preset,
            patch=patch,
            neighbours=neighbours,
            steps=self.steps.value or None,
            seed=self.seed.value,
            noise=self.noise.chosen(),
            device=self.device.value,
        )


def keep_type_box() -> CheckBox:
    return CheckBox(
        text="Save in the input's number type",
        tooltip="Files are smaller, but rounding can bring grain back. Otherwise, float32.",
    )


def keep_defects_box() -> CheckBox:
    return CheckBox(
        text="Keep hot and dead pixels",
        tooltip="Otherwise they are filled in from their neighbours.",
    )


def adjacent_planes_box() -> CheckBox:
    return CheckBox(
        text="Use adjacent slices and frames",
        value=True,
        tooltip="It gives a cleaner result. Without it, each plane has only its own photons.",
    )
