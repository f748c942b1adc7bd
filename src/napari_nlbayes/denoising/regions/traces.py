"""A table's rows as traces through time, and their change over a baseline, ΔF/F."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError

# A baseline that is fewer standard errors above zero would give a ratio of noise.
_MIN_BASELINE_ERRORS = 4


class Trace(NamedTuple):
    name: str
    places: NDArray[np.float64]
    values: NDArray[np.float64]
    errors: NDArray[np.float64]


def trace_keys(table: Any, along: str) -> list[str]:
    """Return the columns that tell one trace along T or Z from another."""
    places = [name for name in table if name[0] in "NTZCS" and name != along]
    return ["image", "channel", "region", *places]


def with_relative_change(table: Any, frames: int) -> tuple[Any, list[str]]:
    """Add (F − F₀) / F₀, where F₀ is the mean of a trace's first frames. Return warnings too.

    F is the light above the background if one was subtracted, and else above the entered offset.
    """
    if "T" not in table:
        raise InputError("ΔF/F needs time points. If this is a movie, call its axis T.")
    if frames > table["T"].max():
        raise InputError(f"A baseline of {frames} frames leaves none to compare with it.")
    keys = [table[name] for name in trace_keys(table, "T")]
    in_baseline = table["T"].groupby(keys, dropna=False).rank() <= frames

    def over_baseline(values: Any, how: str) -> Any:
        return values.where(in_baseline).groupby(keys, dropna=False).transform(how)

    is_subtracted = "background" in table
    if not is_subtracted and table.offset.isna().any():
        raise InputError(
            "ΔF/F needs to know the level of no light. Choose a background, such as an empty "
            "region, or enter the detector's offset when you denoise."
        )
    zero = 0 if is_subtracted else table.offset
    raw, denoised = table.raw_mean - zero, table["mean"] - zero
    variance, count = table.raw_standard_error**2, over_baseline(raw, "count")
    baseline_variance = over_baseline(variance, "mean") / count
    raw_baseline, baseline = over_baseline(raw, "mean"), over_baseline(denoised, "mean")
    is_dark = (raw_baseline <= _MIN_BASELINE_ERRORS * baseline_variance**0.5) | (baseline <= 0)
    ratio = (raw / raw_baseline).mask(is_dark)
    # A frame of the baseline shares its own noise with it.
    shared = variance.where(in_baseline, 0) / count
    spread = (variance + ratio**2 * baseline_variance - 2 * ratio * shared).clip(lower=0)
    table = table.assign(
        raw_dff=ratio - 1,
        raw_dff_standard_error=np.sqrt(spread) / raw_baseline,
        dff=(denoised / baseline).mask(is_dark) - 1,
    )
    too_faint = "Some baselines are too faint to divide by, so their ΔF/F is empty."
    return table, [too_faint] if is_dark.any() else []
