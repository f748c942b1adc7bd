"""A job's progress and its results in the terminal."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Never, TypeVar

from tqdm import tqdm

from napari_nlbayes.core.jobs import Job, Progress, finish
from napari_nlbayes.runs.sheets import DONE_BEFORE

T = TypeVar("T")


class ProgressBars:
    """One progress bar for each stage, cleared when the stage ends."""

    def __init__(self) -> None:
        self._bar: tqdm[Never] | None = None
        self._showing: tuple[str, bool] | None = None

    def watch(self, job: Job[T]) -> T:
        with closing(self):
            return finish(job, self._show)

    def _show(self, progress: Progress) -> None:
        timed = progress.fraction is not None
        if self._bar is None or self._showing != (progress.stage, timed):
            self.close()
            layout = "{l_bar}{bar}| {remaining} left" if timed else "{desc}..."
            self._bar = tqdm(desc=progress.stage, total=1000, bar_format=layout, leave=False)
            self._showing = (progress.stage, timed)
        self._bar.update(round(1000 * (progress.fraction or 0)) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def report(path: Path, notes: Sequence[str], status: str = "") -> None:
    print(f"{path} was done before." if status == DONE_BEFORE else f"Wrote {path}")
    for note in filter(None, notes):
        print(f"  {note}", file=sys.stderr)
