"""The part of a study's report that compares its groups: a plot of the videos, and two tables.

The animal is the unit of comparison, as videos of one animal are not independent. An animal's
figure is the mean of its videos', and the intervals of groups are Student's and Welch's.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from itertools import combinations
from statistics import fmean, variance
from typing import NamedTuple

from napari_nlbayes.io.tables import Row, html_table, rounded
from napari_nlbayes.runs.sheets import DOUBTFUL, LOWER_BOUND

# In pixels: the plot's width, that of its names, its right margin, and the height of a row.
_WIDTH, _NAMES, _MARGIN, _ROW = 900, 330, 30, 20
_LONGEST_NAME, _MAX_COMPARED = 44, 6
_FINE_COLOUR, _DOUBTFUL_COLOUR = "#3a9ad9", "#e8833a"


class _Point(NamedTuple):
    """A mean count per frame with its 95% interval, whose bounds may be NaN."""

    name: str
    mean: float
    low: float
    high: float
    colour: str = "currentColor"


class _Group(NamedTuple):
    videos: list[_Point]
    # Each animal's videos' means.
    animals: dict[str, list[float]]

    @property
    def means(self) -> list[float]:
        return list(map(fmean, self.animals.values()))


def comparison(rows: Sequence[Row]) -> str:
    """Return HTML for the rows of a study's summary that have a count."""
    groups, thresholds = dict[str, _Group](), set[str]()
    for row in sorted(rows, key=lambda row: (row["group"], row["animal"])):
        with suppress(ValueError):
            names = "bright_per_frame", "bright_low", "bright_high"
            mean, low, high = (float(row.get(name, "").replace(",", ".")) for name in names)
            animal = row["animal"] or row["video"]
            colour = _DOUBTFUL_COLOUR if row["verdict"] in (DOUBTFUL, LOWER_BOUND) else _FINE_COLOUR
            group = groups.setdefault(row["group"] or "no group", _Group([], {}))
            name = f"{animal}: {row['video'].rpartition('/')[2]}"
            group.videos.append(_Point(name, mean, low, high, colour))
            group.animals.setdefault(animal, []).append(mean)
            thresholds.add(row["threshold"])
    if not groups:
        return ""
    means = {name: _estimate(name, group.means) for name, group in groups.items()}
    cells = [
        [escape(name), str(len(group.animals)), str(len(group.videos)), *_cells(means[name])]
        for name, group in groups.items()
    ]
    parts = [
        "<h2>Bright objects per frame</h2>\n",
        _plot([p for name, group in groups.items() for p in (means[name], *group.videos)]),
        "<p>Each video has its 95% interval, and is orange if it is doubtful or a lower bound. "
        "Each group, in bold, has the mean of its animals, and the 95% interval of that mean if "
        "it has two or more.</p>\n",
        html_table(["group", "animals", "videos", "mean", "95% from", "to"], cells),
    ]
    if 1 < len(groups) <= _MAX_COMPARED:
        differences = (
            _estimate(f"{second} − {first}", groups[second].means, groups[first].means)
            for first, second in combinations(groups, 2)
        )
        cells = [[escape(point.name), *_cells(point)] for point in differences]
        parts.append(html_table(["groups", "difference", "95% from", "to"], cells))
    if len(thresholds) > 1:
        parts.append("<p><b>These videos were counted at different thresholds.</b></p>\n")
    return "".join(parts)


def _estimate(name: str, values: list[float], subtracted: Sequence[float] = ()) -> _Point:
    """Return the mean of some values, less that of any others."""
    from scipy.special import stdtrit

    samples = [values, subtracted] if subtracted else [values]
    mean, margin = fmean(values) - fmean(subtracted or [0]), math.nan
    if min(map(len, samples)) > 1:
        errors = [(variance(sample) / len(sample), len(sample) - 1) for sample in samples]
        total = sum(error for error, _ in errors)
        freedom = total**2 / sum(error**2 / count for error, count in errors) if total else 1
        margin = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return _Point(name, mean, mean - margin if subtracted else max(mean - margin, 0), mean + margin)


def _cells(point: _Point) -> list[str]:
    return ["" if math.isnan(x) else rounded(x) for x in (point.mean, point.low, point.high)]


def _plot(points: list[_Point]) -> str:
    """Draw a row for each. A group's interval is cut off where the widest video's ends."""
    most = max(x for p in points if p.colour != "currentColor" for x in (p.high, p.mean, 1))
    magnitude = 10 ** math.floor(math.log10(most / 5))
    step = next(
        factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude * 8 >= most
    )
    ticks, bottom = math.ceil(most / step), _ROW * len(points) + _ROW // 2

    def across(value: float) -> str:
        return f"{_NAMES + min(value / step / ticks, 1) * (_WIDTH - _NAMES - _MARGIN):.1f}"

    shapes = []
    for tick in (step * n for n in range(ticks + 1)):
        shapes.append(f'<path d="M{across(tick)} 0V{bottom}" stroke="#8c939e" opacity=".4"/>')
        shapes.append(
            f'<text x="{across(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>'
        )
    for row, (name, mean, low, high, colour) in enumerate(points, 1):
        y, is_group = row * _ROW - _ROW // 4, colour == "currentColor"
        shown = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        style = 'x="0" font-weight="bold"' if is_group else 'x="14"'
        shapes.append(f'<text {style} y="{y + 4}">{escape(shown)}</text>')
        if not math.isnan(high):
            shapes.append(
                f'<path d="M{across(low)} {y}H{across(high)}" stroke="{colour}" stroke-width="2"/>'
            )
        shapes.append(f'<circle cx="{across(mean)}" cy="{y}" r="{4 + is_group}" fill="{colour}"/>')
    box = f'viewBox="0 0 {_WIDTH} {bottom + 24}" fill="currentColor" font-size="13" role="img"'
    return f"<svg {box}>\n" + "\n".join(shapes) + "\n</svg>\n"
