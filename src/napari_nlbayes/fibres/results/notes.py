"""What a user must be told of a video's frames, motion and defects."""

import numpy as np
import pandas as pd

from napari_nlbayes.fibres.kinds import BRIGHT, DARK, REJECTED
from napari_nlbayes.fibres.results.findings import Findings
from napari_nlbayes.fibres.results.tables import in_use
from napari_nlbayes.fibres.video.defects import OTHER_TISSUE


def video_notes(findings: Findings) -> list[str]:
    """Return the notes that go into a run's record, and that no review changes."""
    states, is_new, notes = findings.states, ~findings.is_repeat, []
    if blank := states["is_blank"].sum():
        notes.append(f"The means per frame leave out the blank frames, {blank} in all.")
    if away := np.count_nonzero(~states["in_contact"] & ~states["is_blank"]):
        notes.append(
            f"The probe was out of contact in {away:,} of {len(states):,} frames. The means leave "
            "those out, unless you put them back."
        )
    if repeats := np.count_nonzero(~is_new):
        notes.append(
            f"A frame that repeats the one before counts once with it; {repeats:,} in all."
        )
    motion, is_used = findings.motion, is_new & ~findings.is_left_out
    if breaks := np.count_nonzero(np.diff(motion.stretches[is_used & motion.is_measured])):
        times = "once" if breaks == 1 else f"{breaks} times"
        notes.append(
            f"The probe's motion was lost {times}, so an object may be counted in several tracks."
        )
    if is_used.sum() > 1 and (unplaced := np.count_nonzero(is_used & ~motion.is_measured)):
        notes.append(
            f"In {unplaced:,} of {is_used.sum():,} frames, too little tissue shows to measure the "
            "probe's motion. It is taken to lie still there; check that it was in contact."
        )
    return notes


def dust_note(findings: Findings, bright_per_frame: float) -> str:
    """Say so if there are objects, and the tissue moved too little to tell them from dust."""
    motion, graph = findings.motion, findings.bundle.graph
    frames = np.flatnonzero(motion.is_measured & ~findings.is_left_out)
    if len(findings.states) == 1 or not bright_per_frame >= 1:
        return ""
    middles = motion.on_tissue(frames, graph.centres.mean(axis=0)) / graph.spacing
    if len(frames) and (
        np.ptp(motion.stretches[frames]) or np.hypot(*np.ptp(middles, axis=0)) > OTHER_TISSUE
    ):
        return ""
    return "The tissue hardly moved, so any dust on the probe is among the objects."


def summary(findings: Findings, counts: pd.DataFrame, tracks: pd.DataFrame) -> str:
    """Describe the tables of counts and of tracks, at one threshold, in a sentence or two."""
    bright, dark = in_use(counts)[["bright_objects", "dark_objects"]].mean().fillna(0)
    where = "" if findings.region is None else " in the region"
    objects = f"{bright:,.0f} bright and {dark:,.0f} dark objects{where}"
    if len(counts) > 1:
        kinds = tracks["kind"][tracks["review"] != REJECTED]
        objects = (
            f"{(kinds == BRIGHT).sum():,} bright and {(kinds == DARK).sum():,} dark tracks"
            f"{where}, with {bright:,.1f} bright and {dark:,.1f} dark objects per frame"
        )
        if left_out := counts["left_out"].sum():
            objects += f". {left_out:,} of {len(counts):,} frames are left out"
    dead, defects = findings.bundle.is_dead, findings.is_defect.sum()
    # An export's cores are only a grid, and the vendor has filled in the dead ones.
    cores = [] if findings.bundle.is_export else [f"{dead.sum():,} of {len(dead):,} cores are dead"]
    if defects:
        cores.append(f"{defects:,}{'' if cores else ' cores'} stayed flagged while the scene moved")
    return f"{'. '.join(filter(None, [objects, ', and '.join(cores)]))}."
