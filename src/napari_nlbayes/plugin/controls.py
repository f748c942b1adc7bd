"""Small controls that several widgets use."""

from collections.abc import Callable, Mapping
from pathlib import Path

from magicgui.widgets import ComboBox, Container, LineEdit, PushButton, SpinBox, Widget
from napari.layers import Image
from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFileDialog,
    QHBoxLayout,
    QLabel,
    QVBoxLayout,
    QWidget,
)

from napari_nlbayes.errors import explain
from napari_nlbayes.plugin.layers import stack_of
from napari_nlbayes.stack import AXES, AXES_HELP

SAFETENSORS = "*.safetensors;;All files (*)"


def plain_label() -> QLabel:
    """Return a wrapping label that never takes a layer's or file's name for markup."""
    label = QLabel()
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    return label


def form(*fields: Widget) -> Container[Widget]:
    """Stack labelled fields with no margin, so that they line up with the rest of the dock."""
    container = Container[Widget](widgets=fields)
    container.margins = (0, 0, 0, 0)
    return container


def button_row(*buttons: PushButton) -> QHBoxLayout:
    row = QHBoxLayout()
    for button in buttons:
        row.addWidget(button.native)
    return row


def automatic_count(label: str, most: int, tooltip: str) -> SpinBox:
    """Return a field for a length of run, in which zero leaves it to the method."""
    return SpinBox(label=label, min=0, max=most, step=100, tooltip=f"0 is automatic. {tooltip}")


def keep_narrow(*boxes: ComboBox) -> None:
    """Stop a long name from widening the dock."""
    for box in boxes:
        policy = QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        box.native.setSizeAdjustPolicy(policy)
        box.native.setMinimumContentsLength(14)


def optional_axes() -> LineEdit:
    field = LineEdit(label="Axes", tooltip=f"Leave empty to use each image's own. {AXES_HELP}.")
    field.native.setPlaceholderText("Automatic")
    return field


def ask_where(parent: QWidget, stem: str, formats: Mapping[str, str]) -> Path | None:
    """Ask for a file to write, in one of the formats: their names with their suffixes."""
    suffixes = {f"{name} (*{suffix})": suffix for name, suffix in formats.items()}
    dialog = QFileDialog(parent, f"Save {stem}", filter=";;".join(suffixes))
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    # With a default suffix, the dialog asks about replacing the file that is really written.
    dialog.setDefaultSuffix(next(iter(formats.values())))
    dialog.filterSelected.connect(lambda chosen: dialog.setDefaultSuffix(suffixes[chosen]))
    dialog.selectFile(stem)
    return Path(dialog.selectedFiles()[0]) if dialog.exec() else None


def ask_and_save(parent: QWidget, name: str, save: Callable[[Path], None]) -> str | None:
    """Ask where to save a file. Return what to tell the user, unless they backed out."""
    stem, suffix = Path(name).stem, Path(name).suffix
    if (path := ask_where(parent, stem, {stem.capitalize(): suffix})) is None:
        return None
    try:
        save(path)
    except (ValueError, OSError) as error:
        return explain(error)
    return f"Saved {path.name}."


class Advanced(QWidget):
    """Controls that stay hidden until the user asks for them."""

    def __init__(self, *parts: QWidget) -> None:
        super().__init__()
        self.toggle = QCheckBox("Show advanced options")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.toggle)
        for part in parts:
            layout.addWidget(part)
            part.hide()
            self.toggle.toggled.connect(part.setVisible)


class AxesField(LineEdit):
    """A layer's guessed axes, for the user to correct. `summary` spells them out."""

    def __init__(self, guess: Callable[[Image], str]) -> None:
        super().__init__(label="Axes", tooltip=f"One letter for each dimension: {AXES_HELP}.")
        self.summary = plain_label()
        self._guess = guess
        self._subject: tuple[Image, tuple[int, ...]] | None = None
        self.changed.connect(self._describe)

    def follow(self, layer: Image | None) -> None:
        """Guess afresh if the layer or its shape has changed."""
        subject = None if layer is None else (layer, tuple(layer.data.shape))
        if subject != self._subject:
            self._subject = subject
            self.value = "" if layer is None else self._guess(layer)
        self._describe()

    def _describe(self) -> None:
        if self._subject is None:
            self.summary.setText("Open an image, or try File > Open Sample > NL-Bayes.")
            return
        try:
            stack = stack_of(self._subject[0], self.value)
        except ValueError as error:
            self.summary.setText(str(error))
            return
        sizes = zip(stack.shape, stack.axes, strict=True)
        self.summary.setText(" × ".join(f"{size} {AXES[axis]}" for size, axis in sizes))
