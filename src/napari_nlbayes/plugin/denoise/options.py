"""The Advanced section of the denoising widgets."""

import sys

from magicgui.widgets import CheckBox, ComboBox, FloatSpinBox, Widget

from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.settings import DenoiseSettings, TrainingSettings
from napari_nlbayes.plugin.common.controls import (
    Advanced,
    automatic_count,
    form,
    keep_narrow,
    seed_field,
)
from napari_nlbayes.plugin.denoise.priors import TRAIN, PriorPicker


class Options(Advanced):
    def __init__(self, *first: Widget, last: tuple[Widget, ...] = ()) -> None:
        """Put a widget's own options before and after the shared ones."""
        self.known_noise = CheckBox(
            text="Enter the detector's noise",
            tooltip="Otherwise it is measured from each channel. What you enter serves them all.",
        )
        self.gain = _grey_levels("Gain", 1, 0, "Grey levels for one photon.")
        self.offset = _grey_levels("Offset", 0, -1e6, "The grey level with no light.")
        self.read_noise = _grey_levels(
            "Read noise", 0, 0, "The standard deviation with no light, in grey levels."
        )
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
        self._detector = (self.gain, self.offset, self.read_noise)
        self.for_denoising = (self.known_noise, *self._detector, self.device)
        self.shared = (*self.for_denoising, self.steps, self.seed)
        self._form = form(*first, *self.shared, *last)
        keep_narrow(*(field for field in self._form if isinstance(field, ComboBox)))
        super().__init__(self._form.native)
        self.known_noise.changed.connect(self._show_detector)
        self._show_detector()

    def _show_detector(self) -> None:
        for field in self._detector:
            field.visible = self.known_noise.value

    def denoise_settings(self, prior: PriorPicker, uncertainty: bool = False) -> DenoiseSettings:
        trains = prior.value == TRAIN
        return DenoiseSettings(
            prior=prior.chosen(),
            train=trains,
            training_steps=(self.steps.value or None) if trains else None,
            seed=self.seed.value,
            uncertainty=uncertainty,
            noise=self._noise(),
            device=self.device.value,
        )

    def training_settings(self, preset: str, patch: int, neighbours: int) -> TrainingSettings:
        return TrainingSettings(
            preset=preset,
            patch=patch,
            neighbours=neighbours,
            steps=self.steps.value or None,
            seed=self.seed.value,
            noise=self._noise(),
            device=self.device.value,
        )

    def _noise(self) -> NoiseModel | None:
        gain, offset, read_noise = (field.value for field in self._detector)
        return NoiseModel(gain, offset, read_noise) if self.known_noise.value else None


def keep_type_box() -> CheckBox:
    return CheckBox(
        text="Save in the input's number type",
        tooltip="Files are smaller, but values are rounded and clipped. Otherwise, float32.",
    )


def _grey_levels(label: str, value: float, minimum: float, tooltip: str) -> FloatSpinBox:
    field = FloatSpinBox(label=label, value=value, min=minimum, max=1e6, tooltip=tooltip)
    # Images scaled from 0 to 1 have very small gains.
    field.native.setDecimals(6)
    return field
