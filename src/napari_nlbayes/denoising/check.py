"""Judging a result without ground truth, by the noise in its input and by what was removed."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, uniform_filter

from napari_nlbayes.denoising.noise.channels import NOTABLE_SATURATION, evenly_spaced
from napari_nlbayes.denoising.noise.curve import BLOCK
from napari_nlbayes.denoising.noise.fit import Survey, survey_noise
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import whiten
from napari_nlbayes.denoising.run.result import Denoised, input_of
from napari_nlbayes.jobs import Job, Progress, as_job, finish
from napari_nlbayes.lazy import lazy_planes
from napari_nlbayes.stack import PlaneIndex, middle_of

_Floats = NDArray[np.float64]

# From the best news to the worst.
FINE, STRUCTURE_REMOVED, SATURATED, PROCESSED = VERDICTS = (
    "fine",
    "structure removed",
    "saturated",
    "processed",
)

_PLANES = 3
_MAX_SIDE = 2048
# Most raw images are near 1. Sharp, bright ones on a clipped background reach 1.6.
_MAX_RAW_STEEPNESS = 1.8
_PLAIN_SHARE, _MIN_BLOCKS = 0.15, 120
_NOTABLE_CORRELATION = 0.3
_WINDOW = 16
# The share of white noise's power that a blur of σ = 1 keeps.
_KEPT_BY_BLUR = 1 / (4 * np.pi)
_TOO_MUCH_POWER, _NOTABLE_AREA = 2.0, 0.01


@dataclass(frozen=True)
class ChannelCheck:
    """One channel's verdict, and its noise as measured beside the model that was used."""

    verdict: str
    explanation: str
    intensity: _Floats = field(repr=False)
    variance: _Floats = field(repr=False)
    model: NoiseModel = field(repr=False)

    @property
    def severity(self) -> int:
        return VERDICTS.index(self.verdict)


@dataclass(frozen=True)
class Check:
    """The result of `check`.

    Attributes
    ----------
    residual
        The input minus the result, as a dask array. It should look like noise alone.
    channels
        A verdict for each channel that was denoised.
    """

    residual: Any = field(repr=False)
    channels: tuple[ChannelCheck, ...]

    @property
    def worst(self) -> ChannelCheck:
        return max(self.channels, key=lambda channel: channel.severity)

    @property
    def verdict(self) -> str:
        """The worst channel's: "fine", "structure removed", "saturated" or "processed"."""
        return self.worst.verdict

    @property
    def explanation(self) -> str:
        return self.worst.explanation


def check(result: Denoised) -> Check:
    """Look for signs that a result should not be trusted. No clean image is needed.

    Three planes of each channel are examined. "Fine" means that no sign was found: the loss of
    a few faint spots leaves none.
    """
    return finish(check_job(result))


def check_job(result: Denoised) -> Job[Check]:
    image, checks = input_of(result), []
    raw = image.stack
    channels = [own for own in raw.channels() if image.model(own[0])]
    for done, channel in enumerate(channels):
        progress = Progress("Checking", done / len(channels))
        checks.append((yield from as_job(partial(_check_channel, result, channel), progress)))

    def residual(index: PlaneIndex) -> NDArray[np.float32]:
        difference: NDArray[np.float32] = raw.read_plane(index).astype(np.float32)
        difference -= result.stack.read_plane(index)
        return difference

    return Check(lazy_planes(raw, residual), tuple(checks))


def _check_channel(result: Denoised, channel: list[PlaneIndex]) -> ChannelCheck:
    image = input_of(result)
    stack = image.stack
    # A gain that was ramped with depth makes each slice a detector of its own.
    used = image.model(channel[len(channel) // 2])
    assert used is not None
    indices = evenly_spaced([index for index in channel if image.model(index) == used], _PLANES)
    planes = [stack.read_plane(index) for index in indices]
    is_fitted = not image.is_noise_known
    survey = survey_noise(planes, spectrum=used.spectrum if is_fitted else None)
    areas = [
        _area_with_structure(plane, result.stack.read_plane(index), survey.model)
        for plane, index in zip(planes, indices, strict=True)
    ]
    saturated = max(survey.model.clipped_high, used.clipped_high)
    verdict = _judge(survey, saturated, float(np.mean(areas)), is_fitted)
    return ChannelCheck(*verdict, survey.level, survey.variance, used)


def _judge(survey: Survey, saturated: float, area: float, is_fitted: bool) -> tuple[str, str]:
    if _steepness(survey) > _MAX_RAW_STEEPNESS:
        return PROCESSED, (
            "This image looks already processed or deconvolved: its noise is not a detector's. "
            "Denoise the raw data instead."
        )
    if saturated >= NOTABLE_SATURATION:
        return SATURATED, (
            f"Much is saturated: {saturated:.0%} of the pixels. Their brightness cannot be "
            "recovered, so do not measure there."
        )
    if area >= _NOTABLE_AREA:
        remedy = "Train a prior on this data" if is_fitted else "Check the noise that you entered"
        return STRUCTURE_REMOVED, (
            f"Structure was removed in {area:.0%} of the image; the residual shows where. {remedy}."
        )
    fine = "Fine: what was removed looks like noise."
    if max(survey.model.correlation) >= _NOTABLE_CORRELATION:
        fine += " It is correlated between pixels, as after a camera's or a filter's smoothing."
    return FINE, fine


def _steepness(survey: Survey) -> float:
    """Return how much more power plain areas hold at fine than at the finest frequencies.

    A lens passes neither, so in raw data both are noise alike. Smoothing, interpolating,
    deconvolving and denoising all take more from the finest.
    """
    # A background that was clipped to zero leaves specks, which look like white noise.
    unclipped = survey.energy[~survey.is_clipped]
    energy = unclipped if len(unclipped) >= _MIN_BLOCKS else survey.energy
    order = np.indices((BLOCK, BLOCK)).max(axis=0) // 2
    coarse, fine, finest = (energy[:, order == band].mean(axis=1) + 1e-300 for band in (1, 2, 3))
    # Choosing by the sum of the two bands favours neither.
    busyness = coarse / (fine + finest)
    plainest = np.argsort(busyness)[: max(int(_PLAIN_SHARE * len(energy)), _MIN_BLOCKS // 4)]
    return float(np.median((fine / finest)[plainest]))


def _area_with_structure(raw: NDArray[Any], denoised: NDArray[Any], noise: NoiseModel) -> float:
    """Return the share of a plane where more coarse detail was removed than its noise holds."""
    raw, denoised = middle_of(raw, _MAX_SIDE), middle_of(denoised, _MAX_SIDE)
    white, finite = noise.whitened(), np.isfinite(raw)
    residual = np.subtract(raw, denoised, where=finite, out=np.zeros(raw.shape), dtype=np.float64)
    power = gaussian_filter(whiten(residual / white.unit, noise.spectrum), 1) ** 2
    expected = white.normalised().variance(white.normalise(np.where(finite, denoised, 0)))
    ratio = uniform_filter(power, _WINDOW) / uniform_filter(expected * _KEPT_BY_BLUR, _WINDOW)
    return float(np.mean(ratio > _TOO_MUCH_POWER))
