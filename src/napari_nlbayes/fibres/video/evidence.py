"""How likely a track is an object, by all of its frames. docs/fibre-method.md has the rules."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.video.defects import MIN_TRAVEL
from napari_nlbayes.fibres.video.motion import Motion

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

# The log odds of a frame in which it should have shown but did not, and the most that one gives.
_MISSED, _MAX_LOG_ODDS = -3.0, 5.0
# The frames beyond a track's ends, and the cores within the rim, in which it should have shown.
_MARGIN_FRAMES, _MARGIN_CORES = 2, 2.0
# In core spacings: how far other tissue lies, and how well an object's place is known.
OTHER_PLACE, MIN_ERROR = 1.5, 0.7
# Allows for the choices that linking had.
_TRIALS_PER_LINK, _TRIALS_PER_TRACK = 3.0, 10.0
MIN_MOVING_FRAMES = 3


class Evidence:
    """Weighs tracks, whose objects are rows of these arrays.

    `rivals` counts the changes in each one's frame that are at least as clear.
    """

    def __init__(
        self,
        bundle: Bundle,
        motion: Motion,
        frames: _Indices,
        places: _Floats,
        own: _Floats,
        rivals: _Floats,
    ) -> None:
        self._bundle, self._motion = bundle, motion
        self._frames, self._own, self._rivals = frames, own, rivals
        self._spacing = bundle.graph.spacing
        self._on_bundle = places / self._spacing
        self.on_tissue = (places + motion.positions[frames]) / self._spacing
        self._in_view_before, self._in_view_after = map(self._frames_in_view, (-1, 1))

    def probabilities(self, rows: _Indices, errors: _Floats) -> _Floats:
        if self._rides_with_the_probe(rows):
            return np.zeros(len(rows))
        lasting = expit(self._lasting(rows))
        if lasting > 0.5:
            lasting = max(lasting, np.median(self._own[rows]))
        chance = max(lasting, expit(self._moving(rows, errors)))
        # A faint feature beside a track's end is no part of it.
        (clear,) = np.nonzero((self._own[rows] > 0.5) | np.isfinite(self._rivals[rows]))
        chances = np.full(len(rows), chance)
        if len(clear):
            nearest = np.arange(len(rows)).clip(clear[0], clear[-1])
            distances = np.hypot(*(self.on_tissue[rows] - self.on_tissue[rows[nearest]]).T)
            is_apart = distances > (OTHER_PLACE if lasting > 0.5 else 0)
            chances[is_apart] = np.minimum(self._own[rows][is_apart], chance)
        return chances

    def _rides_with_the_probe(self, rows: _Indices) -> bool:
        """Recognise a defect that stands out in too few frames to be known as one."""
        if len(rows) < MIN_MOVING_FRAMES or scatter(self._on_bundle[rows]) > MIN_ERROR / 2:
            return False
        # An even travel scatters the places by a quarter of its length.
        return scatter(self.on_tissue[rows]) > MIN_TRAVEL / 4

    def _lasting(self, rows: _Indices) -> float:
        """Average the log odds: the same tissue, seen again, is no new evidence."""
        frames = self._frames[rows]
        missed = frames[-1] - frames[0] + 1 - len(rows)
        missed += self._in_view_before[rows[0]] + self._in_view_after[rows[-1]]
        odds = logit(self._own[rows]).clip(_MISSED, _MAX_LOG_ODDS)
        if len(rows) == 1 and not missed:
            return float(logit(self._own[rows[0]]))
        return float((odds.sum() + missed * _MISSED) / (len(rows) + missed))

    def _frames_in_view(self, direction: int) -> _Indices:
        """Count for each object the next few frames that show its place."""
        frames, motion, counts = self._frames, self._motion, np.zeros_like(self._frames)
        for step in direction * np.arange(1, _MARGIN_FRAMES + 1):
            others = (frames + step).clip(0, len(motion.stretches) - 1)
            moves = (motion.positions[others] - motion.positions[frames]) / self._spacing
            places = (self._on_bundle - moves) * self._spacing
            around = _MARGIN_CORES * self._spacing * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
            is_seen = np.all([self._bundle.interpolator.covers(places + x) for x in around], axis=0)
            # At the rim it may have left the field, but not while the probe stays where it is.
            is_seen |= np.hypot(*moves.T) < 0.5
            is_same = motion.stretches[others] == motion.stretches[frames]
            counts += is_seen & is_same & (others == frames + step)
        return counts

    def _moving(self, rows: _Indices, errors: _Floats) -> float:
        """Return minus the log of how many such tracks the video's changes would form by chance.

        Each change at a new place, both on the tissue and on the bundle, is new evidence.
        """
        is_change = np.isfinite(self._rivals[rows])
        if is_change.sum() < MIN_MOVING_FRAMES:
            return -np.inf
        (first, *later), errors = rows[is_change], errors[is_change][1:]
        visited = [first]
        expected = np.log(_TRIALS_PER_TRACK * len(self._motion.stretches) * self._rivals[first])
        for row, error in zip(later, errors, strict=True):
            tries = self._frames[row] - self._frames[visited[-1]]
            gaps = (own[visited[-20:]] - own[row] for own in (self.on_tissue, self._on_bundle))
            if min(np.hypot(*own.T).min() for own in gaps) > OTHER_PLACE:
                cores = _TRIALS_PER_LINK * tries * np.pi * max(error, MIN_ERROR) ** 2
                expected += min(np.log(cores * self._rivals[row] / len(self._bundle.graph)), 1)
                visited.append(row)
        return float(-expected) if len(visited) > 1 else -np.inf


def scatter(places: _Floats) -> float:
    return float(np.median(np.hypot(*(places - np.median(places, axis=0)).T)))
