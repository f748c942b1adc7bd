"""Confirming a blind noise fit against the residual that it gives, and fitting again if need be."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.inference.plane import DenoisedPlane, PlaneDenoiser, PlaneTask
from napari_nlbayes.denoising.noise.blind.blocks import Blocks
from napari_nlbayes.denoising.noise.blind.survey import survey_noise
from napari_nlbayes.denoising.noise.channels import NoisyStack
from napari_nlbayes.denoising.noise.fit import Sample
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.readout import PlaneNoise
from napari_nlbayes.denoising.noise.sampling import STAGE
from napari_nlbayes.denoising.patches.planes import NormalisedPlane
from napari_nlbayes.denoising.priors.prior import bundled_prior
from napari_nlbayes.denoising.run.verdict import MAX_EXCESS_NOISE, MAX_STRUCTURE
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress, as_job, finish

_SIDE = 128
_MAX_REFITS = 3


class ConfirmedStack(NoisyStack):
    """A stack whose fits are tried out on a part of one plane before they are used."""

    def _confirmed(self, sample: Sample) -> Job[PlaneNoise]:
        model = yield from as_job(lambda: _confirm(sample), Progress(STAGE))
        return replace(sample.noise, model=model)


def _confirm(sample: Sample) -> NoiseModel:
    part = _brightest_part(max(sample.planes, key=lambda plane: np.isfinite(plane).sum()))
    model, blind = sample.noise.model, sample.noise.model
    trial = _denoise(part, model)
    for _ in range(_MAX_REFITS):
        if _disagreement(trial) <= 1:
            return model
        with suppress(InputError):
            refitted = _fit_residual(part, trial.image, model)
            again = _denoise(part, refitted)
            if _disagreement(again) < _disagreement(trial):
                model, trial = refitted, again
                continue
        break
    # A fit to one small part is worth less than that to the whole, unless it settles the matter.
    return model if _disagreement(trial) <= 1 else blind


def _brightest_part(plane: NDArray[Any]) -> NDArray[Any]:
    """Most of a result's error lies where there is most light."""
    rows, columns = (
        np.linspace(0, max(size - _SIDE, 0), size // _SIDE + 1).astype(int) for size in plane.shape
    )
    parts = (plane[y : y + _SIDE, x : x + _SIDE] for y in rows for x in columns)
    darkest = np.nanmin(plane)
    return max(parts, key=lambda part: np.nansum(part - darkest))


def _denoise(part: NDArray[Any], model: NoiseModel) -> DenoisedPlane:
    return finish(_denoiser().job(PlaneTask(NormalisedPlane(part, PlaneNoise(model)))))


@cache
def _denoiser() -> PlaneDenoiser:
    """Always the same, so that a fit does not depend on a run's prior or device."""
    prior = bundled_prior()
    quick = replace(prior, geometry=replace(prior.geometry, group=0))
    return PlaneDenoiser(quick, DenoiseSettings(device="cpu", precision="float32"))


def _disagreement(trial: DenoisedPlane) -> float:
    """Return 1 at the limit of what a run calls fine."""
    report = trial.report
    return max(report.excess_noise / MAX_EXCESS_NOISE, (report.structure / MAX_STRUCTURE) ** 0.1)


def _fit_residual(noisy: NDArray[Any], clean: NDArray[Any], model: NoiseModel) -> NoiseModel:
    """The specimen has left the residual, and the result gives each pixel's brightness."""
    # Two frames whose mean is the result, and whose difference is the residual.
    half = (noisy - clean) / 2**0.5
    blocks = Blocks.of([[clean + half, clean - half]])
    refitted = survey_noise(blocks, model.spectrum).model
    return replace(refitted, clipped_low=model.clipped_low, clipped_high=model.clipped_high)
