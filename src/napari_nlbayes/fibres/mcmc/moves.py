"""The Gibbs moves of both models.

Everything that numba compiles for the samplers is in this file, because its cache does not
notice changes to the functions that a kernel calls from other files.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_nlbayes.fibres.mcmc.state import (
    AMPLITUDE_MEAN,
    AMPLITUDE_VARIANCE,
    AMPLITUDES,
    DETAIL,
    ENERGY,
    ERRORS,
    FITTED,
    NOISE,
    OUTLIER,
    OUTLIERS,
    RATE,
    ROUGHNESS,
    SQUARES,
    TOTAL,
    Model,
    State,
)
from napari_nlbayes.jit import kernel, short_loop_kernel

_Floats = NDArray[np.float64]

Move = Callable[[Model, State, Generator], None]

# Under Jeffreys' prior the noise variance drifts towards zero, where the moves would divide.
_LEAST_VARIANCE = 1e-12
# The rows of `_conditionals`. The last two are pairs: without the core's own value, and with it.
_PRECISION, _PULL, _SD = 0, 1, 3
_ONE_IF = np.array([0.0, 1.0])
# Over-relaxation, for a core whose label stays: it lands on the far side of its mean.
_REFLECTION = np.array([0.0, -0.6])
_FRESH = np.sqrt(1 - _REFLECTION**2)


@short_loop_kernel
def published_move(model: Model, state: State, rng: Generator) -> None:
    """Draw the labels, the field and the amplitudes, each given the other two."""
    values, observed, degree, weights = model.values, model.observed, model.degree, model.weights
    starts, neighbours, adjacent = model.starts, model.neighbours, model.adjacent
    field, labels, amplitudes, hyper, sums = state
    cores, channels = values.shape
    prior_odds, outliers = hyper[RATE, 0] / (1 - hyper[RATE, 0]), 0
    for i in range(cores):
        gain = 0.0
        for c in range(channels):
            amplitude = amplitudes[i, c]
            gain += amplitude * (values[i, c] - field[i, c] - amplitude / 2) / hyper[NOISE, c]
        if model.coupling:
            for edge in range(starts[i], starts[i + 1]):
                gain += model.coupling * adjacent[edge] * labels[neighbours[edge]]
        is_outlier = False
        if gain > -40 and observed[i]:
            is_outlier = rng.random() * (prior_odds + math.exp(-gain)) < prior_odds
        labels[i] = is_outlier
        outliers += is_outlier
    for c in range(channels):
        sharpness, stiffness = 1 / hyper[NOISE, c], 1 / hyper[ROUGHNESS, c]
        mean, spread = hyper[AMPLITUDE_MEAN, c], hyper[AMPLITUDE_VARIANCE, c]
        narrowed, sd, sign = 1 / (1 / spread + sharpness), math.sqrt(spread), model.sign * (c == 0)
        errors = energy = total = squares = 0.0
        fitted, normal = 0, rng.standard_normal((cores, 2))
        for i in range(cores):
            pull = 0.0
            for edge in range(starts[i], starts[i + 1]):
                pull += weights[edge, c] * field[neighbours[edge], c]
            data, old = sharpness * observed[i], field[i, c]
            variance = 1 / (degree[i, c] * stiffness + data)
            new = (
                pull * stiffness + (values[i, c] - labels[i] * amplitudes[i, c]) * data
            ) * variance
            field[i, c] = new = new + math.sqrt(variance) * normal[i, 0]
            energy += (new - old) * (degree[i, c] * (new + old) - 2 * pull)

            residual = values[i, c] - new
            if labels[i]:
                centre = (residual * sharpness + mean / spread) * narrowed
                amplitude = _draw_amplitude(centre, narrowed, sign, rng)
                residual -= amplitude
            elif sign:
                amplitude = _draw_amplitude(mean, spread, sign, rng)
            else:
                amplitude = mean + sd * normal[i, 1]
            amplitudes[i, c] = amplitude
            errors += observed[i] * residual**2
            fitted += observed[i]
            total += amplitude
            squares += (amplitude - mean) ** 2
        sums[ERRORS, c], sums[FITTED, c], sums[OUTLIERS, c] = errors, fitted, outliers
        sums[AMPLITUDES, c], sums[TOTAL, c], sums[SQUARES, c] = cores, total, squares
        sums[ENERGY, c] += energy


@cache
def blocked_move(channels: int, coupled: bool) -> Move:
    """Compile the move that draws each core's label, amplitude and field value as one block.

    The label is drawn with the other two integrated out, which is what lets the chain mix.
    """

    @short_loop_kernel
    def move(model: Model, state: State, rng: Generator) -> None:
        values, observed = model.values, model.observed
        degree, weights = model.degree, model.weights
        starts, neighbours, adjacent = model.starts, model.neighbours, model.adjacent
        smooth_share, detail_mass = model.smooth_share, model.detail_mass
        field, labels, amplitudes, hyper, kept_sums = state
        noise, roughness = hyper[NOISE].copy(), hyper[ROUGHNESS].copy()
        mean, spread = hyper[AMPLITUDE_MEAN].copy(), hyper[AMPLITUDE_VARIANCE].copy()
        prior_odds = hyper[RATE, 0] / (1 - hyper[RATE, 0])
        normaliser = (2 * np.pi) ** (-channels / 2)
        # No value is likelier than this as an outlier; a sign at most doubles the density.
        ceiling = (1 + abs(model.sign)) * normaliser / math.sqrt(spread.prod())
        expected, misfit = np.empty_like(values), np.empty(len(values))
        sums = np.zeros((len(kept_sums), channels))
        # All that does not depend on the field is done ahead, in vectors.
        uniform, normal = rng.random(len(values)), rng.standard_normal(values.shape)
        terms, density = _conditionals(degree, noise, roughness, smooth_share)
        groups, group = model.groups, 0
        for i in range(len(values)):
            if i == groups[group]:
                # No two cores of a group are neighbours, so their long chains of arithmetic
                # can overlap in short loops.
                group += 1
                for j in range(groups[group - 1], groups[group]):
                    misfit[j] = 0
                    for c in range(channels):
                        pull = 0.0
                        for edge in range(starts[j], starts[j + 1]):
                            pull += weights[edge, c] * field[neighbours[edge], c]
                        expected[j, c] = pull / degree[j, c]
                        misfit[j] += (values[j, c] - expected[j, c]) ** 2 * terms[_PRECISION, c, j]
                for j in range(groups[group - 1], groups[group]):
                    density[j] *= normaliser * math.exp(-misfit[j] / 2)
            odds = prior_odds
            if coupled:
                beside = 0
                for edge in range(starts[i], starts[i + 1]):
                    beside += adjacent[edge] * (labels[neighbours[edge]] == OUTLIER)
                odds *= math.exp(model.coupling * beside)

            # Drawing against the ceiling first spares most cores the outlier's density.
            smooth = density[i]
            inlier = smooth + detail_mass[i]
            draw = uniform[i] * (inlier + odds * ceiling)
            is_outlier = False
            if draw >= inlier and observed[i]:
                outlier = odds * normaliser
                for c in range(channels):
                    residual, others = values[i, c] - expected[i, c], 1 / terms[_PRECISION, c, i]
                    sign = model.sign * (c == 0)
                    outlier *= _outlier_density(residual, others, mean[c], spread[c], sign)
                if draw >= inlier + outlier:
                    draw = rng.random() * (inlier + outlier)
                is_outlier = draw >= inlier and outlier > 0
            fits = np.uint8(observed[i] & (is_outlier | (draw < smooth)))
            label = DETAIL * (1 - fits) + OUTLIER * is_outlier
            stays = np.uint8((label == labels[i]) & (label != OUTLIER))
            labels[i] = label

            for c in range(channels):
                residual, precision = values[i, c] - expected[i, c], terms[_PRECISION, c, i]
                if is_outlier:
                    centre, variance = _amplitude_given(residual, 1 / precision, mean[c], spread[c])
                    amplitude = _draw_amplitude(centre, variance, model.sign * (c == 0), rng)
                    amplitudes[i, c] = amplitude
                    residual -= amplitude
                    sums[OUTLIERS, c] += 1
                    sums[TOTAL, c] += amplitude
                    sums[SQUARES, c] += (amplitude - mean[c]) ** 2
                # Looked up by `fits`, as a branch here would often be mispredicted.
                centre, old = terms[_PULL + fits, c, i] * residual, field[i, c] - expected[i, c]
                step = centre + _REFLECTION[stays] * (old - centre)
                step += _FRESH[stays] * terms[_SD + fits, c, i] * normal[i, c]
                sums[ENERGY, c] += degree[i, c] * (step**2 - old**2)
                sums[ERRORS, c] += _ONE_IF[fits] * (residual - step) ** 2
                sums[FITTED, c] += _ONE_IF[fits]
                field[i, c] = expected[i, c] + step
        for c in range(channels):
            # The amplitudes of unflagged cores are integrated out.
            sums[AMPLITUDES, c] = sums[OUTLIERS, c]
            sums[ENERGY, c] += kept_sums[ENERGY, c]
            for row in range(len(sums)):
                kept_sums[row, c] = sums[row, c]

    return move


@kernel
def _conditionals(
    degree: _Floats, noise: _Floats, roughness: _Floats, smooth_share: _Floats
) -> tuple[NDArray[np.float32], _Floats]:
    """Return the terms of each core's conditionals, and the peak of its smooth density."""
    cores, channels = degree.shape
    terms, height = np.empty((5, channels, cores), np.float32), smooth_share.copy()
    for c in range(channels):
        precision, pull = terms[_PRECISION, c], terms[_PULL + 1, c]
        free_sd, sd = terms[_SD, c], terms[_SD + 1, c]
        terms[_PULL, c] = 0
        own_noise, own_roughness = np.float32(noise[c]), np.float32(roughness[c])
        for i in range(cores):
            free_sd[i] = degree[i, c]
        for i in range(cores):
            doubt = own_roughness / free_sd[i]
            precision[i] = np.float32(1) / (doubt + own_noise)
            pull[i], free_sd[i] = doubt * precision[i], np.sqrt(doubt)
        for i in range(cores):
            sd[i] = np.sqrt(pull[i] * own_noise)
            height[i] *= np.sqrt(precision[i])
    return terms, height


