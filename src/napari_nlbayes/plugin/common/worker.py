"""Driving a job in a napari worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from napari.qt.threading import create_worker
from qtpy.QtCore import QObject, QTimer, Signal

from napari_nlbayes.errors import explain
from napari_nlbayes.jobs import Job, Progress
from napari_nlbayes.plugin.responsive import responsive

# Takes a job's result. One that is a generator has the window redrawn at each yield.
Presenter = Callable[[Any], Iterator[None] | None]

_MILLISECONDS_TO_REDRAW = 15


def one_shot(owner: QObject, milliseconds: int, call: Callable[[], None]) -> QTimer:
    """Return a timer that calls once for each start, and ends with its owner."""
    timer = QTimer(owner)
    timer.setSingleShot(True)
    timer.setInterval(milliseconds)
    timer.timeout.connect(call)
    return timer


@dataclass
class _Run:
    """What a worker shares with its runner, which it outlives if the dock is closed."""

    job: Job[Any]
    on_success: Presenter
    cancelled: bool = False
    failure: str | None = None
    results: tuple[Any, ...] = ()

    def steps(self) -> Job[None]:
        # Errors stop here: napari's worker swallows a RuntimeError and then never finishes.
        try:
            with responsive():
                while not self.cancelled:
                    yield next(self.job)
        except StopIteration as end:
            self.results = (end.value,)
        except Exception as error:
            self.failure = explain(error)
        finally:
            self.job.close()

    def cancel(self) -> None:
        self.cancelled = True


class Runner(QObject):
    """Runs one job at a time. A new job cancels the last, of which nothing more is heard.

    Signals and results arrive on the main thread.
    """

    progressed = Signal(object)
    failed = Signal(str)
    busy_changed = Signal(bool)

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self._run: _Run | None = None
        self._next: _Run | None = None
        self._presenting: Iterator[None] | None = None
        self._timer = one_shot(self, _MILLISECONDS_TO_REDRAW, self._present)

    @property
    def is_busy(self) -> bool:
        return bool(self._run or self._presenting)

    def start(self, job: Job[Any], on_success: Presenter) -> None:
        self.cancel()
        self._next = _Run(job, on_success)
        if self._run is None:
            self._start_next()
            self.busy_changed.emit(True)

    def cancel(self) -> bool:
        """Stop the work, and say whether there was any to stop."""
        was_wanted = bool(self._next or (self._run and not self._run.cancelled))
        self._next = None
        if self._run:
            self._run.cancel()
        return was_wanted

    def _start_next(self) -> None:
        self._run, self._next = self._next, None
        assert self._run is not None
        self.destroyed.connect(self._run.cancel)
        worker = create_worker(self._run.steps, _start_thread=False)
        worker.yielded.connect(self._on_yield)
        worker.finished.connect(self._on_finish)
        worker.start()

    def _on_yield(self, progress: Progress) -> None:
        if self._run and not self._run.cancelled:
            self.progressed.emit(progress)

    def _on_finish(self) -> None:
        run, self._run = self._run, None
        assert run is not None
        self.destroyed.disconnect(run.cancel)
        # napari keeps every worker, and with it the run, until it closes.
        results, on_success = run.results, run.on_success
        del run.job, run.on_success, run.results
        if self._next:
            self._start_next()
            return
        self.busy_changed.emit(False)
        if results and not run.cancelled:
            self._presenting = on_success(*results)
            if self._presenting:
                self.busy_changed.emit(True)
                self._timer.start()
        elif not run.cancelled:
            self.failed.emit(run.failure or "Cancelled.")

    def _present(self) -> None:
        assert self._presenting is not None
        try:
            with responsive():
                for _ in self._presenting:
                    self._timer.start()
                    break
        finally:
            if not self._timer.isActive():
                self._presenting = None
                self.busy_changed.emit(False)
