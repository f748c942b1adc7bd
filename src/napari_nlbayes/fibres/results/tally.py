"""The tables of a review, which follow a decision at a cost that does not grow with the video."""

from collections.abc import Collection
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from napari_nlbayes.fibres.results import tables
from napari_nlbayes.fibres.results.findings import Findings
from napari_nlbayes.fibres.results.review import reviewed

_PLACE = ["frame", "brightest_core"]


class Tally:
    """The `objects`, the `counts`, and the `tracks` with the rejected ones, at one threshold."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self._is_left_out, sightings = (
            findings,
            findings.is_left_out,
            reviewed(findings),
        )
        self.objects = tables.object_table(findings, sightings)
        self.tracks = tables.track_table(findings, self.objects)
        cores, frames = tables.core_table(findings, sightings), np.arange(len(findings.states))
        self.counts = tables.count_table(findings, sightings, cores, frames)
        self._dead = lru_cache(1)(partial(tables.dead_table, findings))

    def follow(self, changed_frames: Collection[int]) -> bool:
        """Take in new decisions on these frames.

        It returns False if they add or remove a row or a frame, which needs a new tally.
        """
        findings, frames = self.findings, sorted(changed_frames)
        sightings = reviewed(findings, frames=frames)
        new = tables.object_table(findings, sightings)
        old = self.objects[self.objects["frame"].isin(frames)]
        has_same_frames = np.array_equal(self._is_left_out, findings.is_left_out)
        if not (has_same_frames and np.array_equal(new[_PLACE], old[_PLACE])):
            return False
        changed = old["track"][old["review"].to_numpy() != new["review"].to_numpy()]
        self.objects.loc[old.index, "review"] = new["review"].to_numpy()
        cores = tables.core_table(findings, sightings)
        counts = tables.count_table(findings, sightings, cores, np.array(frames))
        self.counts = _updated(self.counts, counts, "frame")
        tracks = tables.track_table(findings, self.objects[self.objects["track"].isin(changed)])
        self.tracks = _updated(self.tracks, tracks, "track")
        return True

    def cores(self, frames: range) -> pd.DataFrame:
        """Return the flagged and the dead cores of consecutive frames."""
        table = tables.core_table(self.findings, reviewed(self.findings, frames=frames))
        table["object"] += self.objects["frame"].searchsorted(frames.start) * (table["object"] > 0)
        return tables.in_order(table, self._dead(frames))


def _updated(table: pd.DataFrame, rows: pd.DataFrame, key: str) -> pd.DataFrame:
    if rows.empty:
        return table
    kept = table[~table[key].isin(rows[key])]
    return pd.concat([kept, rows] if len(kept) else [rows]).sort_values(key, ignore_index=True)
