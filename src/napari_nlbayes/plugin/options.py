"""The Advanced section of the denoising widgets."""

import sys
from dataclasses import dataclass

from magicgui.widgets import CheckBox, ComboBox, FloatSpinBox, SpinBox, Widget

from napari_nlbayes.denoising.noise import NoiseModel
from napari_nlbayes.plugin.controls import Advanced, automatic_count, form


@dataclass(frozen=True)
class Chosen:
    """The section's values at the moment that a job starts."""

    noise: NoiseModel | None
    steps: int | None
    seed: int
    device: str


class Options(Advanced):
    def __init__(self, *own: Widget) -> None:
        """Put a widget's own options above the shared ones."""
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
            "Training steps", 1_000_000, "Automatic takes as many as the amount of data supports."
        )
        self.seed = SpinBox(
            label="Seed", min=0, max=999_999, tooltip="The same seed repeats a training."
        )
        gpu = ("Apple GPU", "mps") if sys.platform == "darwin" else ("NVIDIA GPU", "cuda")
        self.device = ComboBox(
            label="Compute on",
            choices=[("Automatic", "auto"), ("CPU", "cpu"), gpu],
            tooltip="Automatic uses an NVIDIA graphics card if there is one.",
        )
        detector = [self.gain, self.offset, self.read_noise]
        self._form = form(*detector, self.steps, self.seed, self.device)
        self._own = [field if isinstance(field, CheckBox) else form(field) for field in own]
        parts = (*self._own, self.known_noise, self._form)
        super().__init__(*(part.native for part in parts))
        for field in detector:
            field.enabled = False
            self.known_noise.native.toggled.connect(field.native.setEnabled)

    def chosen(self) -> Chosen:
        detector = (self.gain.value, self.offset.value, self.read_noise.value)
        noise = NoiseModel(*detector) if self.known_noise.value else None
        return Chosen(noise, self.steps.value or None, self.seed.value, self.device.value)


def keep_type_box() -> CheckBox:
    return CheckBox(
        text="Save in the input's number type",
        tooltip="Files are smaller, but values are rounded and clipped. Otherwise, float32.",
    )


def _grey_levels(label: str, value: float, least: float, tooltip: str) -> FloatSpinBox:
    field = FloatSpinBox(label=label, value=value, min=least, max=1e6, tooltip=tooltip)
    # Images scaled from 0 to 1 have very small gains.
    field.native.setDecimals(6)
    return field
