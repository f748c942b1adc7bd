"""From the time stamps of frames to a stack's frame interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# A stated interval is the one that was asked for, which the microscope may not have kept.
_MAX_LAG = 0.02


def even_step(places: Sequence[float | None]) -> float | None:
    """Return the size of the step, if each known place is within a quarter step of a line."""
    values = np.array(places, float)
    if len(known := np.flatnonzero(np.isfinite(values))) < 2:
        return None
    values = values[known] - values[known[0]]
    line = np.polyfit(known, values, 1)
    step = float(f"{abs(line[0]):.7g}")
    return step if np.abs(values - np.polyval(line, known)).max() < step / 4 else None


def timing(stamps: Sequence[float | None], stated: float | None = None) -> dict[str, Any]:
    """Return a `Scene`'s `interval` and `times`. The stamps are in seconds; None is unknown."""
    times = np.array(stamps, float)
    steps = np.diff(times[np.isfinite(times)])
    if not len(steps) or (steps <= 0).any():
        return {"interval": stated}
    step = even_step(stamps)
    is_kept = stated and abs(stated - (step or np.median(steps))) <= _MAX_LAG * stated
    is_listed = step is None and np.isfinite(times).all()
    return {
        "interval": stated if is_kept else step,
        "times": (times - times[0]).round(9).tolist() if is_listed else (),
    }
