"""The connection to a dask cluster, and waiting for it without hanging."""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.core.jobs import Job, Progress, finish
from napari_nlbayes.core.threads import in_background
from napari_nlbayes.errors import InputError

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 600
_SECONDS_OF_SILENCE = 120
_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_CHECKS = 1.0
_LOST = "The connection to the dask scheduler was lost. Start the run again to continue."


@contextmanager
def client_at(address: str) -> Iterator[Any]:
    import dask
    from distributed import Client

    with ExitStack() as resources:
        # dask logs a traceback for every call that a lost scheduler fails.
        for log in map(logging.getLogger, ("distributed", "distributed.client")):
            resources.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL + 1)
        try:
            client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No dask scheduler answers at {address}.") from error
        resources.callback(_close, client)
        # Data travels inside its task, so that the scheduler can hand it out again if need be.
        limit = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        resources.enter_context(dask.config.set(limit))
        yield client


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=_CONNECT_SECONDS)


@contextmanager
def connected(client: Any) -> Iterator[None]:
    """Give one error for a lost scheduler: dask's depends on what it was doing at the time."""
    from distributed.comm.core import CommClosedError

    try:
        yield
    except Exception as error:
        if client.status == "running" and not isinstance(error, CommClosedError):
            raise
        raise ConnectionError(_LOST) from error


def thread_count(client: Any, meanwhile: Progress) -> Job[int]:
    """Ask how many tasks the workers can take. A pulled cable gives no error, only silence."""
    answer, deadline = in_background(client.nthreads), time.monotonic() + _SECONDS_OF_SILENCE
    while not wait([answer], _POLL_SECONDS).done:
        if client.status != "running" or time.monotonic() > deadline:
            raise ConnectionError(_LOST)
        yield meanwhile
    if answer.exception():
        raise ConnectionError(_LOST) from answer.exception()
    return int(sum(answer.result().values()))


def result_from(client: Any, future: Any, meanwhile: Progress) -> Job[Any]:
    # Asked for once, since a call that timed out would start the download again.
    result = in_background(future.result)
    yield from _wait_for(client, lambda: bool(wait([result], _POLL_SECONDS).done), meanwhile)
    return result.result()


class Workers:
    """Runs whole jobs on a cluster. Those that are under way stop when the block ends."""

    def __init__(self, client: Any) -> None:
        from distributed import Event

        self._client, self._submitted = client, 0
        self._stop: Any = Event(f"nlbayes-{secrets.token_hex(8)}", client)
        self.running: dict[Any, Any] = {}

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        # dask cannot stop a task that has begun, so each looks out for this.
        with suppress(Exception):
            in_background(self._stop.set).result(timeout=5)

    def submit(self, label: object, make_job: Callable[[], Job[object]]) -> None:
        call = partial(_on_worker, make_job, __version__, self._stop.name)
        with connected(self._client):
            self.running[self._client.submit(call, key=f"job-{secrets.token_hex(8)}")] = label
        self._submitted += 1

    def next_done(self, stage: str) -> Job[tuple[Any, Any]]:
        """Return a job's label and its result, which is None if it killed each worker."""
        from distributed import KilledWorker

        progress, result = Progress(stage, 1 - len(self.running) / self._submitted), None
        with connected(self._client):
            future = yield from _first_done(self._client, self.running, progress)
            with suppress(KilledWorker):
                result = yield from result_from(self._client, future, progress)
        return self.running.pop(future), result


def _on_worker(make_job: Callable[[], Job[object]], version: str, stop_name: str) -> object:
    from distributed import Event

    check_version(version)
    stop: Any = Event(stop_name)
    checked = time.monotonic()

    def look_out(_: Progress) -> None:
        nonlocal checked
        if time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
            checked = time.monotonic()
            if stop.is_set():
                raise CancelledError

    return finish(make_job(), look_out)


def _first_done(client: Any, futures: Collection[Any], meanwhile: Progress) -> Job[Any]:
    def is_any_done() -> bool:
        if not any(future.done() for future in futures):
            time.sleep(_POLL_SECONDS)
        return any(future.done() for future in futures)

    yield from _wait_for(client, is_any_done, meanwhile)
    return next(future for future in futures if future.done())


def _wait_for(client: Any, is_done: Callable[[], bool], meanwhile: Progress) -> Job[None]:
    """`is_done` may take a moment before it answers."""
    last_seen = time.monotonic()
    while not is_done():
        yield meanwhile
        if (yield from thread_count(client, meanwhile)):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _SECONDS_WITHOUT_WORKERS:
            raise ConnectionError("The cluster has had no workers for ten minutes.")


def check_version(version: str) -> None:
    """Call this on a worker, with the client's version."""
    if version != __version__:
        raise InputError(f"A worker has napari-nlbayes {__version__}; install {version} on it.")
