"""Telling the bundle's defects, which stay while the scene moves, from objects that lie still."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.graph import CoreGraph
from napari_nlbayes.fibres.sampler.posterior import Objects
from napari_nlbayes.fibres.settings import MIN_PROBABILITY
from napari_nlbayes.fibres.video.motion import Motion

_MIN_FRAMES = 3
# In core spacings: the motion that begins a new view, and more than any object's length.
_VIEW, MIN_TRAVEL = 2.5, 4.5
_MIN_SHARE_OF_VIEWS = 0.75


def find_defects(graph: CoreGraph, found: Sequence[Objects], motion: Motion) -> NDArray[np.bool_]:
    """Mark the cores that stand out in most views of a scene that moves.

    A long pause is one view, so it cannot make a defect of a bacterium. Blank frames say nothing.
    """
    frames, places = np.flatnonzero(motion.is_measured), motion.positions / graph.spacing
    shares, views = np.zeros(len(graph)), list[list[int]]()
    if len(frames) < _MIN_FRAMES:
        return shares > 0
    if np.ptp(motion.stretches[frames]) == 0 and np.hypot(*np.ptp(places, axis=0)) < MIN_TRAVEL:
        return shares > 0
    latest: dict[int, list[int]] = {}
    for frame in frames.tolist():
        view = latest.get(stretch := motion.stretches[frame])
        if view is None or np.hypot(*(places[frame] - places[view[0]])) > _VIEW:
            views.append(view := [])
            latest[stretch] = view
        view.append(frame)
    for view in views:
        for frame in view:
            # Being faint in some frames does not save a core that stands out in all.
            shares[found[frame].cores[found[frame].probability > MIN_PROBABILITY]] += 1 / len(view)
    return shares >= _MIN_SHARE_OF_VIEWS * max(len(views), 2)
