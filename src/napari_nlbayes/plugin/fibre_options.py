"""The Advanced section of the Fibre outliers widget."""

from magicgui.widgets import CheckBox, ComboBox, SpinBox

from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.io.centres_csv import ORIGINS
from napari_nlbayes.plugin.controls import Advanced, automatic_count, form, keep_narrow


class FibreOptions(Advanced):
    def __init__(self) -> None:
        self.outliers = ComboBox(
            label="Look for",
            choices=[
                ("Bright and dark", "both"),
                ("Bright only", "bright"),
                ("Dark only", "dark"),
                ("Nothing; just smooth", "none"),
            ],
        )
        self.clustered = CheckBox(text="Objects cover several cores")
        self.model = ComboBox(
            label="Model",
            choices=[("Adaptive", "adaptive"), ("Published", "published"), ("Median", "median")],
            tooltip="The published model and the median filter are for comparison.",
        )
        self.readout = ComboBox(
            label="Read", choices=[("Each core's spot", "spot"), ("Its nearest pixel", "pixel")]
        )
        self.align = CheckBox(text="Follow a shifted bundle", value=True)
        self.interpolation = ComboBox(
            label="Interpolate",
            choices=[("Linearly", "linear"), ("By natural neighbours", "natural")],
            tooltip="Natural neighbours are smoother, and take seconds for each frame.",
        )
        self.sweeps = automatic_count("Sweeps", 100_000, "Raise it if chains do not settle.")
        self.seed = SpinBox(label="Seed", min=0, max=999_999)
        self.csv_order = ComboBox(
            label="CSV order",
            choices=[("From the header", None), ("x, y", "xy"), ("y, x (row, column)", "yx")],
        )
        self.csv_origin = ComboBox(
            label="CSV origin",
            choices=[("Automatic", None), *((f"{v:g} ({k})", v) for k, v in ORIGINS.items())],
            tooltip="The first pixel's coordinate. Automatic is 0, or 0.5 for ImageJ.",
        )
        fields = list(vars(self).values())
        keep_narrow(*(field for field in fields if isinstance(field, ComboBox)))
        self._form = form(*fields)
        super().__init__(self._form.native)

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
