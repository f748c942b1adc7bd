"""Denoising one plane: the unit of work for memory, for a file and for a cluster alike."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.dense import PlaneDenoiser
from napari_nlbayes.denoising.devices import choose_device
from napari_nlbayes.denoising.noise import NoiseModel
from napari_nlbayes.denoising.prior import Prior
from napari_nlbayes.denoising.window import NoisyPlane
from napari_nlbayes.progress import Job, finish


@dataclass(frozen=True)
class DenoisedPlane:
    """A plane's result, with its count of NaN and infinite pixels and the device's notes."""

    image: NDArray[np.float32]
    std: NDArray[np.float32] | None
    missing: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlaneTask:
    """Pixels and their noise. With no noise model, they pass through."""

    pixels: NDArray[Any]
    noise: NoiseModel | None
    uncertainty: bool

    def job(self, denoiser: PlaneDenoiser, number: int = 0, planes: int = 1) -> Job[DenoisedPlane]:
        """Denoise, counting this in the progress as plane `number` of `planes`."""
        image, std = self.pixels.astype(np.float32), None
        if self.noise is None:
            return DenoisedPlane(image, np.zeros_like(image) if self.uncertainty else None)
        plane = NoisyPlane(self.pixels, self.noise)
        means = yield from denoiser.average(plane, self.uncertainty, number, planes)
        _conserve_light(means[0], plane)
        means[0] *= self.noise.unit
        image -= means[0]
        if self.uncertainty:
            std = np.where(plane.finite, np.sqrt(means[1].clip(0)) * self.noise.unit, np.nan)
        missing = plane.finite.size - int(plane.finite.sum())
        return DenoisedPlane(image, std, missing, tuple(denoiser.notes))

    def run(self, prior: Prior, device: str) -> DenoisedPlane:
        with closing(PlaneDenoiser.on(choose_device(device), prior)) as denoiser:
            return finish(self.job(denoiser))


def _conserve_light(removed: NDArray[np.float32], plane: NoisyPlane) -> None:
    """Make the removed noise sum to zero, as a prior from other data may be biased.

    Each pixel gives back in proportion to its variance, so dark areas stay as they are.
    """
    noise = plane.noise.normalised()
    restored = plane.noise.normalise(plane.pixels) - removed
    variance = (noise.slope * restored.clip(0) + noise.dark) * plane.finite
    if total := float(variance.sum(dtype=np.float64)):
        removed -= variance * (float(removed.sum(where=plane.finite, dtype=np.float64)) / total)
