"""The tables of objects, tracks, cores and counts. docs/file-formats.md has their columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial import KDTree

from napari_nlbayes.fibres.kinds import ACCEPTED, BRIGHT, CLUMP, DARK, DEAD, REJECTED
from napari_nlbayes.fibres.measurements import Measurements, inside
from napari_nlbayes.fibres.members import Members
from napari_nlbayes.fibres.video.motion import Motion

_Floats = NDArray[np.float32]
_Indices = NDArray[np.intp]
_Flags = NDArray[np.bool_]

# Objects under about 1.7 core spacings apart count as one. Among objects at random, there are half
# as many such pairs as pairs from there to 3 spacings apart, which can be seen. So with one close
# pair for five objects, a tenth of the objects is hidden. A few pairs may be chance.
_CLOSE, _CROWDED_SHARE, _MIN_CLOSE_PAIRS = 3.0, 0.2, 5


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
            "kind": members.kinds,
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
    is_repeat = measured.is_repeat[objects["frame"].to_numpy(int)]
    kept = objects[(objects["track"] > 0) & is_listed & ~is_repeat]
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
    frames: Sequence[int],
    dead_cores: _Indices,
) -> pd.DataFrame:
    is_listed, numbers = members.listed(threshold, region)
    review = members.review[members.label]
    rows = is_listed[members.label] & ((members.probability > threshold) | (review != ""))
    wanted = np.array(frames, np.intp)
    rows &= np.isin(members.frame, wanted)
    label, review = members.label[rows], review[rows]
    flagged = _core_rows(
        measured,
        members.frame[rows],
        members.core[rows],
        members.kinds[label],
        members.probability[rows],
    ).assign(
        persistent=members.is_defect[label] & measured.is_defect[members.core[rows]],
        object=numbers[label] * (review != REJECTED),
        review=review,
    )
    frame, core = np.repeat(wanted, len(dead_cores)), np.tile(dead_cores, len(frames))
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
    """Return a row for each of the members' frames."""
    kept, frames = cores[cores["review"] != REJECTED], np.array(list(members.draws))
    total = len(measured.values)
    objects, is_dead = kept[kept["object"] > 0].drop_duplicates("object"), kept["kind"] == DEAD
    groups = {
        "bright_objects": objects[objects["kind"] == BRIGHT],
        "dark_objects": objects[objects["kind"] == DARK],
        "persistent_cores": kept[kept["persistent"] & ~is_dead],
    }
    table = pd.DataFrame({"frame": frames})
    for name, rows in groups.items():
        table[name] = np.bincount(rows["frame"].to_numpy(int), minlength=total)[frames]
    dead = np.flatnonzero(measured.bundle.is_dead)
    table["dead_cores"] = [inside(region, measured.places(n, dead)).sum() for n in frames]
    is_possible = inside(region, members.centroids) & ~members.is_defect
    for kind in (BRIGHT, DARK):
        low, high = _intervals(members, is_possible & (members.kinds == kind)).T
        table[f"{kind}_low"] = np.minimum(low, table[f"{kind}_objects"])
        table[f"{kind}_high"] = np.maximum(high, table[f"{kind}_objects"])
    crowding = _crowding(measured, kept[(kept["object"] > 0) & (kept["kind"] != DARK)])
    table = table.assign(**{name: column[frames] for name, column in crowding.items()})
    if size := measured.pixel_size:
        cell = measured.bundle.graph.cell_area * size[0] * size[1] / 1e6
        table["area_mm2"] = [cell * measured.cores_seen(n, region) for n in frames]
        for kind in (BRIGHT, DARK):
            table[f"{kind}_per_mm2"] = table[f"{kind}_objects"] / table["area_mm2"]
    left_out = {"blank": measured.blank_frames[frames], "repeated": measured.is_repeat[frames]}
    return table.assign(**measured.times(frames), **(left_out if total > 1 else {}))


def _crowding(measured: Measurements, cores: pd.DataFrame) -> dict[str, Any]:
    """Return the columns that say whether a count is too low, from the bright objects' cores."""

    def per_frame(frames: Any, weights: Any = None) -> Any:
        return np.bincount(np.asarray(frames, int), weights, len(measured.values))

    objects = cores.groupby("object").agg(
        {"frame": "min", "kind": "first", "y": "mean", "x": "mean"}
    )
    clumps, objects = objects[objects["kind"] == CLUMP], objects[objects["kind"] == BRIGHT]
    # The frames are set further apart than any pair.
    scale = np.array([2, *[1 / (_CLOSE * measured.bundle.graph.spacing)] * 2])
    places = objects[["frame", "y", "x"]].to_numpy(float) * scale
    pairs = KDTree(places).query_pairs(1, output_type="ndarray")
    close, counts = per_frame(objects["frame"].iloc[pairs[:, 0]]), per_frame(objects["frame"])
    is_crowded = (close >= _MIN_CLOSE_PAIRS) & (close > _CROWDED_SHARE * counts)
    clump_counts = per_frame(clumps["frame"])
    return {
        "clumps": clump_counts,
        "bright_light": per_frame(cores["frame"], cores["amplitude"].to_numpy(float)).astype(float),
        "crowded": is_crowded,
        "lower_bound": is_crowded | (clump_counts > 0),
    }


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
        ranks = [max(math.ceil(share * len(counts) - 1e-9) - 1, 0) for share in (0.025, 0.975)]
        bounds.append(np.sort(counts)[ranks])
    return np.array(bounds, np.intp)


def lit(counts: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that a mean per frame is taken over."""
    return counts[~(counts["blank"] | counts["repeated"])] if "blank" in counts else counts


def lone_note(counts: pd.DataFrame, tracks: pd.DataFrame) -> str:
    """Say how many of the counted objects the tracks leave out, if any."""
    counted = lit(counts)[["bright_objects", "dark_objects", "clumps"]].to_numpy().sum()
    if (lone := (counted - tracks["objects"].sum()) / len(lit(counts))) <= 0:
        return ""
    return f"{lone:.1f} objects per frame could not be followed, so they are in no track."