@kernel
def hyper_move(model: Model, state: State, rng: Generator) -> None:
    """Draw every hyperparameter from its conjugate conditional, given the last move's sums.

    The rate and the amplitudes' mean stay fixed where the Ising prior or a sign would make
    their conditionals intractable.
    """
    hyper, sums, priors = state.hyper, state.sums, model.priors
    cores, channels = model.values.shape
    for c in range(channels):
        # A triangulation is connected, so the field's prior has rank N − 1.
        for row, count, sum_of_squares in (
            (NOISE, sums[FITTED, c], sums[ERRORS, c]),
            (ROUGHNESS, cores - 1.0, sums[ENERGY, c]),
            (AMPLITUDE_VARIANCE, sums[AMPLITUDES, c], sums[SQUARES, c]),
        ):
            scale = priors[row, 1, c] + sum_of_squares / 2
            draw = scale / rng.standard_gamma(priors[row, 0, c] + count / 2)
            hyper[row, c] = max(draw, _LEAST_VARIANCE)
        if c or not model.sign:
            prior_mean, prior_variance = priors[AMPLITUDE_MEAN, 0, c], priors[AMPLITUDE_MEAN, 1, c]
            spread = hyper[AMPLITUDE_VARIANCE, c]
            variance = 1 / (1 / prior_variance + sums[AMPLITUDES, c] / spread)
            mean = (prior_mean / prior_variance + sums[TOTAL, c] / spread) * variance
            hyper[AMPLITUDE_MEAN, c] = mean + math.sqrt(variance) * rng.standard_normal()
    if priors[RATE, 0, 0] and not model.coupling:
        hits = rng.standard_gamma(priors[RATE, 0, 0] + sums[OUTLIERS, 0])
        misses = rng.standard_gamma(
            priors[RATE, 1, 0] + np.count_nonzero(model.observed) - sums[OUTLIERS, 0]
        )
        hyper[RATE] = min(hits / (hits + misses), 1 - 1e-12)


