"""A study's table, with one row for each video. docs/file-formats.md has its columns."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_nlbayes.core.storage import atomic_file
from napari_nlbayes.fibres.kinds import BRIGHT, DARK
from napari_nlbayes.io.protection import real_path, still_free
from napari_nlbayes.io.tables import as_csv
from napari_nlbayes.runs.count.folders import SUMMARY, SUMMARY_COLUMNS, holds_a_run, is_summary
from napari_nlbayes.runs.outcomes import DONE_BEFORE, FAILED, SKIPPED, storable

if TYPE_CHECKING:
    from napari_nlbayes.fibres.restored import Restored

Row = dict[str, Any]

COUNTED, _EARLIER = "counted", "earlier run"


def figures(restored: "Restored") -> Row:
    """The bounds are averaged too, as the same doubtful objects recur from frame to frame."""
    from napari_nlbayes.fibres.tables import lit, lone_note
    from napari_nlbayes.fibres.verdicts import limits

    counts, tracks, findings = lit(restored.counts), restored.tracks, restored.findings
    row: Row = {"frames": len(counts), "threshold": findings.threshold}
    row["in_region"] = findings.region is not None
    for kind in (BRIGHT, DARK):
        row[f"{kind}_per_frame"] = counts[f"{kind}_objects"].mean()
        row |= {name: counts[name].mean() for name in (f"{kind}_low", f"{kind}_high")}
        row[f"{kind}_tracks"] = (tracks["kind"] == kind).sum()
        if "area_mm2" in counts:
            row["area_mm2"] = counts["area_mm2"].mean()
            row[f"{kind}_per_mm2"] = row[f"{kind}_per_frame"] / row["area_mm2"]
    notes = *limits(restored.record, counts), *restored.notes, lone_note(counts, tracks)
    return row | {"decisions": len(findings.decisions), "notes": " ".join(filter(None, notes))}


def as_table(rows: Sequence[Row]) -> Any:
    import pandas as pd

    table = pd.DataFrame(rows, columns=SUMMARY_COLUMNS)
    for name in ("video", "notes", "results"):
        table[name] = [storable(row.get(name, "")) for row in rows]
    return table


def totals(rows: Sequence[Row]) -> str:
    counts = Counter(row["status"] for row in rows)
    statuses = COUNTED, DONE_BEFORE, FAILED, *([SKIPPED] if counts[SKIPPED] else [])
    noted = sum(bool(row["notes"]) for row in rows if row["status"] in statuses[:2])
    text = ", ".join(f"{counts[status]} {status}" for status in statuses)
    return f"{text}." + (f" Read the notes on {noted} of the counted ones." if noted else "")


def write(folder: Path, rows: Sequence[Row]) -> Path:
    """Replace an earlier table, but keep its rows on results that these rows do not cover."""
    path, lines = folder / SUMMARY, _lines(rows)
    if is_summary(path):
        covered = {line[-1] for line in lines}
        others = [line for line in _read(path) if line[-1] not in covered]
        # A name that looks like a formula is stored behind a quote.
        kept = [line for line in others if holds_a_run(folder / line[-1].removeprefix("'"))]
        lines += [[line[0], _EARLIER, *line[2:]] for line in kept]
    else:
        path = still_free(path)
    _write(path, lines)
    return path


def update_row(folder: Path, restored: "Restored") -> None:
    """Rewrite a video's figures in the table of the study that its results belong to, if any."""
    folder = real_path(folder)
    for study in (parent for parent in folder.parents if is_summary(parent / SUMMARY)):
        (new,) = _lines([figures(restored) | {"results": folder.relative_to(study).as_posix()}])
        lines = _read(study / SUMMARY)
        _write(study / SUMMARY, [old[:2] + new[2:] if old[-1] == new[-1] else old for old in lines])


def _lines(rows: Sequence[Row]) -> list[list[str]]:
    return list(csv.reader(io.StringIO(as_csv(as_table(rows), header=False), newline="")))


def _read(path: Path) -> list[list[str]]:
    # Saved by a spreadsheet, it may have another encoding.
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return list(filter(None, csv.reader(file)))[1:]


def _write(path: Path, lines: list[list[str]]) -> None:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([SUMMARY_COLUMNS, *lines])
    with atomic_file(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))
