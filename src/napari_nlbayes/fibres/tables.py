"""The tables of objects, tracks, cores and counts. docs/file-formats.md has their columns."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_nlbayes.fibres.kinds import ACCEPTED, BRIGHT, DARK, DEAD, REJECTED
from napari_nlbayes.fibres.measurements import Measurements, inside
from napari_nlbayes.fibres.members import Members
from napari_nlbayes.fibres.video.motion import Motion

_Floats = NDArray[np.float32]
_Indices = NDArray[np.intp]
_Flags = NDArray[np.bool_]


def object_table(
    measured: Measurements, members: Members, threshold: np.float32, region: _Flags | None
) -> pd.DataFrame:
    numbers, brightest = members.listed(threshold, region)[1], members.brightest
    frame, amplitudes = members.frame[brightest], members.total(members.amplitudes)
    y, x = members.centroids.T
    size = measured.pixel_size
    table = pd.DataFrame(
        {
            "frame": frame,
            "object": numbers,
            "track": members.numbered_tracks(numbers > 0),
            "kind": np.where(members.is_bright, BRIGHT, DARK),
            "y": y,
            "x": x,
            "cores": np.bincount(members.label, minlength=len(numbers)),
            "amplitude": amplitudes.mean(axis=1),
            **measured.by_channel(amplitudes),
            "probability": members.chances,
            "frame_probability": members.frame_probability,
            **({"y_um": y * size[0], "x_um": x * size[1]} if size else {}),
            **measured.times(frame),
            "brightest_core": members.core[brightest],
            "review": members.review,
        }
    )
    return table[numbers > 0].reset_index(drop=True)


def on_tissue(measured: Measurements, motion: Motion, objects: pd.DataFrame) -> NDArray[np.float64]:
    """Return the rows and columns of a table's objects, counted as in the first frame."""
    frame = objects["frame"].to_numpy(int)
    places: NDArray[np.float64] = objects[["y", "x"]].to_numpy(float) - measured.shifts[frame]
    places += motion.positions[frame]
    return places


def track_table(measured: Measurements, motion: Motion, objects: pd.DataFrame) -> pd.DataFrame:
    """Leave out the objects that were rejected, unless their whole track was."""
    is_rejected = objects["review"] == REJECTED
    is_listed = is_rejected.groupby(objects["track"]).transform("all") | ~is_rejected
    kept = objects[(objects["track"] > 0) & is_listed]
    y, x = on_tissue(measured, motion, kept).T
    stretch = motion.stretches[kept["frame"].to_numpy(int)]
    grouped = kept.assign(y=y, x=x, stretch=stretch).groupby("track")
    table = grouped.agg(
        kind=("kind", "first"),
        first_frame=("frame", "min"),
        last_frame=("frame", "max"),
        frames=("frame", "nunique"),
        objects=("frame", "size"),
        probability=("probability", "max"),
        amplitude=("amplitude", "median"),
        stretch=("stretch", "first"),
        tissue_y=("y", "median"),
        tissue_x=("x", "median"),
    )
    travel = grouped[["y", "x"]].last() - grouped[["y", "x"]].first()
    table["displacement"] = np.hypot(*travel.to_numpy(float).T)
    if measured.pixel_size:
        table["displacement_um"] = np.hypot(*(travel.to_numpy(float) * measured.pixel_size).T)
    is_any = {
        own: (kept["review"] == own).groupby(kept["track"]).any() for own in (ACCEPTED, REJECTED)
    }
    return table.assign(review=np.select(list(is_any.values()), list(is_any), "")).reset_index()


def motion_table(measured: Measurements, motion: Motion) -> pd.DataFrame:
    frames, (y, x), size = np.arange(len(motion.stretches)), motion.positions.T, measured.pixel_size
    columns = {"frame": frames, "y": y, "x": x, "stretch": motion.stretches}
    lengths = {"y_um": y * size[0], "x_um": x * size[1]} if size else {}
    return pd.DataFrame(
        columns | {"measured": motion.is_measured} | lengths | measured.times(frames)
    )


