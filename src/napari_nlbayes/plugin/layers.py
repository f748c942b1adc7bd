"""Between napari's layers and stacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image
from numpy.typing import NDArray

from napari_nlbayes.stack import AXES, Stack, check_axes, guess_axes

METADATA_KEY = "nlbayes"

_AXIS_NAMES = {"time": "T", "frame": "T", "depth": "Z", "slice": "Z", "channel": "C", "ch": "C"}
_PLACEMENT = ("scale", "translate", "rotate", "shear", "units", "axis_labels")
_DISPLAY = ("contrast_limits", "gamma", "blending", "opacity", "interpolation2d", "rgb")


def raw_layers(viewer: ViewerModel) -> list[Image]:
    """List the image layers, except our own results."""
    images = (layer for layer in viewer.layers if isinstance(layer, Image))
    return [layer for layer in images if METADATA_KEY not in layer.metadata]


def full_resolution(layer: Image) -> Any:
    return layer.data[0] if layer.multiscale else layer.data


def guess_layer_axes(layer: Image, by_shape: Callable[..., str] = guess_axes) -> str:
    """Trust the layer's axis labels if they all make sense, and else go by its shape."""
    shape = tuple(full_resolution(layer).shape)
    labels = [_AXIS_NAMES.get(label.lower(), label.upper()) for label in layer.axis_labels]
    axes = "".join(label if label in AXES else "?" for label in labels) + ("S" if layer.rgb else "")
    try:
        check_axes(axes, shape)
    except ValueError:
        return by_shape(shape, rgb=layer.rgb)
    return axes


def stack_of(layer: Image, axes: str) -> Stack:
    return Stack(full_resolution(layer), axes.strip().upper(), name=layer.name)


def placement(layer: Image) -> dict[str, Any]:
    """Return the settings that put another layer exactly over this one."""
    settings = {name: getattr(layer, name) for name in _PLACEMENT}
    return settings | {"affine": layer.affine.affine_matrix}


def add_result(
    viewer: ViewerModel,
    source: Image,
    pixels: NDArray[np.float32],
    record: dict[str, Any],
    suffix: str,
) -> Image:
    """Add a layer that overlays its source and is displayed in the same way."""
    inherited = {name: getattr(source, name) for name in _DISPLAY} | placement(source)
    layer = Image(
        pixels,
        name=f"{source.name} {suffix}",
        colormap=source.colormap,
        metadata={METADATA_KEY: {**record, "source": source.name}},
        multiscale=False,
        **inherited,
    )
    viewer.add_layer(layer)
    # An additive result would be summed on screen with the noise that it replaces.
    if source.blending == "additive":
        source.visible = False
    return layer
