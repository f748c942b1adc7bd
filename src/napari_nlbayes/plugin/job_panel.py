"""The one job runner: a napari worker with progress, time remaining, Cancel and errors."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from napari.qt.threading import create_worker
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QHBoxLayout, QProgressBar, QPushButton, QVBoxLayout, QWidget

from napari_nlbayes.errors import explain
from napari_nlbayes.plugin.controls import plain_label
from napari_nlbayes.progress import Job, Progress

_BAR_STEPS = 1000
_SECONDS_BEFORE_ESTIMATE = 1.0


@dataclass
class Run:
    """What a worker shares with its owner, which it outlives if the dock is closed."""

    job: Job[Any]
    on_success: Callable[[Any], None]
    cancelled: bool = False
    failure: str | None = None
    results: tuple[Any, ...] = ()

    def steps(self) -> Job[None]:
        # Errors stop here: napari's worker swallows a RuntimeError and then never finishes.
        try:
            while not self.cancelled:
                yield next(self.job)
        except StopIteration as end:
            self.results = (end.value,)
        except Exception as error:
            if not isinstance(error, ValueError | OSError):
                logging.getLogger(__name__).exception("A job failed")
            self.failure = explain(error)
        finally:
            self.job.close()

    def cancel(self) -> None:
        self.cancelled = True


class JobPanel(QWidget):
    """Runs one job at a time. Its signals and results arrive on the main thread."""

    progressed = Signal(object)
    busy_changed = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self.bar = QProgressBar()
        self.cancel_button = QPushButton("Cancel")
        self.cancel_button.clicked.connect(lambda: self.cancel())
        self.message = plain_label()
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        row = QHBoxLayout()
        row.addWidget(self.bar)
        row.addWidget(self.cancel_button)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(row)
        layout.addWidget(self.message)
        self._run: Run | None = None
        self._stage: tuple[str, float, float] | None = None
        self._show_controls(False)

    @property
    def is_busy(self) -> bool:
        return self._run is not None

    def start(self, make_job: Callable[[], Job[Any]], on_success: Callable[[Any], None]) -> None:
        """Start a job. If `make_job` refuses its input, show why instead."""
        if self.is_busy:
            return
        try:
            self._run = run = Run(make_job(), on_success)
        except ValueError as error:
            self.say(explain(error))
            return
        self._stage = None
        self._show_progress(Progress("Starting"))
        self._show_controls(True)
        self.destroyed.connect(run.cancel)
        worker = create_worker(run.steps, _start_thread=False)
        worker.yielded.connect(self._on_yield)
        worker.finished.connect(self._on_finish)
        self.busy_changed.emit(True)
        worker.start()

    def cancel(self, message: str = "Cancelled.") -> None:
        if self._run is not None and not self._run.cancelled:
            self._run.cancel()
            self.cancel_button.setEnabled(False)
            self.say(message)

    def say(self, message: str) -> None:
        self.message.setText(message)

    def _on_yield(self, progress: Progress) -> None:
        if self._run is not None and not self._run.cancelled:
            self._show_progress(progress)
            self.progressed.emit(progress)

    def _on_finish(self) -> None:
        run, self._run = self._run, None
        assert run is not None
        self.destroyed.disconnect(run.cancel)
        self._show_controls(False)
        self.busy_changed.emit(False)
        if run.cancelled:
            return
        if run.results:
            run.on_success(*run.results)
        else:
            self.say(run.failure or "Cancelled.")

    def _show_controls(self, shown: bool) -> None:
        self.bar.setVisible(shown)
        self.cancel_button.setVisible(shown)
        self.cancel_button.setEnabled(shown)

    def _show_progress(self, progress: Progress) -> None:
        text, fraction, now = f"{progress.stage}…", progress.fraction, time.monotonic()
        self.bar.setRange(0, 0 if fraction is None else _BAR_STEPS)
        if fraction is not None:
            self.bar.setValue(round(fraction * _BAR_STEPS))
            # The clock starts at the first real advance, after any one-off compilation.
            if self._stage is None or self._stage[0] != progress.stage or self._stage[2] == 0:
                self._stage = (progress.stage, now, fraction)
            elapsed, advance = now - self._stage[1], fraction - self._stage[2]
            if elapsed >= _SECONDS_BEFORE_ESTIMATE and advance > 0:
                text += f" about {_duration(elapsed * (1 - fraction) / advance)} left"
        self.say(text)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