def core_table(
    measured: Measurements,
    members: Members,
    threshold: np.float32,
    region: _Flags | None,
    frames: range,
    dead_cores: _Indices,
) -> pd.DataFrame:
    is_listed, numbers = members.listed(threshold, region)
    review = members.review[members.label]
    rows = is_listed[members.label] & ((members.probability > threshold) | (review != ""))
    rows &= (frames.start <= members.frame) & (members.frame < frames.stop)
    label, review = members.label[rows], review[rows]
    flagged = _core_rows(
        measured,
        members.frame[rows],
        members.core[rows],
        np.where(members.is_bright[label], BRIGHT, DARK),
        members.probability[rows],
    ).assign(
        persistent=members.is_defect[label] & measured.is_defect[members.core[rows]],
        object=numbers[label] * (review != REJECTED),
        review=review,
    )
    frame, core = np.repeat(frames, len(dead_cores)), np.tile(dead_cores, len(frames))
    unknown = np.full(len(core), np.nan, np.float32)
    dead = _core_rows(measured, frame, core, np.full(len(core), DEAD), unknown)
    dead = dead.assign(persistent=True, object=0, review="")
    table = pd.concat([flagged, dead[inside(region, measured.places(frame, core))]])
    return table.sort_values(["frame", "core"], ignore_index=True)


def _core_rows(
    measured: Measurements, frame: _Indices, core: _Indices, kind: Any, probability: _Floats
) -> pd.DataFrame:
    y, x = measured.places(frame, core).T
    amplitudes = np.where(np.isnan(probability)[:, None], np.nan, measured.amplitudes[frame, core])
    return pd.DataFrame(
        {
            "frame": frame,
            "core": core,
            "y": y,
            "x": x,
            "kind": kind,
            "probability": probability,
            "amplitude": amplitudes.mean(axis=1),
            "observed": measured.values[frame, core].mean(axis=1),
            "restored": measured.intensities[frame, core].mean(axis=1),
        }
    )


def count_table(
    measured: Measurements, members: Members, cores: pd.DataFrame, region: _Flags | None
) -> pd.DataFrame:
    kept, frames = cores[cores["review"] != REJECTED], range(len(measured.values))
    objects, is_dead = kept[kept["object"] > 0].drop_duplicates("object"), kept["kind"] == DEAD
    groups = {
        "bright_objects": objects[objects["kind"] == BRIGHT],
        "dark_objects": objects[objects["kind"] == DARK],
        "persistent_cores": kept[kept["persistent"] & ~is_dead],
    }
    table = pd.DataFrame({"frame": frames})
    for name, rows in groups.items():
        table[name] = np.bincount(rows["frame"].to_numpy(int), minlength=len(frames))
    dead = np.flatnonzero(measured.bundle.is_dead)
    table["dead_cores"] = [inside(region, measured.places(n, dead)).sum() for n in frames]
    is_possible = inside(region, members.centroids) & ~members.is_defect
    for kind, is_kind in ((BRIGHT, members.is_bright), (DARK, ~members.is_bright)):
        low, high = _intervals(members, is_possible & is_kind).T
        table[f"{kind}_low"] = np.minimum(low, table[f"{kind}_objects"])
        table[f"{kind}_high"] = np.maximum(high, table[f"{kind}_objects"])
    if size := measured.pixel_size:
        cell = measured.bundle.graph.cell_area * size[0] * size[1] / 1e6
        table["area_mm2"] = [cell * measured.cores_seen(n, region) for n in frames]
        for kind in (BRIGHT, DARK):
            table[f"{kind}_per_mm2"] = table[f"{kind}_objects"] / table["area_mm2"]
    blank = {"blank": measured.blank_frames} if len(frames) > 1 else {}
    return table.assign(**measured.times(np.array(frames)), **blank)


def _intervals(members: Members, is_wanted: _Flags) -> NDArray[np.intp]:
    """Return (frames, 2): the central 95% of the posterior of the number of these objects."""
    is_open, is_accepted = (
        is_wanted & (members.review == ""),
        is_wanted & (members.review == ACCEPTED),
    )
    bounds = []
    for start, draws in members.draws.values():
        own = slice(start, start + len(draws))
        counts = draws[is_open[own]].sum(axis=0) + is_accepted[own].sum()
        bounds.append(np.quantile(counts, [0.025, 0.975], method="inverted_cdf"))
    return np.array(bounds, np.intp)


def lit(counts: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that a mean per frame is taken over."""
    return counts[~counts["blank"]] if "blank" in counts else counts


def lone_note(counts: pd.DataFrame, tracks: pd.DataFrame) -> str:
    """Say how many of the counted objects the tracks leave out, if any."""
    counted = counts[["bright_objects", "dark_objects"]].to_numpy().sum()
    if (lone := (counted - tracks["objects"].sum()) / len(lit(counts))) <= 0:
        return ""
    return f"{lone:.1f} objects per frame could not be followed, so they are in no track."
