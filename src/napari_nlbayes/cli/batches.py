"""A batch in the terminal: each outcome as it comes, and a table at the end."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from napari_nlbayes.cli.bars import ProgressBars, report
from napari_nlbayes.errors import InputError
from napari_nlbayes.runs.driver import Task, drive
from napari_nlbayes.runs.sheets import FAILED, SKIPPED, Outcome


def run_batch(task: Task[Any], paths: Sequence[Path]) -> None:
    bars, sheet = ProgressBars(), task.sheet

    def announce(outcome: Outcome) -> None:
        bars.close()
        if outcome.status == FAILED:
            print(f"nlbayes: {outcome.explanation}", file=sys.stderr)
        elif outcome.status == sheet.done and sheet.result and outcome.result:
            report(outcome.result, outcome.notes)
        elif outcome.notes and not sheet.result and outcome.status != SKIPPED:
            print(outcome.explanation, file=sys.stderr)

    finished = bars.watch(drive(task, paths, announce))
    table = sheet.table(finished.rows)[[sheet.name, "status", *sheet.shown, *sheet.labels]]
    table = table.loc[:, (table.notna() & (table != "")).any()]
    text = table.to_string(index=False, na_rep="", float_format="{:.4g}".format)
    print(f"\n{text}\n{sheet.totals(finished.rows)}")
    if summary := finished.summary:
        print(f"Wrote {summary.table} and {summary.report.name}")
    for note in finished.notes:
        print(note)
    if failed := len(finished.failures):
        tried = sum(outcome.status != SKIPPED for outcome in finished.outcomes)
        raise InputError(f"{failed} of {tried} {sheet.name}s failed.")
