"""The Advanced section of the Fibre outliers widget."""

from magicgui.widgets import CheckBox, ComboBox, FloatSpinBox, Widget

from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.io.coordinates import ORIGINS
from napari_nlbayes.plugin.common.controls import (
    Advanced,
    automatic_count,
    form,
    keep_narrow,
    seed_field,
)


class FibreOptions(Advanced):
    def __init__(self, *first: Widget) -> None:
        self.outliers = ComboBox(
            label="Look for",
            choices=[
                ("Bright and dark", "both"),
                ("Bright only", "bright"),
                ("Dark only", "dark"),
                ("Nothing; just smooth", "none"),
            ],
            tooltip="Stained bacteria are bright. Broken cores and dirt are dark.",
        )
        self.spacing = FloatSpinBox(
            label="Core spacing",
            max=100,
            step=0.1,
            tooltip="For a vendor's export, which shows no cores: how far apart they are.",
        )
        self.spacing.native.setSuffix(" pixels")
        self.spacing.native.setSpecialValueText("Measure it")
        self.clustered = CheckBox(
            text="Objects cover several cores",
            tooltip="For the published model. The adaptive one always expects this.",
        )
        self.model = ComboBox(
            label="Model",
            choices=[("Adaptive", "adaptive"), ("Published", "published"), ("Median", "median")],
            tooltip="The published model and the median filter are for comparison.",
        )
        self.readout = ComboBox(
            label="Read",
            choices=[("Each core's spot", "spot"), ("Its nearest pixel", "pixel")],
            tooltip="A core's whole spot is less noisy than one pixel of it.",
        )
        self.align = CheckBox(
            text="Follow a shifted bundle",
            value=True,
            tooltip="Read the cores where they are, if the probe has moved a little.",
        )
        self.interpolation = ComboBox(
            label="Interpolate",
            choices=[("Linearly", "linear"), ("By natural neighbours", "natural")],
            tooltip="Natural neighbours are smoother, and take seconds for each frame.",
        )
        self.sweeps = automatic_count("Sweeps", 100_000, "Raise it if you are told to.")
        self.seed = seed_field()
        self.csv_order = ComboBox(
            label="CSV order",
            choices=[("From the header", None), ("x, y", "xy"), ("y, x (row, column)", "yx")],
            tooltip="The order of the two columns in a file of centres that has no header.",
        )
        self.csv_origin = ComboBox(
            label="CSV origin",
            choices=[("Automatic", None), *((f"{v:g} ({k})", v) for k, v in ORIGINS.items())],
            tooltip="The first pixel's coordinate. Automatic goes by the program that saved it.",
        )
        fields = list(vars(self).values())
        keep_narrow(*(field for field in fields if isinstance(field, ComboBox)))
        self._form = form(*first, *fields)
        super().__init__(self._form.native)
        self.model.changed.connect(self._update)
        self._update()

    def _update(self) -> None:
        self.clustered.enabled = self.model.value == "published"

    def chosen(self) -> FrameSettings:
        sampler = SamplerSettings(
            self.model.value,
            self.outliers.value,
            self.clustered.value,
            self.seed.value,
            sweeps=self.sweeps.value or None,
        )
        return FrameSettings(
            sampler, self.readout.value, self.interpolation.value, self.align.value
        )