@kernel
def accumulate(
    model: Model, state: State, intensity: _Floats, amplitude: _Floats, flags: _Floats
) -> float:
    """Add one draw to the running sums, and return its number of outliers.

    A core that shows detail keeps its observed value, unless it is a stray outlier.
    """
    values, observed, stray_share = model.values, model.observed, model.stray_share
    field, labels, amplitudes = state.field, state.labels, state.amplitudes
    for c in range(intensity.shape[1]):
        for i in range(len(flags)):
            excess = ((labels[i] == DETAIL) & observed[i]) * (values[i, c] - field[i, c])
            intensity[i, c] += field[i, c] + (1 - stray_share[i]) * excess
            amplitude[i, c] += (labels[i] == OUTLIER) * amplitudes[i, c] + stray_share[i] * excess
    count = 0.0
    for i in range(len(flags)):
        flag = (labels[i] == OUTLIER) + (labels[i] == DETAIL) * stray_share[i]
        flags[i] += flag
        count += flag
    return count


@kernel
def _outlier_density(
    residual: float, others: float, mean: float, spread: float, sign: int
) -> float:
    """Return √(2π) times the density of a residual made of an amplitude and `others`' variance."""
    wide = others + spread
    density = math.exp(-((residual - mean) ** 2) / (2 * wide)) / math.sqrt(wide)
    if sign:
        centre, variance = _amplitude_given(residual, others, mean, spread)
        density *= math.erfc(-sign * centre / math.sqrt(2 * variance))
    return density


@kernel
def _amplitude_given(
    residual: float, others: float, mean: float, spread: float
) -> tuple[float, float]:
    """Return an outlier's amplitude's mean and variance, with the field integrated out."""
    variance = 1 / (1 / others + 1 / spread)
    return (residual / others + mean / spread) * variance, variance


@kernel
def _draw_amplitude(mean: float, variance: float, sign: int, rng: Generator) -> float:
    """Draw from a Gaussian, cut off at zero if a sign is given."""
    sd = math.sqrt(variance)
    if not sign:
        return mean + sd * rng.standard_normal()
    limit = -sign * mean / sd
    while True:
        if limit < 0.3:
            draw = rng.standard_normal()
            if draw >= limit:
                return mean + sign * sd * draw
        else:
            # In the tail, propose from an exponential instead.
            slope = (limit + math.sqrt(limit**2 + 4)) / 2
            draw = limit + rng.standard_exponential() / slope
            if rng.random() < math.exp(-((draw - slope) ** 2) / 2):
                return mean + sign * sd * draw
