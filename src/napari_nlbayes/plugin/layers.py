"""Between napari's layers and stacks."""

from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image
from numpy.typing import NDArray

from napari_nlbayes.stack import AXES, Stack, check_axes, guess_axes

METADATA_KEY = "nlbayes"

_AXIS_NAMES = {"time": "T", "frame": "T", "depth": "Z", "slice": "Z", "channel": "C", "ch": "C"}
_INHERITED = (
    "scale", "translate", "rotate", "shear", "affine", "units", "axis_labels",
    "contrast_limits", "gamma", "blending", "opacity", "interpolation2d", "rgb",
)  # fmt: skip


def noisy_layers(viewer: ViewerModel) -> list[Image]:
    """List the image layers, except our results, whose noise is gone."""
    images = (layer for layer in viewer.layers if isinstance(layer, Image))
    return [layer for layer in images if METADATA_KEY not in layer.metadata]


def full_resolution(layer: Image) -> Any:
    return layer.data[0] if layer.multiscale else layer.data


def guess_layer_axes(layer: Image) -> str:
    """Trust the layer's axis labels if they all make sense, and else go by its shape."""
    shape = tuple(full_resolution(layer).shape)
    labels = [_AXIS_NAMES.get(label.lower(), label.upper()) for label in layer.axis_labels]
    axes = "".join(label if label in AXES else "?" for label in labels) + ("S" if layer.rgb else "")
    try:
        check_axes(axes, shape)
    except ValueError:
        return guess_axes(shape, rgb=layer.rgb)
    return axes


def stack_of(layer: Image, axes: str) -> Stack:
    return Stack(full_resolution(layer), axes.strip().upper(), name=layer.name)


def add_result(
    viewer: ViewerModel, source: Image, pixels: NDArray[np.float32], record: dict[str, Any]
) -> Image:
    """Add a layer that overlays its source and is displayed in the same way."""
    inherited = {name: getattr(source, name) for name in _INHERITED}
    inherited["affine"] = source.affine.affine_matrix
    layer = Image(
        pixels,
        name=f"{source.name} denoised",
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
