"""Denoising one plane: the unit of work for memory, for a file and for a cluster alike."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.inference.error_bars import error_variance
from napari_nlbayes.denoising.inference.grouping import Grouping
from napari_nlbayes.denoising.inference.tiling import PlaneDenoiser
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import colour
from napari_nlbayes.denoising.patches.adjacent import Lenders, Step
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.priors.compact.model import lenders_help
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.jobs import Job, finish, part_of

_Floats = NDArray[np.float32]

_STAGE, _FIRST_PASS_SHARE = "Denoising", 0.75
# The non-local pass sees one plane's photons alone, so it counts for less beside a stack's.
_GROUP_WEIGHT, _GROUP_WEIGHT_IN_STACKS = 0.5, 0.15


@dataclass(frozen=True)
class DenoisedPlane:
    """A plane's result, with its count of NaN and infinite pixels and what computed it."""

    image: _Floats
    std: _Floats | None
    missing: int = 0
    notes: tuple[str, ...] = ()
    device: str | None = None


@dataclass(frozen=True)
class PlaneTask:
    """Pixels, their noise and the planes beside them. With no noise model, they pass through."""

    pixels: NDArray[Any]
    noise: NoiseModel | None
    uncertainty: bool
    adjacent: tuple[tuple[Step, NDArray[Any]], ...] = ()

    def job(self, denoiser: PlaneDenoiser) -> Job[DenoisedPlane]:
        image, std = self.pixels.astype(np.float32), None
        if self.noise is None:
            return DenoisedPlane(image, np.zeros_like(image) if self.uncertainty else None)
        noise, prior = self.noise, denoiser.backend.prior
        plane = yield from denoiser.call(lambda: self._prepare(noise, prior))
        first_pass = denoiser.average(plane, self.uncertainty)
        means = yield from part_of(first_pass, _STAGE, 0, _FIRST_PASS_SHARE)
        removed = means[0]
        if prior.geometry.group:
            grouping = Grouping(
                plane.pixels, plane.pixels - removed, plane.noise, prior.geometry.group
            )
            second = yield from part_of(denoiser.regroup(grouping), _STAGE, _FIRST_PASS_SHARE, 1)
            weight = _GROUP_WEIGHT_IN_STACKS if plane.lenders.planes else _GROUP_WEIGHT
            removed = removed + weight * (second - removed)
        if self.uncertainty:
            variance = error_variance(means, plane.noise.variance(plane.pixels - removed))
            std = np.where(plane.finite, np.sqrt(variance) * plane.unit, np.nan)
        _conserve_light(removed, plane)
        image -= colour(removed, noise.spectrum) * plane.unit
        missing = plane.finite.size - int(plane.finite.sum())
        return DenoisedPlane(
            image, std, missing, tuple(denoiser.notes), str(denoiser.backend.device)
        )

    def run(self, prior: Prior, device: str, precision: str) -> DenoisedPlane:
        with closing(PlaneDenoiser.on(device, prior, precision)) as denoiser:
            return finish(self.job(denoiser))

    def _prepare(self, noise: NoiseModel, prior: Prior) -> NoisyPlane:
        plane = NoisyPlane(self.pixels, noise, prior.geometry, self.adjacent)
        if plane.lenders.planes and not lenders_help(plane, prior):
            plane.lenders = Lenders()
        return plane


def _conserve_light(removed: _Floats, plane: NoisyPlane) -> None:
    """Make the removed noise sum to zero, as a prior from other data may be biased.

    Each pixel gives back in proportion to its variance, so dark areas stay as they are.
    """
    variance = plane.noise.variance(plane.pixels - removed) * plane.finite
    if total := float(variance.sum(dtype=np.float64)):
        removed -= variance * (float(removed.sum(where=plane.finite, dtype=np.float64)) / total)
