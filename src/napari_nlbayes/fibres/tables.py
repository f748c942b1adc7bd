"""The outliers of a video as a table, for any threshold and with the user's decisions."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial import KDTree

from napari_nlbayes.fibres.calibration.bundle import Bundle
from napari_nlbayes.fibres.graph import components
from napari_nlbayes.fibres.kinds import BRIGHT, DARK, DEAD, REJECTED

_Floats = NDArray[np.float32]

_PERSISTENT_SHARE = 0.8
_FEWEST_FRAMES_TO_PERSIST = 3


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise ValueError("The threshold is a probability, from 0 to 1.")


@dataclass(frozen=True, eq=False)
class OutlierResults:
    """What the sampler found at each core. Arrays are (frames, cores), colours averaged.

    Attributes
    ----------
    shifts
        (frames, 2): where each frame's cores lie, against the bundle's centres.
    decisions
        "accepted" or "rejected" by (frame, core). Those rows stay at any threshold.
    """

    bundle: Bundle
    probability: _Floats
    amplitude: _Floats
    observed: _Floats
    restored: _Floats
    shifts: NDArray[np.float64]
    decisions: dict[tuple[int, int], str] = field(default_factory=dict)

    def table(self, threshold: float = 0.5) -> pd.DataFrame:
        """Return one row for each outlier and each dead core of each frame."""
        check_threshold(threshold)
        is_dead, listed = self.bundle.is_dead, self.probability > threshold
        persistent = listed.mean(axis=0) >= _PERSISTENT_SHARE
        persistent &= len(listed) >= _FEWEST_FRAMES_TO_PERSIST
        listed |= is_dead
        for place in self.decisions:
            listed[place] = True
        frame, core = where = np.nonzero(listed)
        review = np.full(len(core), "", object)
        keys = frame * listed.shape[1] + core
        for (own_frame, own_core), decision in self.decisions.items():
            review[np.searchsorted(keys, own_frame * listed.shape[1] + own_core)] = decision
        dead, bright = is_dead[core], self.amplitude[where] > 0
        rows, columns = (self.bundle.centres[core] + self.shifts[frame]).T
        passing = ~dead & ~persistent[core] & (review != REJECTED)
        return pd.DataFrame(
            {
                "frame": frame,
                "core": core,
                "y": rows,
                "x": columns,
                "kind": np.where(dead, DEAD, np.where(bright, BRIGHT, DARK)),
                "probability": np.where(dead, np.nan, self.probability[where]),
                "amplitude": np.where(dead, np.nan, self.amplitude[where]),
                "observed": self.observed[where],
                "restored": self.restored[where],
                "persistent": dead | persistent[core],
                "object": self._objects(keys, passing, bright),
                "review": review,
            }
        )

    def inherit_decisions(self, earlier: "OutlierResults") -> None:
        """Take over the decisions on an earlier run of the same frames, matching cores by place."""
        tree = KDTree(self.bundle.centres)
        for (frame, core), decision in earlier.decisions.items():
            distance, own = tree.query(earlier.bundle.centres[core])
            if frame < len(self.probability) and distance < self.bundle.graph.spacing / 2:
                self.decisions[frame, int(own)] = decision

    def counts(self, table: pd.DataFrame) -> pd.DataFrame:
        """Count a table's objects, persistent cores and dead cores for each frame."""
        kept = table[table["review"] != REJECTED]
        objects, is_dead = kept[kept["object"] > 0].drop_duplicates("object"), kept["kind"] == DEAD
        groups = {
            "bright_objects": objects[objects["kind"] == BRIGHT],
            "dark_objects": objects[objects["kind"] == DARK],
            "persistent_cores": kept[kept["persistent"] & ~is_dead],
            "dead_cores": kept[is_dead],
        }
        frames = len(self.probability)
        counts = {
            name: np.bincount(rows["frame"], minlength=frames) for name, rows in groups.items()
        }
        return pd.DataFrame({"frame": np.arange(frames), **counts})

    def summary(self, table: pd.DataFrame, counts: pd.DataFrame) -> str:
        """Describe a table and its counts in a sentence."""
        bright, dark = counts["bright_objects"].sum(), counts["dark_objects"].sum()
        persistent = table["core"][table["persistent"] & (table["kind"] != DEAD)].nunique()
        video = f" in {len(counts)} frames; {persistent:,} cores flagged throughout"
        return (
            f"{bright:,} bright and {dark:,} dark objects{video if len(counts) > 1 else ''}; "
            f"{self.bundle.is_dead.sum():,} of {len(self.bundle.centres):,} cores dead."
        )

    def _objects(
        self, keys: NDArray[np.intp], passing: NDArray[np.bool_], bright: NDArray[np.bool_]
    ) -> NDArray[np.intp]:
        """Number groups of adjacent passing cores of one kind and frame from 1; the rest get 0."""
        graph, numbers = self.bundle.graph, np.zeros(len(keys), np.intp)
        keys, bright = keys[passing], bright[passing]
        cores = keys % len(graph)
        degrees = np.diff(graph.starts).astype(np.intp)[cores]
        row = np.repeat(np.arange(len(keys)), degrees)
        edge = graph.starts[cores][row] + np.arange(len(row)) - (np.cumsum(degrees) - degrees)[row]
        wanted = keys[row] - cores[row] + graph.neighbours[edge]
        other = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        linked = (keys[other] == wanted) & (bright[other] == bright[row]) & ~graph.is_sliver[edge]
        numbers[passing] = components(np.column_stack([row, other])[linked], len(keys)) + 1
        return numbers
