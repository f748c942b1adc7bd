"""Finding the centre of every core, including the dead ones that show no peak."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import ConvexHull, KDTree, QhullError
from skimage.filters import threshold_otsu

from napari_nlbayes.fibres.calibration.pattern import (
    NoPatternError,
    band_pass,
    core_spacing,
    grey,
    vertex,
)
from napari_nlbayes.fibres.graph import components
from napari_nlbayes.fibres.images import as_picture

_Image = NDArray[np.float32]
_Points = NDArray[np.float64]

_FEWEST_IN_A_PATCH = 25
_LEAST_OUTLINE_CONTRAST = 3.0
# A peak lower than this share of those around it is noise in a gap.
_WEAKEST_PEAK = 0.2
_LEAST_ROOM = 0.88


def find_cores(flat: Any) -> _Points:
    """Return the (row, column) of every core in a flat field or a raw frame.

    The spacing and the bundle's outline are found automatically. Gaps in the lattice get a
    point too; `calibrate_bundle` tells which of those are dead. A flat field gives the best
    result, because a frame shows no cores where the scene is dark.

    Raises
    ------
    ValueError
        If the image shows no core pattern.
    """
    image = grey(as_picture(flat, "flat field"))
    spacing = core_spacing(image)
    peaks = _live_cores(image, spacing)
    if len(peaks) < _FEWEST_IN_A_PATCH:
        raise NoPatternError
    spacing = float(np.median(KDTree(peaks).query(peaks, 7)[0][:, 3:5]))
    try:
        centres = _fill_gaps(peaks, spacing)
    except QhullError as error:
        raise NoPatternError from error
    return centres[np.lexsort((centres[:, 1], np.rint(centres[:, 0] / spacing)))]


def _live_cores(image: _Image, spacing: float) -> _Points:
    filtered = band_pass(image, spacing)
    step = max(int(spacing / 2), 1)
    rows, columns = (size // step for size in filtered.shape)
    squares = (filtered[: rows * step, : columns * step] ** 2).reshape(rows, step, columns, step)
    strength = np.sqrt(ndimage.gaussian_filter(squares.mean(axis=(1, 3)), spacing / step))

    is_peak = (filtered == ndimage.maximum_filter(filtered, 3)) & (filtered > 0)
    pixels = np.argwhere(is_peak[1:-1, 1:-1]) + 1
    coarse = tuple(np.minimum(pixels // step, (rows - 1, columns - 1)).T)
    heights, floor = filtered[tuple(pixels.T)], _outside_strength(strength)
    keep = (strength[coarse] > floor) & (heights > floor) & (heights > 0.4 * strength[coarse])
    # In this wider band, a bright neighbour pulls a peak about as much as it pushes it.
    wider = band_pass(image, spacing, 0.13, 0.8)
    points, heights = _refine(wider, pixels[keep]), heights[keep]
    if len(points) < _FEWEST_IN_A_PATCH:
        return points

    tree = KDTree(points)
    keep = heights > _WEAKEST_PEAK * np.median(heights[tree.query(points, 13)[1]], axis=1)
    first, second = tree.query_pairs(0.6 * spacing, output_type="ndarray").T
    keep[np.where(heights[first] < heights[second], first, second)] = False
    return _in_lattice(points[keep], spacing)


def _outside_strength(strength: _Image) -> float:
    """Return the pattern's strength that parts the bundle from its surroundings, if any."""
    logs = np.log(np.maximum(strength, 0.01 * np.quantile(strength, 0.99) + 1e-30))
    cut = threshold_otsu(logs)
    below, above = logs[logs <= cut], logs[logs > cut]
    if not above.size or np.median(above) - np.median(below) < np.log(_LEAST_OUTLINE_CONTRAST):
        return 0.0
    # As low as the surroundings allow, so that a dim side of the bundle stays in.
    return float(np.exp(min(cut, np.median(below) + np.log(4))))


def _refine(filtered: _Image, pixels: NDArray[np.intp]) -> _Points:
    """Move each peak to the top of the parabola through it and its neighbours."""
    points = pixels.astype(np.float64)
    for axis, step in enumerate(np.eye(2, dtype=np.intp)):
        before, here, after = (filtered[tuple((pixels + k * step).T)] for k in (-1, 0, 1))
        points[:, axis] += vertex(before, here, after)
    return points


def _in_lattice(points: _Points, spacing: float) -> _Points:
    """Drop stray peaks, and patches too small or too thin to be part of a bundle."""
    pairs = KDTree(points).query_pairs(1.35 * spacing, output_type="ndarray")
    crowded = np.bincount(pairs.ravel(), minlength=len(points)) >= 5
    patch = components(pairs, len(points))
    sizes = np.bincount(patch, crowded)
    return points[sizes[patch] >= max(_FEWEST_IN_A_PATCH / 2, 0.01 * sizes.max(initial=0))]


def _fill_gaps(points: _Points, spacing: float) -> _Points:
    """Continue the lattice into every gap inside the convex outline, a ring at a time."""
    faces = ConvexHull(points).equations
    found, first_new = len(points), 0
    while first_new < len(points):
        tree = KDTree(points)
        pairs = tree.query_pairs(1.3 * spacing, output_type="ndarray")
        one, other = points[pairs[pairs[:, 1] >= first_new]].transpose(1, 0, 2)
        along = other - one
        across = along[:, ::-1] * (1, -1) / np.linalg.norm(along, axis=1, keepdims=True)
        across *= spacing * np.sqrt(3) / 2
        apexes = np.concatenate([(one + other) / 2 + across, (one + other) / 2 - across])
        apexes = apexes[np.isinf(tree.query(apexes, distance_upper_bound=0.75 * spacing)[0])]
        apexes = apexes[(apexes @ faces[:, :2].T + faces[:, 2]).max(axis=1) < 0.05 * spacing]
        first_new, points = len(points), np.concatenate([points, _merge(apexes, spacing)])
    # Faults in the packing leave lone gaps too, but smaller ones than a core would.
    distances, nearest = KDTree(points).query(points[found:], 7)
    is_lone = (nearest[:, 1:] < found).all(axis=1)
    is_cramped = distances[:, 1:5].mean(axis=1) < _LEAST_ROOM * spacing
    return np.concatenate([points[:found], points[found:][~(is_lone & is_cramped)]])


def _merge(candidates: _Points, spacing: float) -> _Points:
    """Average the candidates that stand for one core, the best supported first."""
    tree = KDTree(candidates)
    supporters = tree.query_ball_point(candidates, 0.45 * spacing)
    taken, merged = np.zeros(len(candidates), bool), []
    for index in sorted(range(len(candidates)), key=lambda i: -len(supporters[i])):
        if not taken[index]:
            merged.append(candidates[[i for i in supporters[index] if not taken[i]]].mean(axis=0))
            taken[tree.query_ball_point(merged[-1], 0.75 * spacing)] = True
    return np.reshape(merged, (-1, 2))
