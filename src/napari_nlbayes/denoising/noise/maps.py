"""An sCMOS camera's offset, gain and variance, which differ from pixel to pixel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.noise.model import NoiseModel

_Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class PixelMaps:
    """Finite planes in grey levels. `gain` is above zero, and `variance` is that with no light."""

    offset: _Floats
    gain: _Floats
    variance: _Floats

    def levelled(self, plane: NDArray[Any], model: NoiseModel) -> NDArray[np.float64]:
        """Return the plane as if every pixel had the model's offset and gain."""
        light: NDArray[np.float64] = plane.astype(np.float64) - self.offset
        return light * (model.gain / self.gain) + model.offset

    def excess_variance(self, model: NoiseModel) -> _Floats:
        """Return how much noisier than the model each pixel of a levelled plane is."""
        excess: _Floats = self.variance * (model.gain / self.gain) ** 2 - model.read_noise**2
        return excess.clip(0)

    def cropped(self, box: tuple[slice, slice]) -> "PixelMaps":
        return PixelMaps(self.offset[box], self.gain[box], self.variance[box])
