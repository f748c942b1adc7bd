"""A measurement's table and the plot of its traces."""

from typing import TYPE_CHECKING, Any

from magicgui.widgets import CheckBox, SpinBox
from qtpy.QtCore import QModelIndex, Signal
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_nlbayes.denoising.regions.traces import Trace, trace_keys
from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.common.controls import PlotSlot, button_row
from napari_nlbayes.plugin.common.table_view import TableView, led_by

if TYPE_CHECKING:
    from napari_nlbayes.denoising.regions.table import Measurement

_HEADINGS = {
    "region": "no.",
    "time_s": "s",
    "raw_standard_error": "± SE",
    "raw_dff": "ΔF/F",
    "raw_dff_standard_error": "± SE",
    "mean": "denoised",
    "standard_error": "± SE",
    "dff": "denoised ΔF/F",
    "integrated": "denoised integrated",
    "background": "denoised background",
    "area_um2": "area, µm²",
    "volume_um3": "volume, µm³",
    **{f"{axis}_um": f"{axis}, µm" for axis in "zyx"},
}
_VALUES = ("raw_dff", "raw_dff_standard_error", "raw_mean", "raw_standard_error", "mean")
_TABLE_HEIGHT, _MAX_TRACES = 130, 6


class ResultView(QWidget):
    """`row_clicked` gives a row, `changed` tells of a new table, and `refused` of a bad option."""

    row_clicked = Signal(object)
    changed = Signal()
    refused = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.view, self.plot = TableView(_HEADINGS), PlotSlot("IntensityPlot")
        self.view.setFixedHeight(_TABLE_HEIGHT)
        self.relative = CheckBox(
            text="ΔF/F; baseline frames:",
            tooltip="The change over each region's baseline, in the plot and the table.",
        )
        self.baseline = SpinBox(min=1, value=1, tooltip="F₀ is the mean of this many first frames.")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.view)
        layout.addWidget(self.plot)
        layout.addLayout(button_row(self.relative, self.baseline))
        self._plain: Measurement | None = None
        self.measurement: Measurement | None = None
        self.relative.changed.connect(self._refresh)
        self.baseline.changed.connect(self._refresh)
        self.view.selection_changed.connect(self._plot)
        self.view.clicked.connect(self._on_clicked)
        self.hide()

    @property
    def frames(self) -> int | None:
        """Those of the baseline, if ΔF/F is shown."""
        return self.baseline.value if self.relative.value and self._along() == "T" else None

    def show_measurement(self, measurement: "Measurement | None") -> None:
        self._plain = measurement
        if measurement and self._along() == "T":
            with self.baseline.changed.blocked():
                self.baseline.max = int(measurement.table["T"].max())
        self._refresh()

    def _along(self) -> str | None:
        table = self._plain.table if self._plain else {}
        return next((axis for axis in "TZ" if axis in table and table[axis].nunique() > 1), None)

    def _refresh(self) -> None:
        try:
            self.measurement = self._plain and self._plain.with_baseline(self.frames)
        except InputError as error:
            self.relative.value = False
            self.refused.emit(str(error))
            return
        self.setVisible(self.measurement is not None and not self.measurement.table.empty)
        if self.measurement and not self.measurement.table.empty:
            table = self.measurement.table.dropna(axis=1, how="all")
            places = [name for name in trace_keys(table, "") if table[name].nunique() > 1]
            places = ["time_s" if name == "T" and "time_s" in table else name for name in places]
            # Channels that are layers of their own have the image's name too.
            is_named = "channel" in places and table.channel.nunique() >= table.image.nunique()
            keys = [name for name in places if name != "image" or not is_named]
            self.view.show_table(led_by(table, list(dict.fromkeys(["region", *keys, *_VALUES]))))
            self.relative.visible = self.baseline.visible = self._along() == "T"
            self._plot()
        self.changed.emit()

    def _plot(self) -> None:
        along = self._along()
        self.plot.setVisible(along is not None)
        if along is None or self.measurement is None:
            return
        table = self.measurement.table
        varying = [name for name in trace_keys(table, along) if table[name].nunique() > 1]
        keys = varying or ["region"]
        rows = table.loc[sorted(self.view.selected_labels())]
        if rows.empty:
            # Of many slices, the middle one.
            is_middle = table.Z.quantile(0.5, "lower") == table.Z if "Z" in keys else slice(None)
            rows = table[is_middle]
        wanted = rows[keys].drop_duplicates().sort_values(keys[::-1]).head(_MAX_TRACES)
        across, across_label = _abscissa(table, along)
        value, error, up_label = _ordinate(table)
        traces = [
            Trace(_name(keys, key), *(own[name].to_numpy(float) for name in (across, value, error)))
            for key, own in table.merge(wanted).groupby(keys, sort=False, dropna=False)
        ]
        self.plot.content.show_traces(across_label, up_label, traces)

    def _on_clicked(self, index: QModelIndex) -> None:
        assert self.measurement is not None
        self.row_clicked.emit(self.measurement.table.loc[self.view.label(index.row())])


def _abscissa(table: Any, along: str) -> tuple[str, str]:
    column, label = ("time_s", "time, s") if along == "T" else ("z_um", "depth, µm")
    if table[column].notna().all():
        return column, label
    return along, "frame" if along == "T" else "slice"


def _ordinate(table: Any) -> tuple[str, str, str]:
    if table.raw_mean.isna().all():
        if "dff" in table:
            return "dff", "raw_dff_standard_error", "denoised ΔF/F"
        return "mean", "standard_error", "denoised mean"
    if "dff" in table:
        return "raw_dff", "raw_dff_standard_error", "ΔF/F"
    return "raw_mean", "raw_standard_error", "raw mean"


def _name(keys: list[str], values: tuple[Any, ...]) -> str:
    pairs = dict(zip(keys, values, strict=True))
    texts = [pairs.pop(name) for name in ("image", "channel") if name in pairs]
    numbers = [f"{'no.' if key == 'region' else key} {value:.0f}" for key, value in pairs.items()]
    return ", ".join([*numbers, *dict.fromkeys(texts)])
