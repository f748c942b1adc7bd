"""Working through a plan's planes on a dask cluster."""

import logging
import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.denoising.inference.plane import DenoisedPlane, PlaneDenoiser, PlaneTask
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.priors.solver import STAGE
from napari_nlbayes.denoising.run.executor import Computer
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress, finish
from napari_nlbayes.stack import PlaneIndex
from napari_nlbayes.threads import in_background

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 600
_SECONDS_OF_SILENCE = 120
_POLL_SECONDS = 0.25
_MAX_BYTES_UNDER_WAY = 2**29
_LOST = "The connection to the dask scheduler was lost. Run the command again to continue."


@contextmanager
def cluster_at(address: str) -> Iterator[Computer]:
    """Connect to a scheduler. Planes go out and come back, so workers need no shared disk."""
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
        # A plane travels inside its task, so that the scheduler can hand it out again if need be.
        limit = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        resources.enter_context(dask.config.set(limit))
        yield partial(_jobs, client)


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=_CONNECT_SECONDS)


def _jobs(
    client: Any, plan: Plan, planes: Sequence[PlaneIndex]
) -> Generator[Job[DenoisedPlane], None, None]:
    running, sent = deque[Any](), 0
    with _connected(client):
        prior = client.submit(_checked, plan.prior, __version__, pure=False)
    settings = replace(plan.settings, prior=None)
    # Each task also holds the planes beside its own.
    plane_bytes = 4 * math.prod(plan.stack.plane_shape)
    max_ahead = _MAX_BYTES_UNDER_WAY // plane_bytes // (1 + 2 * plan.prior.geometry.adjacent_planes)

    def job(number: int) -> Job[DenoisedPlane]:
        nonlocal sent
        with _connected(client):
            ahead = max(min(2 * (yield from _threads(client)), max_ahead), 1)
            while sent < min(number + ahead, len(planes)):
                task = partial(_denoise_on_worker, plan.task(planes[sent]), settings)
                running.append(client.submit(task, prior, pure=False))
                sent += 1
            plane = yield from _wait(client, running[0])
        running.popleft()
        return plane

    try:
        yield from map(job, range(len(planes)))
    finally:
        for future in (prior, *running):
            future.release()


def _denoise_on_worker(task: PlaneTask, settings: DenoiseSettings, prior: Prior) -> DenoisedPlane:
    return finish(PlaneDenoiser(prior, settings).job(task))


@contextmanager
def _connected(client: Any) -> Iterator[None]:
    """Give one error for a lost scheduler: dask's depends on what it was doing at the time."""
    from distributed.comm.core import CommClosedError

    try:
        yield
    except Exception as error:
        if client.status == "running" and not isinstance(error, CommClosedError):
            raise
        raise ConnectionError(_LOST) from error


def _threads(client: Any) -> Job[int]:
    """Ask how many planes the workers can take. A pulled cable gives no error, only silence."""
    answer, deadline = in_background(client.nthreads), time.monotonic() + _SECONDS_OF_SILENCE
    while not wait([answer], _POLL_SECONDS).done:
        if client.status != "running" or time.monotonic() > deadline:
            raise ConnectionError(_LOST)
        yield Progress(STAGE, 0)
    if answer.exception():
        raise ConnectionError(_LOST) from answer.exception()
    return int(sum(answer.result().values()))


def _wait(client: Any, future: Any) -> Job[DenoisedPlane]:
    # Asked for once, since a call that timed out would start the download again.
    plane: Future[DenoisedPlane] = in_background(future.result)
    last_seen = time.monotonic()
    while not wait([plane], _POLL_SECONDS).done:
        yield Progress(STAGE, 0)
        if (yield from _threads(client)):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _SECONDS_WITHOUT_WORKERS:
            raise ConnectionError("The cluster has had no workers for ten minutes.")
    return plane.result()


def _checked(prior: Prior, version: str) -> Prior:
    if version != __version__:
        raise InputError(f"A worker has napari-nlbayes {__version__}; install {version} on it.")
    return prior
