"""Which raw layer each result belongs to. The two keep the same contrast."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from napari.components import ViewerModel
from napari.layers import Image

from napari_nlbayes.denoising.noise.detector import Detector
from napari_nlbayes.denoising.pairing import is_raw_of
from napari_nlbayes.plugin.layers.stacks import (
    guess_layer_axes,
    raw_layers,
    record_of_layer,
    stack_of,
)
from napari_nlbayes.records import looks_denoised

_LINKED = ("contrast_limits", "gamma", "colormap")
_SOURCES: WeakKeyDictionary[Image, Image] = WeakKeyDictionary()
# Raw layers that are shown beside their results, and so need not give way to them.
SHOWN_APART: WeakSet[Image] = WeakSet()
# The calibrations that were used or dropped, by checksum. A record cannot hold their maps.
DETECTORS: dict[str, Detector] = {}


def is_result(layer: Image) -> bool:
    return looks_denoised(record_of_layer(layer), layer.name)


def denoised_layers(viewer: ViewerModel) -> list[Image]:
    """List the results, whether they were made here or opened from a file."""
    images = (layer for layer in viewer.layers if isinstance(layer, Image))
    return [layer for layer in images if is_result(layer)]


def link(viewer: ViewerModel, result: Image, source: Image) -> None:
    """An additive source also shows by turns with its results, as on screen they would add up."""
    _SOURCES[result] = source
    for name in _LINKED:
        if getattr(result, name) != getattr(source, name):
            setattr(result, name, getattr(source, name))
        for layer in (result, source):
            getattr(layer.events, name).connect(_share_look)
    result.events.visible.connect(_take_turns)
    viewer.layers.events.removed.connect(_give_way)


def linked_source(result: Image) -> Image | None:
    """It may have been deleted from the viewer."""
    source = _SOURCES.get(result)
    return source if source is not None and source.data.shape == result.data.shape else None


def find_source(viewer: ViewerModel, result: Image) -> Image | None:
    """Return the open raw layer of a result. If they are not linked yet, pixels are compared."""
    if (source := linked_source(result)) is not None and source in viewer.layers:
        return source
    denoised = stack_of(result, axes := guess_layer_axes(result))
    for layer in raw_layers(viewer):
        if layer.data.shape == result.data.shape and is_raw_of(stack_of(layer, axes), denoised):
            link(viewer, result, layer)
            return layer
    return None


def _results_of(source: Image) -> list[Image]:
    return [result for result, own in _SOURCES.items() if own is source]


def _share_look(event: Any) -> None:
    changed = event.source
    source = _SOURCES.get(changed, changed)
    for layer in (source, *_results_of(source)):
        if getattr(layer, event.type) != (value := getattr(changed, event.type)):
            setattr(layer, event.type, value)


def _take_turns(event: Any) -> None:
    source = _SOURCES.get(event.source)
    if source is None or source.blending != "additive" or source in SHOWN_APART:
        return
    results = _results_of(source)
    if event.source.visible:
        for other in results:
            if other.visible and other is not event.source:
                other.visible = False
    source.visible = not any(result.visible for result in results)


def _give_way(event: Any) -> None:
    source = _SOURCES.get(event.value)
    if source is not None and source.blending == "additive" and event.value.visible:
        event.value.visible = False
    _SOURCES.pop(event.value, None)
