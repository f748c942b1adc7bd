"""Confirming a blind noise fit by denoising with it, and fitting again if the two disagree."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from napari_nlbayes.core.jobs import Job, Progress, as_job, finish
from napari_nlbayes.denoising.filters import cell_sums
from napari_nlbayes.denoising.inference.evidence import PlainWindows, Powers, power_maps
from napari_nlbayes.denoising.inference.light import CELL
from napari_nlbayes.denoising.inference.plane import PlaneDenoiser, PlaneTask
from napari_nlbayes.denoising.noise.channels import NoisyStack
from napari_nlbayes.denoising.noise.fit import Sample
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.readout import PlaneNoise
from napari_nlbayes.denoising.noise.sampling import STAGE
from napari_nlbayes.denoising.patches.planes import NormalisedPlane
from napari_nlbayes.denoising.priors.prior import bundled_prior
from napari_nlbayes.denoising.run.verdict import MAX_EXCESS_MODEL, MAX_EXCESS_NOISE
from napari_nlbayes.denoising.settings import DenoiseSettings

_SIDE, _MAX_GROWTH = 96, 5.0
_MAX_REFITS, _OLD_SLOPE_WEIGHT = 3, 0.2


class ConfirmedStack(NoisyStack):
    """A stack whose fits are tried out on a part of one plane before they are used."""

    def _confirmed(self, sample: Sample) -> Job[PlaneNoise]:
        model = yield from as_job(lambda: _confirm(sample), Progress(STAGE))
        return replace(sample.noise, model=model)


def _confirm(sample: Sample) -> NoiseModel:
    part = _brightest_part(max(sample.planes, key=lambda plane: np.isfinite(plane).sum()))
    model = sample.noise.model
    for refits in range(1 + _MAX_REFITS):
        plane = NormalisedPlane(part, PlaneNoise(model))
        trial = finish(_denoiser().job(PlaneTask(plane)))
        report = trial.report
        # A new fit must be borne out, whereas the first need only go uncontradicted.
        if refits and report.excess_noise < 1 / MAX_EXCESS_MODEL:
            break
        if report.excess_noise <= MAX_EXCESS_NOISE and report.excess_model <= MAX_EXCESS_MODEL:
            return model
        model = _refitted(plane, trial.image)
        # So large a change comes from defects that were missed, and not from the noise.
        if model.unit > _MAX_GROWTH * sample.noise.model.unit:
            break
    # A fit to one small part is worth less than that to the whole, unless it settles the matter.
    return sample.noise.model


def _brightest_part(plane: NDArray[Any]) -> NDArray[Any]:
    """Most of a result's error lies where there is most light."""
    rows, columns = (
        np.linspace(0, max(size - _SIDE, 0), size // _SIDE + 1).astype(int) for size in plane.shape
    )
    parts = (plane[y : y + _SIDE, x : x + _SIDE] for y in rows for x in columns)
    darkest = np.nanmin(plane)
    return max(parts, key=lambda part: np.nansum(part - darkest))


@cache
def _denoiser() -> PlaneDenoiser:
    """Always the same, so that a fit does not depend on a run's prior or device."""
    prior = bundled_prior()
    quick = replace(prior, geometry=replace(prior.geometry, group=0))
    return PlaneDenoiser(quick, DenoiseSettings(device="cpu", precision="float32"))


def _refitted(plane: NormalisedPlane, clean: NDArray[Any]) -> NoiseModel:
    """Fit the noise of plain windows to the brightness that the result gives them."""
    white, measured = plane.model.whitened(), np.isfinite(plane.readout.values)
    # In the place of the variance, the light is averaged over the same pixels.
    maps = power_maps(plane.pixels, plane.pixels, np.nan_to_num(white.normalise(clean)), measured)
    powers = Powers(*(cell_sums(own, CELL) for own in maps))
    plain = PlainWindows(powers)
    light = plain.means(powers.variance)
    darkest = np.quantile(light, 0.25)
    terms = np.column_stack([(light - darkest).clip(0), np.ones(len(light))])
    expected = plain.variance
    # Twice, as weights from the measurements themselves favour those that came out low.
    for _pass in range(2):
        weights = 1 / (expected + 0.3 * np.median(expected) + 1e-9)
        # The old slope counts as one more window, and decides if all are equally bright.
        (slope, dark), _ = nnls(
            np.vstack([terms * weights[:, None], [_OLD_SLOPE_WEIGHT, 0]]),
            np.append(plain.variance * weights, _OLD_SLOPE_WEIGHT * white.normalised().slope),
        )
        expected = terms @ (slope, dark)
    refitted = replace(
        white,
        gain=float(slope * white.unit),
        offset=float(white.offset + darkest * white.unit),
        read_noise=float(max(dark, 1e-6) ** 0.5 * white.unit),
    )
    return refitted.coloured(plane.noise.model.spectrum)
