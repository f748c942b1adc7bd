"""All that a channel's planes tell of their detector, and of what was done to them since."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.masks import is_painted
from napari_nlbayes.core.threads import in_parallel
from napari_nlbayes.denoising.noise.blind.alternation import find_interleaving
from napari_nlbayes.denoising.noise.blind.blocks import Blocks, NoNoiseError
from napari_nlbayes.denoising.noise.blind.ceiling import noise_ceiling
from napari_nlbayes.denoising.noise.blind.darkest import extended_into_the_dark
from napari_nlbayes.denoising.noise.blind.lattice import find_zoom
from napari_nlbayes.denoising.noise.blind.periodic import without_periodic
from napari_nlbayes.denoising.noise.blind.survey import Survey, survey_noise
from napari_nlbayes.denoising.noise.censored import (
    piled_at_the_bottom,
    piled_at_the_top,
    without_noise,
)
from napari_nlbayes.denoising.noise.defects import find_lasting_defects, find_spikes
from napari_nlbayes.denoising.noise.interleaving import Interleaving
from napari_nlbayes.denoising.noise.maps import PixelMaps
from napari_nlbayes.denoising.noise.missing import with_nan
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.plane_noise import Grid, PlaneNoise
from napari_nlbayes.denoising.noise.sampling import Run, evenly_spaced
from napari_nlbayes.denoising.noise.stripes import stripe_variances
from napari_nlbayes.errors import InputError
from napari_nlbayes.stack import middle_of

_Plane = NDArray[Any]
_Mask = NDArray[np.bool_]

_MAX_ROUNDS, _NEGLIGIBLE_SHARE = 3, 5e-5
_MIN_PHOTONS, _MAX_OVER_CEILING, _MIN_PASSING_SHARE = 0.5, 10.0, 0.001
_COMPARED_SIDE, _PATTERN_PIXELS = 512, 2**20
_MAX_PERIODIC = 0.2
_MIN_INDEPENDENCE, _MIN_UNLIKENESS = 0.8, 1.15


class Sample(NamedTuple):
    noise: PlaneNoise
    survey: Survey | None


def examine(runs: Sequence[Run], known: NoiseModel | None, maps: PixelMaps | None = None) -> Sample:
    """Find the grid and the flawed pixels and, unless it is known, fit the noise of the rest."""
    fullest = max((run[0] for run in runs), key=lambda plane: np.count_nonzero(np.isfinite(plane)))
    grid: Grid | None = None if maps else find_zoom(fullest)
    if is_painted(grid.undo(fullest) if grid else fullest):
        raise NoNoiseError(
            "This is a mask or a label image: its areas are constant, so it has no noise to remove."
        )
    excess = None
    if maps and known:
        runs = [[maps.levelled(plane, known) for plane in run] for run in runs]
        excess = maps.excess_variance(known)
    elif grid := grid or find_interleaving(_some([plane for run in runs for plane in run])):
        runs = [[grid.undo(plane) for plane in run] for run in runs]
    planes = [plane for run in runs for plane in run]
    rows = grid.rows if isinstance(grid, Interleaving) else None
    is_mosaic = isinstance(grid, Interleaving) and not rows
    # The place on a mosaic's canvas is not that in the field.
    is_even = bool(known) or is_mosaic

    def without(masks: Sequence[_Mask]) -> list[Run]:
        cleaned = map(with_nan, planes, masks)
        cleaned = map(rows.without_fraction, cleaned) if rows else cleaned
        return [[next(cleaned) for _ in run] for run in runs]

    piles = [piled_at_the_top(plane, np.isfinite(plane)) for plane in planes]
    ceiling = None if known else noise_ceiling(planes)
    model, survey = known or ceiling, None
    if model is None:
        survey = _survey(without(piles), is_even)
        model = survey.model
    # Flawed pixels sway a fit, and a better fit shows more of them.
    removed, few = _count(piles), _NEGLIGIBLE_SHARE * sum(plane.size for plane in planes)
    for _ in range(_MAX_ROUNDS):
        lasting = find_lasting_defects(planes, model, excess, is_mosaic)
        spikes = in_parallel(
            partial(find_spikes, noise=model, excess=excess, is_mosaic=is_mosaic), planes
        )
        defects, saturated = [lasting | own.suspects for own in spikes], piles
        # The ceiling has far more noise than any area.
        if model is not ceiling:
            saturated = [a | without_noise(b, model) for a, b in zip(piles, planes, strict=True)]
        flawed = [a | b for a, b in zip(defects, saturated, strict=True)]
        if known or (survey and abs(_count(flawed) - removed) <= 0.1 * removed + few):
            break
        survey, removed = _survey(without(flawed), is_even), _count(flawed)
        model = survey.model
    clean = without(flawed)
    if known:
        # Known noise may be given for planes that are too small or too plain to be measured.
        with suppress(InputError):
            lacks_gain_map = bool(maps and maps.gain_is_absent_from(fullest))
            survey = replace(_survey(clean, is_even), lacks_gain_map=lacks_gain_map)
    elif survey and (survey.is_processed or not survey.shows_noise):
        # Without a detector's noise to go by, any sharp detail would pass for a defect.
        return Sample(PlaneNoise(model, grid, is_raw=False), survey)
    if survey:
        sound = [np.isfinite(a) & ~b for a, b in zip(planes, defects, strict=True)]
        high = _count([a & b for a, b in zip(saturated, sound, strict=True)])
        low = _count([piled_at_the_bottom(a, b, model) for a, b in zip(planes, sound, strict=True)])
        total = _count(sound)
        passing_share = float(np.mean([np.mean(own & ~lasting) for own in defects]))
        survey = replace(
            survey,
            model=replace(survey.model, clipped_low=low / total, clipped_high=high / total),
            rests_on_spikes=bool(ceiling and _rests_on_spikes(survey, ceiling, passing_share)),
        )
        model = known or extended_into_the_dark(survey.model, clean)
    stripes = stripe_variances(_some([plane for run in without(defects) for plane in run]))
    noise = PlaneNoise(model, grid, maps, lasting if lasting.any() else None, stripes=stripes)
    return Sample(noise, survey)


def _count(masks: Sequence[_Mask]) -> int:
    return int(sum(map(np.count_nonzero, masks)))


def _some(planes: Sequence[_Plane]) -> list[_Plane]:
    return evenly_spaced(planes, max(_PATTERN_PIXELS // planes[0].size, 1))


def _rests_on_spikes(survey: Survey, ceiling: NoiseModel, passing_share: float) -> bool:
    """Say whether all the light there is lies in spikes, which may be photons or defects."""
    model, brightest = survey.model, survey.level.max()
    is_sparse = brightest - model.offset < _MIN_PHOTONS * model.gain
    were_kept = is_sparse and model.gain > _MAX_OVER_CEILING * ceiling.gain
    # Noise alone spreads the blocks' levels over most of an SD.
    is_blank = np.ptp(survey.level) < model.whitened().variance(brightest) ** 0.5
    return bool(were_kept or (is_blank and passing_share > _MIN_PASSING_SHARE))


def _survey(runs: Sequence[Run], is_even: bool) -> Survey:
    """Fit all planes together, unless that misses an interpolation which one alone shows.

    Frames that were each shifted differently add up to what looks like white noise and a specimen.
    """
    plain = [list(map(without_periodic, run)) for run in runs]
    runs = [[plane for plane, _ in run] for run in plain]
    if max(share for run in plain for _, share in run) > _MAX_PERIODIC:
        # What is left of so strong a pattern would pass for correlated noise.
        return survey_noise(_blocks(runs), (), even=is_even)
    survey = survey_noise(_blocks(runs), even=is_even)
    planes = [middle_of(plane, _COMPARED_SIDE) for run in runs for plane in run]
    if len(planes) == 1 or min(survey.model.correlation) > 0:
        return survey
    roughness = [_grain(plane) / (_grain(plane, 1) or 1) for plane in planes]
    if max(roughness) > _MIN_UNLIKENESS * min(roughness):
        with suppress(NoNoiseError):
            smoothest = survey_noise(Blocks.of([[planes[np.argmin(roughness)]]]))
            if min(smoothest.model.correlation) > 0:
                return smoothest
    return survey


def _blocks(runs: Sequence[Run]) -> Blocks:
    """Take differences between frames where there are any, since the specimen cancels in them."""
    pairs = [run for run in runs if len(run) == 2]
    if 2 * len(pairs) >= len(runs) and _are_independent(pairs):
        return Blocks.of(pairs)
    return Blocks.of([[plane] for run in runs for plane in run])


def _are_independent(pairs: Sequence[Run]) -> bool:
    """Copied, interpolated and averaged frames differ less than distant ones, or than noise."""
    first, second = (middle_of(plane, _COMPARED_SIDE) for plane in pairs[len(pairs) // 2])
    distant = middle_of(pairs[0][0], _COMPARED_SIDE) if len(pairs) > 1 else second
    near = _grain(first - second) / 2
    return near > _MIN_INDEPENDENCE * min(_grain(first + second) / 2, _grain(second - distant) / 2)


def _grain(plane: _Plane, order: int = 2) -> float:
    finest = np.diff(np.diff(plane.astype(np.float64), order, axis=0), order, axis=1) ** 2
    finest = finest[np.isfinite(finest)]
    return float(np.minimum(finest, np.quantile(finest, 0.99)).mean()) if finest.size else 0.0
