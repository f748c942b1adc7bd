"""The tables of objects, cores and counts. Their columns are described in docs/file-formats.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_nlbayes.fibres.calibration.bundle import Bundle
from napari_nlbayes.fibres.kinds import ACCEPTED, BRIGHT, DARK, DEAD, REJECTED
from napari_nlbayes.fibres.mcmc.posterior import Objects

_Floats = NDArray[np.float32]
_Indices = NDArray[np.intp]
_Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Measurements:
    """A video's cores, and what its file says of its units.

    Attributes
    ----------
    values, intensities, amplitudes
        (frames, cores, channels): observed, restored, and the amplitude if it is an outlier.
    is_defect
        Marks the cores that stayed outliers while the scene moved.
    pixel_size
        In µm, along the rows and the columns.
    sought
        The run's choice of `outliers`.
    """

    bundle: Bundle
    values: _Floats
    intensities: _Floats
    amplitudes: _Floats
    shifts: NDArray[np.float64]
    is_defect: _Flags
    channel_names: tuple[str, ...] = ()
    pixel_size: tuple[float, float] | None = None
    frame_interval: float | None = None
    sought: str = "both"
    frame_times: tuple[float, ...] = ()

    def looks_dark(self, frame: int, core: int) -> bool:
        """Tell the kind of an object that the user added, which is bright unless clearly not."""
        amplitudes = self.amplitudes[frame].mean(axis=1)
        is_low = bool(amplitudes[core] < -5 * np.median(np.abs(amplitudes)))
        return self.sought == DARK or (self.sought != BRIGHT and is_low)

    def places(self, frame: _Indices | int, core: _Indices | slice) -> NDArray[np.float64]:
        places: NDArray[np.float64] = self.bundle.centres[core] + self.shifts[frame]
        return places

    def times(self, frame: _Indices) -> dict[str, Any]:
        if len(self.frame_times) == len(self.values):
            return {"time_s": np.take(self.frame_times, frame)}
        return {"time_s": frame * self.frame_interval} if self.frame_interval else {}

    def by_channel(self, amplitudes: NDArray[Any]) -> dict[str, Any]:
        """Name the columns of (rows, channels), if there are several."""
        return {f"amplitude_{name}": amplitudes[:, c] for c, name in enumerate(self.channel_names)}


@dataclass(frozen=True, eq=False)
class Members:
    """The cores of all possible objects, with the user's decisions applied.

    Attributes
    ----------
    frame, core, label, probability
        One for each core of each object. Labels count through all the frames.
    is_bright, review
        One for each object.
    draws
        By frame: the label of its first object, and `Objects.draws`.
    """

    measured: Measurements
    frame: _Indices
    core: _Indices
    label: _Indices
    probability: _Floats
    is_bright: _Flags
    review: NDArray[np.object_]
    draws: dict[int, tuple[int, _Flags]]

    @classmethod
    def of(
        cls,
        measured: Measurements,
        found: Mapping[int, Objects],
        decisions: Mapping[tuple[int, int], str],
    ) -> "Members":
        found, decided = dict(found), {}
        for (frame, core), decision in decisions.items():
            if frame in found and np.isfinite(measured.values[frame, core]).all():
                if core not in found[frame].cores and decision == ACCEPTED:
                    is_bright = not measured.looks_dark(frame, core)
                    found[frame] = found[frame].with_single_core(core, is_bright)
                for label in found[frame].labels[found[frame].cores == core]:
                    decided[frame, label] = decision
        parts = list(found.values())
        starts = np.cumsum([0, *(len(part.is_bright) for part in parts)])
        draws = {frame: (starts[n], parts[n].draws) for n, frame in enumerate(found)}
        review = np.full(starts[-1], "", object)
        for (frame, label), decision in decided.items():
            review[draws[frame][0] + label] = decision
        return cls(
            measured,
            np.repeat(list(found), [len(part.cores) for part in parts]),
            np.concatenate([part.cores for part in parts]),
            np.concatenate([part.labels + starts[n] for n, part in enumerate(parts)]),
            np.concatenate([part.probability for part in parts], dtype=np.float32),
            np.concatenate([part.is_bright for part in parts]),
            review,
            draws,
        )

    def total(self, per_core: NDArray[Any]) -> NDArray[np.float64]:
        """Add up a number, or a row of them, over each object's cores."""
        totals = np.zeros((len(self.review), *per_core.shape[1:]))
        np.add.at(totals, self.label, per_core)
        return totals

    @cached_property
    def amplitudes(self) -> _Floats:
        return self.measured.amplitudes[self.frame, self.core]

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Each core's share of its object's light."""
        light = np.abs(self.amplitudes).sum(axis=1, dtype=np.float64) + 1e-30
        weights: NDArray[np.float64] = light / self.total(light)[self.label]
        return weights

    @cached_property
    def centroids(self) -> NDArray[np.float64]:
        return self.total(self.weights[:, None] * self.measured.places(self.frame, self.core))

    @cached_property
    def brightest(self) -> _Indices:
        """The row of each object's brightest core."""
        order = np.lexsort((-self.weights, self.label))
        return order[np.searchsorted(self.label[order], np.arange(len(self.review)))]

    @cached_property
    def chances(self) -> _Floats:
        """Each object's probability."""
        chances = np.zeros(len(self.review), np.float32)
        np.maximum.at(chances, self.label, self.probability)
        return chances

    @cached_property
    def is_defect(self) -> _Flags:
        on_defects = self.total(self.weights * self.measured.is_defect[self.core])
        is_defect: _Flags = (on_defects > 0.5) & (self.review != ACCEPTED)
        return is_defect

    def listed(self, threshold: np.float32, region: _Flags | None) -> tuple[_Flags, _Indices]:
        """Mark the objects and defects to list, and number the former from 1."""
        is_listed = ((self.chances > threshold) | (self.review != "")) & _inside(
            region, self.centroids
        )
        is_object = is_listed & ~self.is_defect
        return is_listed, np.cumsum(is_object) * is_object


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
            "kind": np.where(members.is_bright, BRIGHT, DARK),
            "y": y,
            "x": x,
            "cores": np.bincount(members.label, minlength=len(numbers)),
            "amplitude": amplitudes.mean(axis=1),
            **measured.by_channel(amplitudes),
            "probability": members.chances,
            **({"y_um": y * size[0], "x_um": x * size[1]} if size else {}),
            **measured.times(frame),
            "brightest_core": members.core[brightest],
            "review": members.review,
        }
    )
    return table[numbers > 0].reset_index(drop=True)


