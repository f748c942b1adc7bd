"""From an estimate to the residual that is removed, and the evidence on it, in bands of rows.

Bands share the work among the cores, and keep the memory of a large plane small.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.denoising.filters import cell_sums
from napari_nlbayes.denoising.inference.evidence import (
    Powers,
    power_maps,
    sample_of,
    weigh_evidence,
)
from napari_nlbayes.denoising.inference.light import CELL, lost_light, removable_share
from napari_nlbayes.denoising.inference.patterns import find_pattern
from napari_nlbayes.denoising.inference.report import PATTERN, Sign
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Tile
from napari_nlbayes.denoising.priors.solver import each_tile

_Floats = NDArray[np.float32]

_BAND_PIXELS, _MIN_BAND_CELLS = 2**16, 16


@dataclass(frozen=True)
class Conclusion:
    """The residual, and what it says of itself.

    Attributes
    ----------
    returned_noise
        The share of the noise's variance that came back with a pattern.
    sample
        As `sample_of` gives it.
    """

    residual: _Floats
    signs: Sequence[Sign] = ()
    returned_noise: float = 0.0
    sample: Sequence[int] = ()


def conclude(
    plane: NoisyPlane, noisy: _Floats, estimate: _Floats, limited: _Floats | None = None
) -> Job[Conclusion]:
    """`noisy` is the plane, with each noisier pixel replaced by an ordinary one.

    `limited` is the share of each pixel's estimate to which `removable_share` still has to be
    applied, if that is not all of it.
    """
    (residual, scores), width = np.empty((2, *estimate.shape), np.float32), estimate.shape[1]

    def limit(rows: slice, inner: slice) -> list[_Floats]:
        variance, measured = plane.noise.variance(estimate[rows]), plane.measured[rows]
        removed = noisy[rows] - estimate[rows]
        if limited is None:
            removed *= removable_share(estimate[rows], variance)
        elif limited[rows].any():
            removed *= 1 - limited[rows] * (1 - removable_share(estimate[rows], variance))
        residual[rows][inner] = removed[inner]
        removed *= measured
        scores[rows][inner] = (removed / np.sqrt(variance))[inner].clip(-1e6, 1e6)
        return [removed, variance * measured]

    taken, around = yield from _sums_by_cell(limit, estimate.shape)
    signs = []
    if pattern := find_pattern(scores, plane.spectrum):
        returned = pattern.scores * np.sqrt(plane.noise.variance(estimate)) * plane.measured
        residual -= returned
        scores -= pattern.scores
        taken -= cell_sums(returned, CELL)
        signs.append(Sign(PATTERN, pattern.share))
    lost, final = lost_light(taken, around), np.empty_like(estimate)

    def conserve(rows: slice, inner: slice) -> list[_Floats]:
        variance = plane.noise.variance(estimate[rows])
        share = lost[rows.start // CELL : rows.stop // CELL].repeat(CELL, 1).repeat(CELL, 0)
        removed = residual[rows] - variance * share[: len(variance), :width]
        final[rows][inner] = (removed + (plane.pixels[rows] - noisy[rows]))[inner]
        return power_maps(noisy[rows], removed, variance, plane.measured[rows])

    sums = yield from _sums_by_cell(conserve, estimate.shape)
    signs += weigh_evidence(Powers(*sums))
    return Conclusion(final, signs, pattern.noise_share if pattern else 0, sample_of(scores))


def _sums_by_cell(
    maps_of: Callable[[slice, slice], list[_Floats]], shape: tuple[int, ...]
) -> Job[NDArray[np.float64]]:
    """`maps_of` takes a band's rows with a cell to spare on each side, and its own among those."""
    height, width = shape
    step, sums = CELL * max(_BAND_PIXELS // width // CELL, _MIN_BAND_CELLS), []

    def solve(band: Tile) -> NDArray[np.float64]:
        top = max(band.rows.start - CELL, 0)
        inner = slice(band.rows.start - top, band.rows.stop - top)
        maps = maps_of(slice(top, band.rows.stop + CELL), inner)
        return np.stack([cell_sums(own[inner], CELL) for own in maps])

    bands = [Tile(range(top, top + step), range(width)) for top in range(0, height, step)]
    yield from each_tile(bands, solve, lambda _, cells: sums.append(cells))
    return np.concatenate(sums, axis=1)
