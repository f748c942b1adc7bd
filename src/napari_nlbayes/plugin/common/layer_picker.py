"""A list in which the user ticks the images and channels to work on."""

from typing import Any

from napari.components import ViewerModel
from napari.layers import Image
from qtpy.QtCore import QSize, Qt, Signal
from qtpy.QtWidgets import QListWidget, QListWidgetItem, QSizePolicy

from napari_nlbayes.plugin.layers.stacks import MAX_CHANNELS_SHOWN, are_channels, raw_layers

_MAX_ROWS_SHOWN = 5
_TICKS = {True: Qt.CheckState.Checked, False: Qt.CheckState.Unchecked}


class LayerPicker(QListWidget):
    """Follows napari's selection, but a click on one ticked channel leaves the others ticked."""

    changed = Signal()

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self._layers: list[Image] = []
        self._ticked: list[Image] = []
        self.setToolTip("Tick the raw images, or the channels of one, to use together.")
        self.setSelectionMode(QListWidget.SelectionMode.NoSelection)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        # napari's themes draw an empty box in the list's own colour.
        self.setStyleSheet("::indicator:unchecked { border: 1px solid #8c939e; margin: 1px }")
        self.itemChanged.connect(self._on_ticked)
        events = viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed, events.reordered):
            event.connect(self._list_layers)
        viewer.layers.selection.events.changed.connect(self._follow_selection)
        self._list_layers()
        self._follow_selection()

    def sizeHint(self) -> QSize:
        rows = min(max(self.count(), 1), _MAX_ROWS_SHOWN)
        height = max(self.sizeHintForRow(0), self.fontMetrics().height())
        return QSize(0, rows * height + 2 * self.frameWidth() + 2)

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()

    @property
    def value(self) -> list[Image]:
        return list(self._ticked)

    @value.setter
    def value(self, layers: list[Image]) -> None:
        before, self._layers = self._ticked, self._available()
        self._ticked = [layer for layer in self._layers if layer in layers]
        self.clear()
        for layer in self._layers:
            item = QListWidgetItem(layer.name)
            item.setCheckState(_TICKS[layer in layers])
            self.addItem(item)
        self.updateGeometry()
        if self._ticked != before:
            self.changed.emit()

    def _available(self) -> list[Image]:
        return raw_layers(self._viewer)

    def _is_selected(self, layer: Image) -> bool:
        return layer in self._viewer.layers.selection

    def _list_layers(self, _: Any = None) -> None:
        available = self._available()
        kept = [layer for layer in self._ticked if layer in available]
        # With none ticked by choice, none is ticked for the user.
        is_by_choice = not self._ticked and self._layers
        self.value = kept or ([] if is_by_choice else self._with_channels(available[-1:]))

    def _follow_selection(self, _: Any = None) -> None:
        selected = [x for x in self._available() if self._is_selected(x)]
        if len(selected) > 1:
            self.value = selected
        elif selected and selected[0] not in self._ticked:
            self.value = self._with_channels(selected)

    def _with_channels(self, layers: list[Image]) -> list[Image]:
        """Add the other channels of the same image, unless it is a spectrum of many."""
        available = self._available()
        channels = [other for x in layers for other in available if are_channels(x, other)]
        return layers + channels if len(channels) <= MAX_CHANNELS_SHOWN else layers

    def _on_ticked(self, item: QListWidgetItem) -> None:
        clicked, is_ticked = self._layers[self.row(item)], item.checkState() == _TICKS[True]
        self._ticked = [
            x for x in self._layers if (is_ticked if x is clicked else x in self._ticked)
        ]
        self.changed.emit()