def core_table(
    measured: Measurements, members: Members, threshold: np.float32, region: _Flags | None
) -> pd.DataFrame:
    is_listed, numbers = members.listed(threshold, region)
    review = members.review[members.label]
    rows = is_listed[members.label] & ((members.probability > threshold) | (review != ""))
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
    frames, dead_cores = len(measured.values), np.flatnonzero(measured.bundle.is_dead)
    frame, core = np.repeat(np.arange(frames), len(dead_cores)), np.tile(dead_cores, frames)
    unknown = np.full(len(core), np.nan, np.float32)
    dead = _core_rows(measured, frame, core, np.full(len(core), DEAD), unknown)
    dead = dead.assign(persistent=True, object=0, review="")
    table = pd.concat([flagged, dead[_inside(region, measured.places(frame, core))]])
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
    kept, frames = cores[cores["review"] != REJECTED], np.arange(len(measured.values))
    objects, is_dead = kept[kept["object"] > 0].drop_duplicates("object"), kept["kind"] == DEAD
    groups = {
        "bright_objects": objects[objects["kind"] == BRIGHT],
        "dark_objects": objects[objects["kind"] == DARK],
        "persistent_cores": kept[kept["persistent"] & ~is_dead],
        "dead_cores": kept[is_dead],
    }
    table = pd.DataFrame({"frame": frames})
    for name, rows in groups.items():
        table[name] = np.bincount(rows["frame"].to_numpy(int), minlength=len(frames))
    is_possible = _inside(region, members.centroids) & ~members.is_defect
    for kind, is_kind in ((BRIGHT, members.is_bright), (DARK, ~members.is_bright)):
        low, high = _intervals(members, is_possible & is_kind).T
        table[f"{kind}_low"] = np.minimum(low, table[f"{kind}_objects"])
        table[f"{kind}_high"] = np.maximum(high, table[f"{kind}_objects"])
    if size := measured.pixel_size:
        cell = measured.bundle.graph.cell_area * size[0] * size[1] / 1e6
        is_seen = np.asarray(np.isfinite(measured.values).all(axis=2))
        seen = [
            _inside(region, measured.places(n, np.flatnonzero(own)))
            for n, own in enumerate(is_seen)
        ]
        table["area_mm2"] = [cell * inside.sum() for inside in seen]
        for kind in (BRIGHT, DARK):
            table[f"{kind}_per_mm2"] = table[f"{kind}_objects"] / table["area_mm2"]
    return table.assign(**measured.times(frames))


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


def _inside(region: _Flags | None, places: NDArray[np.float64]) -> _Flags:
    if region is None:
        return np.ones(len(places), bool)
    rows, columns = np.rint(places).astype(np.intp).clip(0, np.subtract(region.shape, 1)).T
    inside: _Flags = region[rows, columns]
    return inside
