"""Showing raw and denoised layers by turns, or side by side."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from napari.components import ViewerModel
from napari.layers import Image, Layer
from napari.utils.notifications import show_info
from qtpy.QtCore import QTimer

from napari_nlbayes.core.records import is_from_denoising
from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.layers.pairs import SHOWN_APART, denoised_layers, find_source, is_result
from napari_nlbayes.plugin.layers.stacks import record_of_layer

KEY = "K"
_GRID = ("shape", "stride", "spacing", "enabled")


class Pair(NamedTuple):
    raw: Image
    result: Image


def pairs_in_view(viewer: ViewerModel) -> list[Pair]:
    """Give each raw layer one result: the one that shows, or is selected, or else the latest."""
    found = {}
    for result in sorted(
        denoised_layers(viewer), key=lambda layer: (layer.visible, layer in viewer.layers.selection)
    ):
        if (raw := find_source(viewer, result)) is not None:
            found[raw] = Pair(raw, result)
    if not found:
        raise InputError("Open the raw image too, to compare the result with it.")
    pairs = sorted(found.values(), key=lambda pair: viewer.layers.index(pair.raw))
    return [pair for pair in pairs if pair.raw.visible or pair.result.visible] or pairs


def flip(viewer: ViewerModel) -> None:
    if is_side_by_side(viewer):
        return
    pairs, layers = pairs_in_view(viewer), viewer.layers
    # A raw layer that was opened later lies on top of its result, and hides it.
    covers = {raw: layers.index(raw) > layers.index(result) for raw, result in pairs}
    to_raw = any(result.visible and not (raw.visible and covers[raw]) for raw, result in pairs)
    shown = [] if to_raw else [pair.result for pair in pairs]
    # Error bars, residuals and other results would hide both. A channel with no raw layer stays.
    for layer in (x for x in layers if isinstance(x, Image)):
        is_lone = (
            is_result(layer) and layer.blending == "additive" and not find_source(viewer, layer)
        )
        if (is_result(layer) or is_from_denoising(record_of_layer(layer))) and not is_lone:
            _show(layer, layer in shown)
    for raw, _ in pairs:
        if to_raw or covers[raw]:
            _show(raw, to_raw)


def bind_key(viewer: ViewerModel) -> None:
    """The key outlasts the dock. One that the user has bound already is left as it is."""
    with suppress(ValueError):
        viewer.bind_key(KEY, _flip_or_explain)


@dataclass(frozen=True)
class _Arrangement:
    """The viewer as it was: each layer in order, whether it showed, and the grid."""

    viewer: ViewerModel
    layers: dict[Layer, bool]
    grid: dict[str, Any]

    def events(self) -> list[Any]:
        layers = self.viewer.layers.events
        return [layers.inserted, layers.removed, self.viewer.canvas.grid.events.enabled]

    def on_changed(self, event: Any) -> None:
        end_side_by_side(self.viewer)


# By the viewer's id, for as long as it is side by side.
_BEFORE: dict[int, _Arrangement] = {}


def is_side_by_side(viewer: ViewerModel) -> bool:
    return id(viewer) in _BEFORE


def start_side_by_side(viewer: ViewerModel) -> None:
    """Use napari's grid, whose cells share a camera. Adding or deleting a layer ends it."""
    pairs, grid = pairs_in_view(viewer), viewer.canvas.grid
    looks = {layer: layer.visible for layer in viewer.layers}
    before = _Arrangement(viewer, looks, {name: getattr(grid, name) for name in _GRID})
    _BEFORE[id(viewer)] = before
    raws, results = zip(*pairs, strict=True)
    SHOWN_APART.update(raws)
    for layer in viewer.layers:
        if layer not in (*raws, *results):
            _show(layer, False)
    for layer in (*raws, *results):
        _show(layer, True)
    _reorder(viewer, [*raws, *results])
    grid.shape, grid.stride, grid.spacing, grid.enabled = (1, 2), len(pairs), 4, True
    # Each half shows what the whole did.
    viewer.scene.camera.zoom /= 2
    # First, so that the buttons find the viewer restored.
    for event in before.events():
        event.connect(before.on_changed, position="first")


def end_side_by_side(viewer: ViewerModel) -> None:
    if (before := _BEFORE.pop(id(viewer), None)) is None:
        return
    for event in before.events():
        event.disconnect(before.on_changed)
    for name in reversed(_GRID):
        setattr(viewer.canvas.grid, name, before.grid[name])
    for layer, is_visible in before.layers.items():
        if layer in viewer.layers:
            _show(layer, is_visible)
    viewer.scene.camera.zoom *= 2
    SHOWN_APART.difference_update(before.layers)
    # Later, as napari may be halfway through adding or removing a layer.
    QTimer.singleShot(0, partial(_restore_order, before))


def _restore_order(before: _Arrangement) -> None:
    if not is_side_by_side(before.viewer):
        _reorder(before.viewer, [layer for layer in before.layers if layer in before.viewer.layers])


def _reorder(viewer: ViewerModel, first: list[Layer]) -> None:
    selected = set(viewer.layers.selection)
    for place, layer in enumerate(first):
        if (index := viewer.layers.index(layer)) != place:
            viewer.layers.move(index, place)
    viewer.layers.selection = selected


def _show(layer: Layer, is_shown: bool) -> None:
    if layer.visible != is_shown:
        layer.visible = is_shown


def _flip_or_explain(viewer: ViewerModel) -> None:
    try:
        flip(viewer)
    except InputError as error:
        show_info(str(error))
