"""One tidy table of an image's regions, and what its reader should know."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from napari_nlbayes.core.jobs import Job, Progress, as_job
from napari_nlbayes.denoising.noise.channels import FittedStack
from napari_nlbayes.denoising.regions.errors import combined_variance
from napari_nlbayes.denoising.regions.image import MeasuredImage
from napari_nlbayes.denoising.regions.marks import Marks
from napari_nlbayes.denoising.regions.remarks import notes_for, verdicts, warnings_for
from napari_nlbayes.denoising.regions.settings import EACH_SLICE, MeasureSettings
from napari_nlbayes.denoising.regions.spreading import spread_job
from napari_nlbayes.denoising.regions.sums import MeasuredPlane, Part, Sums
from napari_nlbayes.denoising.regions.traces import with_relative_change
from napari_nlbayes.denoising.run.verdict import PROCESSED
from napari_nlbayes.errors import InputError
from napari_nlbayes.stack import PlaneIndex, Stack

_PLACES = "image", "channel", "region", "N", "N'", "N''", "T", "time_s", "Z", "C", "S"
# Those of them that a table has tell its rows apart.
KEYS = tuple(name for name in _PLACES if name != "time_s")
_ORDER = (
    *_PLACES,
    *("raw_mean", "raw_standard_error", "raw_integrated", "raw_dff", "raw_dff_standard_error"),
    *("mean", "standard_error", "integrated", "dff", "raw_background", "background"),
    *("pixels", "area_um2", "volume_um3", "z", "y", "x", "z_um", "y_um", "x_um"),
    *("saturated_pixels", "clipped_pixels", "bias", "offset", "verdict"),
)
# By whether a region holds saturated pixels, and clipped ones.
_BIASES = {
    (False, False): "none",
    (True, False): "too low",
    (False, True): "too high",
    (True, True): "unknown",
}


@dataclass(frozen=True)
class Measurement:
    """`warnings` ask the user to do something, and `notes` do not. `Regions` has `homes`."""

    table: pd.DataFrame
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    homes: dict[int, dict[str, int]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence["Measurement"]) -> "Measurement":
        tables = [part.table for part in parts if len(part.table)] or [parts[0].table]
        return cls(
            _in_order(pd.concat(tables, ignore_index=True)),
            tuple(dict.fromkeys(text for part in parts for text in part.warnings)),
            tuple(dict.fromkeys(text for part in parts for text in part.notes)),
            parts[0].homes,
        )

    def with_baseline(self, frames: int | None) -> "Measurement":
        if frames is None or self.table.empty:
            return self
        table, warnings = with_relative_change(self.table, frames)
        return replace(self, table=_in_order(table), warnings=(*self.warnings, *warnings))


def measure_job(
    image: MeasuredImage,
    marks: Marks,
    settings: MeasureSettings,
    background: Marks | None = None,
    noise: FittedStack | None = None,
) -> Job[Measurement]:
    stack, chosen = image.stack, settings.background_region
    if sum(own is not None for own in (background, chosen, settings.ring)) > 1:
        raise InputError("Subtract a background region or a ring, not both.")
    regions = yield from spread_job(marks, stack, settings)
    if chosen is not None:
        if chosen not in regions.labels:
            raise InputError(f"There is no region {chosen} to take as the background.")
        background = Marks(marks.axes, lambda at: [r for r in marks.at(at) if r.label == chosen])
    behind = None
    if background:
        behind = yield from spread_job(background, stack, MeasureSettings(slices=EACH_SLICE))
        if not behind.labels:
            raise InputError(f"The background marks nothing on {stack.name or 'the image'}.")
    fitted = noise or (yield from image.noise_job())

    lost: list[int] = []

    def measure(index: PlaneIndex) -> list[Part]:
        if not (present := [own for own in regions.in_plane(index) if own.label != chosen]):
            return []
        plane = MeasuredPlane(image, fitted.at(index), index)
        found = plane.parts(present, behind.in_plane(index) if behind else None, settings.ring)
        lost.append(sum(own.mask.sum() for own in present) - sum(own.pixels for own in found))
        return found

    together = "ZYX" if regions.spans_depth else "YX"
    apart = [n for n, axis in enumerate(stack.axes) if axis not in together]
    parts = defaultdict[tuple[Any, ...], list[tuple[PlaneIndex, Part]]](list)
    planes = [index for channel in stack.channels() for index in channel]
    for done, index in enumerate(planes):
        progress = Progress("Measuring", done / len(planes))
        for part in (yield from as_job(partial(measure, index), progress)):
            parts[part.label, *(index[n] for n in apart)].append((index, part))

    def tabulate() -> Measurement:
        judged = [own.verdict if own else "" for own in verdicts(image, fitted)]
        rows = [_row(stack, apart, parts[key], judged) for key in sorted(parts)]
        table = _in_order(pd.DataFrame(rows, columns=None if rows else list(_ORDER)))
        remarks = (
            warnings_for(image, fitted, regions, table),
            notes_for(stack, regions, settings, any(lost)),
        )
        measurement = Measurement(table, *remarks, regions.homes)
        return measurement.with_baseline(settings.baseline)

    return (yield from as_job(tabulate, Progress("Measuring", 1)))


def _row(
    stack: Stack, apart: list[int], parts: list[tuple[PlaneIndex, Part]], judged: list[str]
) -> dict[str, Any]:
    index, first = parts[0]
    channel = stack.channel_label(index)
    row: dict[str, Any] = {"image": stack.name, "channel": channel, "region": first.label}
    row |= {stack.axes[n] + "'" * stack.axes[:n].count(stack.axes[n]): index[n] for n in apart}
    if "T" in stack.axes:
        row["time_s"] = stack.time_of(row["T"])
    # A blind fit cannot tell the offset from the dimmest part of the specimen.
    offset = first.offset if stack.record.get("noise_source") == "given" else math.nan
    row |= {"offset": offset, "verdict": judged[stack.channel_of(index)]}
    row["saturated_pixels"] = sum(part.saturated for _, part in parts)
    row["clipped_pixels"] = sum(part.clipped for _, part in parts)
    row["bias"] = _BIASES[row["saturated_pixels"] > 0, row["clipped_pixels"] > 0]
    row |= _intensities([part for _, part in parts])
    if row["verdict"] == PROCESSED:
        # Its noise could not be measured, so these would be far too small.
        row["raw_standard_error"] = row["standard_error"] = math.nan
    return row | _extent(stack, parts, "Z" not in row)


def _intensities(parts: list[Part]) -> dict[str, float]:
    pixels, total = sum(part.pixels for part in parts), _total([part.sums for part in parts])
    subtracted, row = Sums(0, 0, 0, 0, 0), {}
    if backgrounds := [part.background for part in parts if part.background]:
        subtracted = _total(backgrounds)
        row = {
            "raw_background": subtracted.raw / pixels,
            "background": subtracted.denoised / pixels,
        }
    raw, denoised = total.raw - subtracted.raw, total.denoised - subtracted.denoised
    return row | {
        "raw_mean": raw / pixels,
        "raw_standard_error": math.sqrt(total.raw_variance + subtracted.raw_variance) / pixels,
        "raw_integrated": raw,
        "mean": denoised / pixels,
        "standard_error": math.sqrt(total.variance + subtracted.variance) / pixels,
        "integrated": denoised,
    }


def _total(slices: list[Sums]) -> Sums:
    total = Sums(*map(sum, zip(*slices, strict=True)))
    if math.isnan(total.variance):
        return total
    shift = total.denoised - total.raw
    return total._replace(
        variance=combined_variance(total.variance, total.unsmoothed, shift, len(slices))
    )


def _extent(
    stack: Stack, parts: list[tuple[PlaneIndex, Part]], is_volume: bool
) -> dict[str, float]:
    counts = [part.pixels for _, part in parts]
    places = [(stack.position(index, "Z"), *part.centroid) for index, part in parts]
    letters = ["Z", *(axis for axis in stack.axes if axis in "YX")]
    sizes = {axis: stack.pixel_size.get(axis, math.nan) for axis in letters}
    area = sum(counts) * sizes["Y"] * sizes["X"]
    row = {"pixels": sum(counts), "area_um2": area if len(parts) == 1 else math.nan}
    if is_volume and "Z" in stack.axes:
        row["volume_um3"] = area * sizes["Z"]
    for axis, place in zip(letters, np.dot(counts, places) / sum(counts), strict=True):
        if axis in stack.axes:
            row |= {axis.lower(): place, f"{axis.lower()}_um": place * sizes[axis]}
    return row


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    return table[[name for name in _ORDER if name in table] + [n for n in table if n not in _ORDER]]
