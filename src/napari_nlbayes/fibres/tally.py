"""The tables of a review, which follow a decision at a cost that does not grow with the video."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from napari_nlbayes.fibres import tables
from napari_nlbayes.fibres.members import Members
from napari_nlbayes.fibres.outliers import OutlierResults

_PLACE = ["frame", "brightest_core"]


class Tally:
    """The `objects`, the `counts`, and the `tracks` with the rejected ones, at one threshold."""

    def __init__(self, findings: OutlierResults) -> None:
        self._findings, self._threshold = findings, np.float32(findings.threshold)
        self.objects, self.counts = findings.objects(), findings.counts()
        self.tracks = findings.tracks_of(self.objects)

    def follow(self, frames: Collection[int]) -> bool:
        """Take in new decisions on these frames.

        It returns False if they add or remove a row. That renumbers all, and needs a new tally.
        """
        findings, members = self._findings, self._findings.members(sorted(frames))
        new = tables.object_table(findings.measured, members, self._threshold, findings.region)
        old = self.objects[self.objects["frame"].isin(frames)]
        if not np.array_equal(new[_PLACE], old[_PLACE]):
            return False
        changed = old["track"][old["review"].to_numpy() != new["review"].to_numpy()]
        self.objects.loc[old.index, "review"] = new["review"].to_numpy()
        cores = self._cores(members, with_dead=False)
        counts = tables.count_table(findings.measured, members, cores, findings.region)
        self.counts = _updated(self.counts, counts, "frame")
        tracks = findings.tracks_of(self.objects[self.objects["track"].isin(changed)])
        self.tracks = _updated(self.tracks, tracks, "track")
        return True

    def cores(self, frames: range) -> pd.DataFrame:
        """Return the flagged and the dead cores of consecutive frames."""
        table = self._cores(self._findings.members(frames), with_dead=True)
        earlier_objects = self.objects["frame"].searchsorted(frames.start)
        return table.assign(object=table["object"] + earlier_objects * (table["object"] > 0))

    def _cores(self, members: Members, with_dead: bool) -> pd.DataFrame:
        findings, frames = self._findings, list(members.draws)
        dead = np.flatnonzero(findings.bundle.is_dead & with_dead)
        chosen = self._threshold, findings.region, frames, dead
        return tables.core_table(findings.measured, members, *chosen)


def _updated(table: pd.DataFrame, rows: pd.DataFrame, key: str) -> pd.DataFrame:
    if rows.empty:
        return table
    kept = table[~table[key].isin(rows[key])]
    return pd.concat([kept, rows] if len(kept) else [rows]).sort_values(key, ignore_index=True)
