"""Telling the bundle's defects, which stay while the scene moves, from objects that lie still."""

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_mean
from napari_nlbayes.fibres.settings import MIN_PROBABILITY

_Floats = NDArray[np.float64]

_MIN_FRAMES = 3
# A view ends when the scene's detail correlates less than this with its first frame's.
_SAME_VIEW = 0.4
_MIN_SHARE_OF_VIEWS = 0.75
_MIN_SIGNIFICANCE = 4


def find_defects(
    graph: CoreGraph, values: NDArray[np.float32], probability: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Mark the cores that stand out in most views of a scene that moves.

    Both arrays are (frames, cores), with NaN values at dead cores. A long pause is one view, so
    it cannot make a defect of a bacterium.
    """
    # Being faint in some frames does not save a core that stands out in all.
    stands_out = probability > MIN_PROBABILITY
    scenes = np.where(stands_out, np.nan, values)
    views = _views(graph, scenes) if len(scenes) >= _MIN_FRAMES else []
    if len(views) < 2:
        return np.zeros(len(graph), bool)
    shares = np.mean([stands_out[frames].mean(axis=0) for frames in views], axis=0)
    is_defect: NDArray[np.bool_] = shares >= _MIN_SHARE_OF_VIEWS
    return is_defect


def _views(graph: CoreGraph, scenes: NDArray[np.float32]) -> list[list[int]]:
    """Group the frames that show the same scene. Blank ones say nothing, and are left out."""
    views: list[list[int]] = []
    first = np.zeros((len(graph), 2))
    for frame, scene in enumerate(scenes):
        detail = _detail(graph, scene)
        if not _is_significant(detail):
            continue
        detail /= np.sqrt(detail[:, 0] @ detail[:, 1])
        if np.vdot(detail, first[:, ::-1]) / 2 < _SAME_VIEW and _is_significant(detail - first):
            views.append([])
            first = detail
        views[-1].append(frame)
    return views


def _is_significant(detail: _Floats) -> bool:
    """Tell whether the two halves agree on more than noise would give."""
    products = detail.prod(axis=1)
    return bool(products.sum() > _MIN_SIGNIFICANCE * np.linalg.norm(products))


def _detail(graph: CoreGraph, scene: NDArray[np.float32]) -> _Floats:
    """Band-pass the scene twice, from halves of the cores that share no noise or transmission."""
    half = np.random.default_rng(0).integers(0, 2, (len(scene), 1))
    halves = np.where(half == np.arange(2), scene[:, None].astype(np.float64), np.nan)
    near = local_mean(halves, graph.nearest[:, :6])
    detail: _Floats = np.nan_to_num(near - local_mean(near, graph.nearest))
    return detail
