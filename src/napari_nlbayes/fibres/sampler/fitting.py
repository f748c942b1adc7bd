"""Fitting every shape to each peak, against the background around it."""

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.sampler.kriging import empty_batch, solve_batch
from napari_nlbayes.fibres.sampler.patches import fit_patches
from napari_nlbayes.fibres.sampler.process import Process
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES, SHAPES, Fits
from napari_nlbayes.fibres.sampler.spots import fit_spots
from napari_nlbayes.jit import kernel, short_loop_kernel
from napari_nlbayes.lanes import LANES

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]
_Links = NDArray[np.int32]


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
    (count, size), each = windows.shape, (len(windows), SHAPES)
    members = np.full((count, SHAPES, MAX_CORES), -1, np.int32)
    fits = Fits(members, np.zeros(each), np.zeros(each), np.zeros(each), np.zeros(each))
    for n in range(count):
        members[n, 0, 0], fits.level[n] = windows[n, 0], values[windows[n, 0]]
    visible = _visible(links, values, covered, windows, signs)
    batch, freedom = empty_batch(size), np.empty(LANES)
    for start in range(0, count, LANES):
        for lane in range(LANES):
            n, level, seen = min(start + lane, count - 1), 0.0, 0
            for a in range(size):
                level, seen = (
                    values[windows[n, a]] if visible[n, a] else level,
                    seen + visible[n, a],
                )
            for a in range(size):
                batch.cores[lane, a], batch.visible[a, lane] = windows[n, a], visible[n, a]
                batch.centred[a, lane] = visible[n, a] * signs[n] * (values[windows[n, a]] - level)
            freedom[lane] = seen - 1
        solve_batch(process, batch)
        fit_spots(batch, freedom, fits, start)
        fit_patches(batch, freedom, links, values, signs, fits, start)
    for n in range(count):
        for shape in range(SHAPES):
            fits.level[n, shape] -= signs[n] * fits.height[n, shape]
    return fits


@short_loop_kernel
def _visible(
    links: _Links,
    values: _Floats,
    covered: NDArray[np.int8],
    windows: _Indices,
    signs: NDArray[np.int8],
) -> NDArray[np.bool_]:
    """Mark the background, and those objects that may be parts of the one at the first core."""
    visible, size = np.empty(windows.shape, np.bool_), windows.shape[1]
    place, pending = np.full(len(values) + 1, -1, np.int8), np.empty(size, np.intp)
    for n in range(len(windows)):
        first, total, count = windows[n, 0], 0.0, 1e-9
        for a in range(size):
            visible[n, a], place[windows[n, a]] = covered[windows[n, a]] == 0, a
            total, count = total + visible[n, a] * values[windows[n, a]], count + visible[n, a]
        own, halfway = covered[first] or signs[n], (values[first] + total / count) / 2
        pending[0], place[first], visible[n, 0], waiting = first, -1, True, int(count < size)
        while waiting:
            core, waiting = pending[waiting - 1], waiting - 1
            for link in range(links.shape[1]):
                other = links[core, link]
                if place[other] >= 0 and (
                    covered[other] == own or signs[n] * (values[other] - halfway) > 0
                ):
                    visible[n, place[other]], place[other] = True, -1
                    pending[waiting], waiting = other, waiting + 1
        for a in range(size):
            place[windows[n, a]] = -1
    return visible
