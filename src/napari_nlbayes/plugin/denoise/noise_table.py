"""Fields for the gain, offset and read noise of each channel."""

from magicgui.widgets import LineEdit, SpinBox
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QGridLayout, QLabel, QWidget

from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.errors import InputError

_COLUMNS = {
    "Gain": "Grey levels for one photon.",
    "Offset": "The grey level with no light.",
    "Read noise": "The standard deviation with no light, in grey levels.",
}
_MAX_CHANNELS = 40
_HEADING_ROWS = 2


class NoiseTable(QWidget):
    """Text fields, since a spin box would round what is typed."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.channels = SpinBox(
            min=1,
            max=_MAX_CHANNELS,
            value=1,
            tooltip="One row serves every channel. Otherwise give each its own, in their order.",
        )
        self.rows: list[list[LineEdit]] = []
        self._labels: list[QLabel] = []
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.addWidget(QLabel("Channels"), 0, 0, 1, 2)
        self._grid.addWidget(self.channels.native, 0, 2, 1, 2)
        for column, name in enumerate(_COLUMNS, 1):
            self._grid.addWidget(QLabel(name), 1, column)
            self._grid.setColumnStretch(column, 1)
        self.channels.changed.connect(self._show_rows)
        self._show_rows()

    def models(self) -> tuple[NoiseModel, ...]:
        rows = (map(_number, row, _COLUMNS) for row in self.rows[: self.channels.value])
        return tuple(NoiseModel(gain, offset, read_noise) for gain, offset, read_noise in rows)

    def _show_rows(self) -> None:
        count = self.channels.value
        while len(self.rows) < count:
            self._add_row()
        for number, (label, row) in enumerate(zip(self._labels, self.rows, strict=True), 1):
            label.setText(str(number) if count > 1 else "All")
            for part in (label, *(field.native for field in row)):
                part.setVisible(number <= count)
        self.changed.emit()

    def _add_row(self) -> None:
        place = _HEADING_ROWS + len(self.rows)
        pairs = zip(("", "0", "0"), _COLUMNS.values(), strict=True)
        self.rows.append([LineEdit(value=text, tooltip=tooltip) for text, tooltip in pairs])
        self._labels.append(QLabel())
        self._grid.addWidget(self._labels[-1], place, 0)
        for column, field in enumerate(self.rows[-1], 1):
            self._grid.addWidget(field.native, place, column)
            field.native.textChanged.connect(self.changed)


def _number(field: LineEdit, name: str) -> float:
    try:
        return float(field.value.replace(",", "."))
    except ValueError as error:
        raise InputError(f"Enter each {name.lower()} as a number, under Advanced.") from error
