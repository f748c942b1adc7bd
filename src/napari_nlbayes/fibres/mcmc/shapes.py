"""The shapes that an object can have, each fitted against the background around its peak."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.mcmc.kriging import BATCH, Process, precisions
from napari_nlbayes.jit import kernel, short_loop_kernel

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]
_Links = NDArray[np.int32]

MAX_CORES = 12
# The SDs of the Gaussian spots, in core spacings.
_WIDTHS = np.array([0.33, 0.45, 0.6, 0.85])
# Patches of 1 to 12 cores come first, and then the spots.
SHAPES = MAX_CORES + len(_WIDTHS)
# A spot's middle is tried at these places around its brightest core.
_DOWN, _ACROSS = np.transpose(
    [
        (radius * np.sin(angle), radius * np.cos(angle))
        for radius, count in ((0, 1), (0.25, 5), (0.5, 10))
        for angle in np.arange(count) * 2 * np.pi / count
    ]
)
_TRIED_DOWN, _TRIED_ACROSS, _TRIED_WIDTHS = np.array(
    [np.tile(_DOWN, len(_WIDTHS)), np.tile(_ACROSS, len(_WIDTHS)), np.repeat(_WIDTHS, len(_DOWN))],
    np.float32,
)
_PLACES, _TRIES = len(_DOWN), len(_TRIED_DOWN)
_SPOT_CORES = 19
# A spot does not cover the cores that get less than this share of its height.
_MIN_SHARE = 0.05
# An object covers only cores that it raises by this many SDs, so a patch cannot bridge two.
_MIN_SIGNIFICANCE = 2.5


class Fits(NamedTuple):
    """Arrays of (peaks, shapes).

    Attributes
    ----------
    cores
        With a further axis of `MAX_CORES`: the peak first, filled up with −1.
    explained
        The fall in the window's weighted sum of squares; 0 where a shape does not fit.
    variance
        The texture variance that is left in the window.
    level, height
        The background under the object's brightest core, and how far that core stands out.
    """

    cores: NDArray[np.int32]
    explained: _Floats
    variance: _Floats
    level: _Floats
    height: _Floats


class _Window(NamedTuple):
    """A peak's cores, their precision P, and Py and yᵀPy for values y that make it bright."""

    cores: _Indices
    visible: NDArray[np.bool_]
    precision: NDArray[np.float32]
    pulls: _Floats
    energy: float
    sign: int


@kernel
def fit_shapes(
    process: Process,
    links: _Links,
    values: _Floats,
    covered: NDArray[np.int8],
    windows: _Indices,
    signs: NDArray[np.int8],
) -> Fits:
    """Fit every shape to the first core of each window, leaving other objects out.

    `covered` has the sign of the object on each core, or 0.
    """
    size, cores = (len(windows), SHAPES), windows.shape[1]
    members = np.full((len(windows), SHAPES, MAX_CORES), -1, np.int32)
    members[:, 0, 0] = windows[:, 0]
    fits = Fits(members, np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size))
    place, centred, pulls = np.full(len(values) + 1, -1), np.empty(cores), np.empty(cores)
    for start in range(0, len(windows), BATCH):
        batch = windows[start : start + BATCH]
        visible = np.empty(batch.shape, np.bool_)
        for k in range(len(batch)):
            _mark_visible(links, values, covered, batch[k], signs[start + k], place, visible[k])
        matrices = precisions(process, batch, visible)[0]
        for k in range(len(batch)):
            n, energy = start + k, 0.0
            level = values[batch[k][visible[k]][-1]]
            for a in range(cores):
                centred[a] = visible[k, a] * signs[n] * (values[batch[k, a]] - level)
            for a in range(cores):
                pull = 0.0
                for b in range(cores):
                    pull += matrices[k, a, b] * centred[b]
                pulls[a], energy = pull, energy + pull * centred[a]
            window = _Window(batch[k], visible[k], matrices[k], pulls, energy, signs[n])
            if visible[k].sum() > 2:
                _fit_spots(process.positions, values, window, fits, n)
                _grow_patch(links, values, window, place, fits, n)
    return fits


@short_loop_kernel
def _mark_visible(
    links: _Links,
    values: _Floats,
    covered: NDArray[np.int8],
    window: _Indices,
    sign: int,
    place: _Indices,
    visible: NDArray[np.bool_],
) -> None:
    """Mark the background, and those objects that may be parts of the one at the first core."""
    total, count = 0.0, 1e-9
    for a in range(len(window)):
        visible[a], place[window[a]] = covered[window[a]] == 0, a
        total, count = total + visible[a] * values[window[a]], count + visible[a]
    own, halfway = covered[window[0]] or sign, (values[window[0]] + total / count) / 2
    pending, place[window[0]], visible[0] = [window[0]], -1, True
    while pending:
        core = pending.pop()
        for link in range(links.shape[1]):
            other = np.intp(links[core, link])
            if place[other] >= 0 and (
                covered[other] == own or sign * (values[other] - halfway) > 0
            ):
                visible[place[other]], place[other] = True, -1
                pending.append(other)
    for core in window:
        place[core] = -1


