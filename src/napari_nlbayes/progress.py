"""Long work as generators, so that every front end can show it and stop it."""

from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Progress:
    """How far one stage of a job has come. `fraction` is None when its length is unknown."""

    stage: str
    fraction: float | None = None


# Closing a job stops its work.
Job = Generator[Progress, None, T]


def finish(job: Job[T], watch: Callable[[Progress], object] | None = None) -> T:
    """Run a job to its end and return its result."""
    with closing(job):
        while True:
            try:
                progress = next(job)
            except StopIteration as end:
                result: T = end.value
                return result
            if watch:
                watch(progress)


def part_of(job: Job[T], stage: str, start: float, end: float) -> Job[T]:
    """Report a job's progress through `stage` as the part of a longer job from start to end."""
    with closing(job):
        while True:
            try:
                progress = next(job)
            except StopIteration as stop:
                result: T = stop.value
                return result
            done = (progress.fraction or 0) if progress.stage == stage else 0
            yield Progress(stage, start + done * (end - start))


def as_job(call: Callable[[], T], stage: str | Progress) -> Job[T]:
    """Make a job of one blocking call. If the job is closed, the call ends unobserved."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return (yield from result_of(future, Progress(stage) if isinstance(stage, str) else stage))


def result_of(future: Future[T], meanwhile: Progress) -> Job[T]:
    """Wait for a future, yielding often enough for a cancel to be prompt."""
    while not wait([future], _POLL_SECONDS).done:
        yield meanwhile
    return future.result()
