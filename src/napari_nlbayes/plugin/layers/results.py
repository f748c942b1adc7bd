"""Layers for results, drawn over their sources and displayed like them."""

from collections.abc import Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image

from napari_nlbayes.plugin.layers.stacks import (
    METADATA_KEY,
    ORIGIN_KEY,
    guess_layer_axes,
    origin_of,
    stack_of,
)

_PLACEMENT = ("scale", "translate", "rotate", "shear", "units", "axis_labels")
_DISPLAY = ("colormap", "contrast_limits", "gamma", "blending", "opacity", "interpolation2d")


def placement(layer: Image) -> dict[str, Any]:
    """Return the settings that put another layer exactly over this one."""
    settings = {name: getattr(layer, name) for name in _PLACEMENT}
    return settings | {"affine": layer.affine.affine_matrix}


def display(layer: Image) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in _DISPLAY}


def add_result(
    viewer: ViewerModel,
    source: Image,
    pixels: Any,
    record: Mapping[str, Any],
    suffix: str,
    **look: Any,
) -> Image:
    """Add a layer that overlays its source and is displayed in the same way.

    It starts hidden, as napari fetches a plane of a visible layer at once.
    """
    inherited = display(source) | placement(source)
    guessed = guess_layer_axes(source)
    stack = stack_of(source, guessed)
    origin = origin_of(stack, source.name, stack.name)
    origin["scene"] = source.metadata.get(ORIGIN_KEY, {}).get("scene", source.name)
    if record.get("axes", guessed) != guessed and source.rgb == ("S" in record["axes"]):
        inherited["axis_labels"] = tuple(record["axes"].removesuffix("S"))
    layer = Image(
        pixels,
        name=f"{source.name} {suffix}",
        metadata={METADATA_KEY: {**record, "source": stack.name}, ORIGIN_KEY: origin},
        rgb=source.rgb,
        multiscale=False,
        visible=False,
        cache=False,
        **(inherited | look),
    )
    viewer.add_layer(layer)
    return layer
