"""The pixels of an image that a Shapes layer covers, wherever each layer is placed."""

from typing import Any

import numpy as np
from napari.layers import Image, Shapes
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.layers.coordinates import in_data_of, plane_axes
from napari_nlbayes.stack import Stack


def shapes_mask(layer: Shapes, image: Image, stack: Stack) -> NDArray[np.bool_]:
    """Return the pixels of a plane that any shape covers, whichever plane it was drawn in."""
    mask = np.zeros(stack.plane_shape, bool)
    for outline, kind in zip(layer.data, layer.shape_type, strict=True):
        mask |= filled_shape(in_data_of(image, layer, outline), kind, stack)
    if not mask.any():
        raise InputError(f"{layer.name} marks nothing on {image.name}; draw a shape in it.")
    return mask


def filled_shape(outline: NDArray[Any], kind: str, stack: Stack) -> NDArray[np.bool_]:
    shape = Shapes([outline[:, plane_axes(stack.axes)]], shape_type=kind)
    mask: NDArray[np.bool_] = shape.to_masks(stack.plane_shape)[0]
    return mask