@kernel
def _fit_spots(positions: _Floats, values: _Floats, window: _Window, fits: Fits, n: int) -> None:
    """Fit each width's best placed spot by generalised least squares."""
    cores, visible, precision, pulls, energy, sign = window
    count, zero, one = min(_SPOT_CORES, len(cores)), np.float32(0), np.float32(1)
    profiles, weighted = np.empty((count, _TRIES), np.float32), np.empty(_TRIES, np.float32)
    matches, norms = np.zeros(_TRIES), np.zeros(_TRIES, np.float32)
    for a in range(count):
        down = np.float32(positions[cores[a], 0] - positions[cores[0], 0])
        across = np.float32(positions[cores[a], 1] - positions[cores[0], 1])
        for t in range(_TRIES):
            dy = (down - _TRIED_DOWN[t]) / _TRIED_WIDTHS[t]
            dx = (across - _TRIED_ACROSS[t]) / _TRIED_WIDTHS[t]
            # The 16th power is close to the exponential, and far quicker.
            light = one - (dy * dy + dx * dx) / np.float32(32)
            light = light * light if light > np.float32(0.3) else zero
            light *= light
            light *= light
            profiles[a, t] = light * light
            weighted[t] = precision[a, a] * profiles[a, t]
        for b in range(a):
            twice = precision[a, b] + precision[a, b]
            for t in range(_TRIES):
                weighted[t] += twice * profiles[b, t]
        for t in range(_TRIES):
            norms[t] += weighted[t] * profiles[a, t]
            matches[t] += pulls[a] * profiles[a, t]
    scores = matches / np.sqrt(norms)
    for a in range(1, count):
        for t in range(_TRIES):
            # A spot that is far brighter elsewhere belongs to another peak.
            scores[t] *= visible[a] * profiles[a, t] < 1.5 * profiles[0, t]
    for width in range(len(_WIDTHS)):
        best = width * _PLACES + np.argmax(scores[width * _PLACES : (width + 1) * _PLACES])
        if not 0 < scores[best] < np.inf:
            continue
        shape, covers, scale = MAX_CORES + width, 0, matches[best] / norms[best]
        variance = max(energy - scores[best] ** 2, 0) / (visible.sum() - 2)
        for a in range(count):
            gain = (scale * profiles[a, best]) ** 2 * precision[a, a]
            is_lit = gain > _MIN_SIGNIFICANCE**2 * variance and profiles[a, best] > _MIN_SHARE
            if a == 0 or (covers < MAX_CORES and is_lit):
                fits.cores[n, shape, covers] = cores[a]
                covers += 1
        fits.explained[n, shape], fits.variance[n, shape] = scores[best] ** 2, variance
        fits.height[n, shape] = scale * profiles[0, best]
        fits.level[n, shape] = values[cores[0]] - sign * fits.height[n, shape]


@short_loop_kernel
def _grow_patch(
    links: _Links, values: _Floats, window: _Window, place: _Indices, fits: Fits, n: int
) -> None:
    """Add the adjacent core that stands out most, again and again. Each has its own amplitude.

    This is forward selection, with the precision factorised one core at a time.
    """
    cores, visible, precision, pulls, energy, sign = window
    size, freedom = len(cores), visible.sum() - 1
    factors, inverse = np.empty((MAX_CORES, size)), np.zeros((MAX_CORES, MAX_CORES))
    amplitudes, errors, members = (
        np.zeros(MAX_CORES),
        np.zeros(MAX_CORES),
        np.zeros(MAX_CORES, np.intp),
    )
    diagonal, touching = np.empty(size), np.zeros(size, np.bool_)
    for a in range(size):
        diagonal[a], place[cores[a]] = precision[a, a], a
    added, explained = 0, 0.0
    for shape in range(min(MAX_CORES, freedom // 2)):
        members[shape], visible[added], root = added, False, np.sqrt(diagonal[added])
        score, inverse[shape, shape] = pulls[added] / root, 1 / root
        for a in range(size):
            factors[shape, a] = precision[added, a] / root
        for k in range(shape):
            overlap = factors[k, added] / root
            for a in range(size):
                factors[shape, a] -= overlap * factors[k, a]
            for m in range(k + 1):
                inverse[shape, m] -= overlap * inverse[k, m]
        for a in range(size):
            pulls[a] -= score * factors[shape, a]
            diagonal[a] -= factors[shape, a] ** 2
        explained += score**2
        variance, is_lit, peak = max(energy - explained, 0) / (freedom - shape - 1), True, 0
        for k in range(shape + 1):
            amplitudes[k] += score * inverse[shape, k]
            errors[k] += inverse[shape, k] ** 2
            is_lit &= amplitudes[k] > _MIN_SIGNIFICANCE * np.sqrt(variance * errors[k])
            peak = k if amplitudes[k] > amplitudes[peak] else peak
            fits.cores[n, shape, k] = cores[members[k]]
        if is_lit:
            closure = _closure(links, values, fits.cores[n, shape], amplitudes[: shape + 1], sign)
            fits.explained[n, shape], fits.variance[n, shape] = explained * closure**2, variance
            fits.height[n, shape] = amplitudes[peak]
            fits.level[n, shape] = values[cores[members[peak]]] - sign * amplitudes[peak]
        for link in range(links.shape[1]):
            if place[links[cores[added], link]] >= 0:
                touching[place[links[cores[added], link]]] = True
        best = 0.0
        for a in range(size):
            if visible[a] and touching[a] and pulls[a] > 0 and pulls[a] ** 2 > best * diagonal[a]:
                best, added = pulls[a] ** 2 / diagonal[a], a
        if best == 0:
            break
    for core in cores:
        place[core] = -1


@short_loop_kernel
def _closure(
    links: _Links, values: _Floats, cores: NDArray[np.int32], amplitudes: _Floats, sign: int
) -> float:
    """Return the smallest step down from a patch to a core outside, as a share of its amplitude.

    It is about 0 for the end of a fibre or the corner of a bright area, which are not objects.
    """
    closure = 1.0
    for k in range(len(amplitudes) if len(amplitudes) > 2 else 0):
        for link in range(links.shape[1]):
            other = links[cores[k], link]
            step = sign * (values[cores[k]] - values[other]) / amplitudes[k]
            if other >= 0 and step < closure and other not in cores:
                closure = step
    return max(closure, 0.0)
