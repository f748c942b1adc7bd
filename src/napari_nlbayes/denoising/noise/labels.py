"""Telling masks and label images, which have no noise, from images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.noise.blind.blocks import NoNoiseError
from napari_nlbayes.stack import middle_of

_EXAMINED_SIDE = 2048
# Of the pixels that differ from one beside them. Noise of any strength leaves far more alone.
_MIN_LONE_SHARE, _MIN_SOLID_SHARE = 0.005, 0.02


def refuse_labels(plane: NDArray[Any]) -> None:
    """Raise a `NoNoiseError` for a mask or a label image."""
    plane = middle_of(plane, _EXAMINED_SIDE)
    if min(plane.shape) < 3:
        return
    centre = plane[1:-1, 1:-1]
    height, width = centre.shape
    alike = sum(
        plane[y : y + height, x : x + width] == centre for y in range(3) for x in range(3)
    ) + np.zeros(centre.shape, np.uint8)
    values, edges = centre[alike > 0], np.count_nonzero((alike > 0) & (alike < 9))
    if not edges:
        return
    # Sparse photons leave solid areas too, but only of black.
    above = (centre > values.min()) | (np.ptp(values) == 0)
    is_painted = np.count_nonzero(above & (alike == 9)) > _MIN_SOLID_SHARE * edges
    if not is_painted or np.mean(alike[above & (alike > 0)] == 1) > 0.5:
        return
    # Noise leaves many pixels alone, whereas each label does so once at most.
    levels, lone = len(np.unique(values)), np.count_nonzero(above & (alike == 1))
    could_be_labels = lone < levels and not (values % 1).any()
    if levels <= 2 or could_be_labels or lone < _MIN_LONE_SHARE * edges:
        raise NoNoiseError(
            "This is a mask or a label image: its areas are constant, so it has no noise to remove."
        )
