"""A detector's calibration, which is saved and used again."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from napari_nlbayes.denoising.noise.maps import PixelMaps
from napari_nlbayes.denoising.noise.model import NoiseModel


@dataclass(frozen=True, eq=False)
class Detector:
    """The noise of each channel. One of a single channel serves them all.

    Attributes
    ----------
    maps
        For each channel, its pixels' own offsets, gains and variances, or None.
    """

    models: tuple[NoiseModel, ...]
    maps: tuple[PixelMaps | None, ...] = field(default=(), repr=False)
    name: str = ""

    @property
    def checksum(self) -> str:
        digest = hashlib.sha256(repr(self.models).encode())
        for maps in filter(None, self.maps):
            for plane in (maps.offset, maps.gain, maps.variance):
                digest.update(plane.tobytes())
        return digest.hexdigest()

    def summary(self) -> dict[str, Any]:
        """Return what a run's record says of it, as plain JSON types."""
        return {"name": self.name, "checksum": self.checksum, "has_maps": any(self.maps)}
