"""The objects that a frame might hold, and how often its tissue makes the like of each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.sampler.background import Background
from napari_nlbayes.fibres.sampler.peaks import Channel
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES, SHAPES, Fits
from napari_nlbayes.jit import short_loop_kernel

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]
_Signs = NDArray[np.int8]

_SIZES, _SPOTS = np.arange(1, MAX_CORES + 1), np.ones(SHAPES - MAX_CORES)
# Each amplitude that a patch fits lets the tissue reach a higher contrast with it.
_TISSUE_SCALES = np.append(0.68 * _SIZES**0.42, _SPOTS)
# The tissue's tail is fitted from this contrast up, and nothing fainter counts as an object.
_MIN_CONTRAST = 2.5
# No scene that was tried decays more slowly, so a longer tail is made of objects.
_MAX_DECAY = 1.8
# Even pure noise reaches it this often.
_MIN_FEATURES_PER_CORE = 0.01
# A shape's evidence is variance^−power × exp(−cost), if its contrast is this share of the best.
_EVIDENCE_POWER, _COSTS, _MIN_SHARE = 11, np.append(4 * (_SIZES - 1), 7 * _SPOTS), 0.7
# In log density; see `Candidates.joined`.
_MEAN_HANDICAP = 2.0
# An island of more cores has run on into the tissue. One with this many at its top is a clump.
_MAX_ISLAND, _MIN_CLUMP = 2 * MAX_CORES, 8
# Twenty features of a rough tissue, and as many of each shape, steady the fits to a frame.
_PRIOR_EXCESSES = -np.log(np.linspace(0.025, 0.975, 20))


class Candidates(NamedTuple):
    """One row for each peak that stands out.

    Attributes
    ----------
    channel, sign
        The channel in which the peak lies, and whether it is bright (1) or dark (−1).
    amplitude
        How far the brightest core stands out, in the values' units.
    level
        The background under that core.
    contrast
        The best shape's fitted amplitude in its own standard errors, over `_TISSUE_SCALES`.
    log_tissue
        The log of how many features of this contrast the tissue makes in the frame, per unit
        of log amplitude.
    shape_ratio
        (candidates, shapes): each shape's probability, over its share among the tissue's features.
    cores
        As in `Fits`.
    """

    channel: _Indices
    sign: _Signs
    amplitude: _Floats
    level: _Floats
    contrast: _Floats
    log_tissue: _Floats
    shape_ratio: _Floats
    cores: NDArray[np.int32]

    @classmethod
    def of(cls, channel: Channel, fits: Fits, background: Background) -> "Candidates":
        """Return a channel's peaks before they are weighed against the tissue, strongest first."""
        signs, contrasts = channel.signs, np.zeros_like(fits.explained)
        lit = np.flatnonzero(fits.explained > 0)
        explained, local, level, height = (column.ravel()[lit] for column in fits[1:])
        variance = background.variance(local, level, signs[lit // SHAPES] * height)
        contrasts.ravel()[lit] = np.sqrt(explained / variance) / _TISSUE_SCALES[lit % SHAPES]
        best = contrasts.argmax(axis=1)
        contrast = contrasts[np.arange(len(best)), best]
        kept = np.flatnonzero(contrast > _MIN_CONTRAST)
        kept = kept[np.argsort(-contrast[kept], kind="stable")]
        return cls(
            np.full(len(kept), channel.number),
            signs[kept],
            fits.height[kept, best[kept]],
            fits.level[kept, best[kept]],
            contrast[kept],
            np.zeros(len(kept)),
            _shape_probabilities(fits.variance[kept], fits.explained[kept], contrasts[kept]),
            fits.cores[kept],
        )

    @classmethod
    def joined(cls, parts: "Sequence[Candidates]", mean_channel: int) -> "Candidates":
        """Join several channels' candidates, strongest first.

        The mean of the channels has to be clearly better, or one dye's objects would be split
        between two rates.
        """
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        order = joined.log_tissue + _MEAN_HANDICAP * (joined.channel == mean_channel)
        return joined.take(np.argsort(order, kind="stable"))

    def distinct(self, values: _Floats, links: NDArray[np.int32]) -> "Candidates":
        """Keep the first of those that show one feature. `values` has a column for each channel."""
        return self.take(_is_distinct(self, values, links))

    def weighed(self, is_tissue: NDArray[np.bool_]) -> "Candidates":
        """Fit the tissue's features to the candidates that lie wholly on these cores."""
        likeliest = self.cores[np.arange(len(self.sign)), self.shape_ratio.argmax(axis=1)]
        of_tissue = np.append(is_tissue, True)[likeliest].all(axis=1)
        log_tissue, shares = np.empty(len(self.sign)), []
        for own in (self.sign < 0, self.sign > 0):
            log_tissue[own] = _log_tail(self.contrast[own], of_tissue[own], len(is_tissue))
            # Weighted, as it is the strong features that are taken for objects.
            weights = (self.contrast - _MIN_CONTRAST).clip(max=3) * (own & of_tissue)
            counts = np.einsum("n,ns->s", weights, self.shape_ratio) + len(_PRIOR_EXCESSES)
            shares.append(counts / counts.sum())
        ratios = self.shape_ratio / np.array(shares)[self.sign.clip(0)]
        return self._replace(log_tissue=log_tissue, shape_ratio=ratios)

    def take(self, rows: _Indices | NDArray[np.bool_]) -> "Candidates":
        return Candidates._make(column[rows] for column in self)


def _log_tail(contrast: _Floats, of_tissue: NDArray[np.bool_], cores: int) -> _Floats:
    """Fit an exponential tail by its middle half, which a few unnoticed objects hardly move."""
    excess = contrast - _MIN_CONTRAST
    middle = _interquartile_mean(np.append(excess[of_tissue], _PRIOR_EXCESSES))
    decay = middle / _interquartile_mean(_PRIOR_EXCESSES)
    decay = min(decay, _MAX_DECAY)
    count = max(of_tissue.sum() or len(contrast), _MIN_FEATURES_PER_CORE * cores)
    log_density: _Floats = np.log(count * contrast / decay) - excess / decay
    return log_density


def _interquartile_mean(values: _Floats) -> float:
    # Not scipy.stats', whose import fails while another thread is importing torch.
    return float(np.sort(values)[len(values) // 4 : len(values) - len(values) // 4].mean())


@short_loop_kernel
def _shape_probabilities(variance: _Floats, explained: _Floats, contrasts: _Floats) -> _Floats:
    """Weigh the shapes of nearly the best contrast by the variance that they leave unexplained."""
    probabilities, evidence = np.zeros_like(variance), np.empty(SHAPES)
    for n in range(len(variance)):
        floor = least = total = 0.0
        for shape in range(SHAPES):
            floor = max(floor, 1e-12 * explained[n, shape])
            least = max(least, _MIN_SHARE * contrasts[n, shape])
        best = -np.inf
        for shape in range(SHAPES):
            evidence[shape] = -np.inf
            if contrasts[n, shape] >= least:
                left = max(variance[n, shape], floor)
                evidence[shape] = -_EVIDENCE_POWER * np.log(left) - _COSTS[shape]
                best = max(best, evidence[shape])
        for shape in range(SHAPES):
            # Leaving out the negligible ones saves most of the sampler's work.
            if evidence[shape] - best >= np.log(0.01):
                probabilities[n, shape] = np.exp(evidence[shape] - best)
                total += probabilities[n, shape]
        for shape in range(SHAPES):
            probabilities[n, shape] /= total
    return probabilities


@short_loop_kernel
def _is_distinct(
    candidates: Candidates, values: _Floats, links: NDArray[np.int32]
) -> NDArray[np.bool_]:
    """Let each claim its likeliest shape and its island, unless it is part of an earlier one.

    Its island is the connected cores above half of its height, or if those are many, its peak.
    On rough tissue, a clump's corner can stand out more than the whole; its shapes get the rest.
    """
    channels, signs, amplitudes, levels, _, _, shape_ratios, cores = candidates
    distinct, claimed = np.zeros(len(signs), np.bool_), np.zeros(len(values) + 1, np.bool_)
    island, reached_by = np.empty(_MAX_ISLAND + links.shape[1], np.intp), np.full(len(values), -1)
    for n in range(len(signs)):
        channel, level, scale = channels[n], levels[n], signs[n] / amplitudes[n]
        peak, is_claimed = cores[n, 0, 0], False
        for k in range(links.shape[1]):
            other = links[peak, k]
            is_claimed |= claimed[other] and (values[other, channel] - level) * scale > 1
        if is_claimed or claimed[peak]:
            continue
        island[0], reached_by[peak], done, size = peak, n, 0, 1
        while done < size <= _MAX_ISLAND:
            for k in range(links.shape[1]):
                other = links[island[done], k]
                if other < 0:
                    break
                is_new = (reached_by[other] != n) & ((values[other, channel] - level) * scale > 0.5)
                island[size], reached_by[other], size = other, n, size + is_new
            done += 1
        size = size if size <= _MAX_ISLAND else 1
        for k in range(size):
            is_claimed |= claimed[island[k]]
        if is_claimed:
            continue
        distinct[n], likeliest, top = True, shape_ratios[n].argmax(), 0
        for k in range(MAX_CORES):
            claimed[cores[n, likeliest, k]] = cores[n, likeliest, k] >= 0
        for k in range(size):
            claimed[island[k]] = True
            if (values[island[k], channel] - level) * scale > 2 / 3:
                island[top], top = island[k], top + 1
        for shape in range(SHAPES if top >= _MIN_CLUMP else 0):
            for core in island[: top if shape_ratios[n, shape] > 0 else 0]:
                for k in range(MAX_CORES):
                    if cores[n, shape, k] in (core, -1):
                        cores[n, shape, k] = core
                        break
    return distinct
