"""Working through a plan's planes on a dask cluster."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.denoising.inference.plane import DenoisedPlane, PlaneTask
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.run.executor import Receiver, Remarks, Runner
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress
from napari_nlbayes.stack import PlaneIndex

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 600
_MOST_BYTES_UNDER_WAY = 2**29


@contextmanager
def cluster_runner(address: str) -> Iterator[Runner]:
    """Connect to a scheduler. Planes go out and come back, so workers need no shared disk."""
    import dask
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No dask scheduler answers at {address}.") from error
    # A plane travels inside its task, so that the scheduler can hand it out again if need be.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        yield partial(_run_on, client)


def _run_on(
    client: Any, plan: Plan, planes: Sequence[PlaneIndex], done: int, receive: Receiver
) -> Job[list[str]]:
    remarks, running, sent = Remarks(), deque[Any](), done
    prior = client.submit(_checked, plan.prior, __version__, pure=False)
    device, precision = plan.settings.device, plan.settings.precision
    # Each task also holds the planes beside its own.
    task_bytes = (
        4 * math.prod(plan.stack.plane_shape) * (1 + 2 * plan.prior.geometry.adjacent_planes)
    )
    try:
        for number, index in enumerate(planes[done:], done):
            threads = sum(client.nthreads().values())
            ahead = max(min(2 * threads, _MOST_BYTES_UNDER_WAY // task_bytes), 1)
            while sent < min(number + ahead, len(planes)):
                task = partial(PlaneTask.run, plan.task(planes[sent]))
                running.append(client.submit(task, prior, device, precision, pure=False))
                sent += 1
            plane = yield from _wait(
                client, running[0], Progress("Denoising", number / len(planes))
            )
            running.popleft()
            receive(index, remarks.noting(plane))
    except (OSError, CancelledError) as error:
        if client.status == "running":
            raise
        raise ConnectionError("The connection to the dask scheduler was lost.") from error
    finally:
        for future in (prior, *running):
            future.release()
    return remarks.notes()


def _wait(client: Any, future: Any, meanwhile: Progress) -> Job[DenoisedPlane]:
    last_seen = time.monotonic()
    while True:
        yield meanwhile
        with suppress(TimeoutError):
            plane: DenoisedPlane = future.result(timeout=0.5)
            return plane
        if client.nthreads():
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _SECONDS_WITHOUT_WORKERS:
            raise ConnectionError("The cluster has had no workers for ten minutes.")


def _checked(prior: Prior, version: str) -> Prior:
    if version != __version__:
        raise InputError(f"A worker has napari-nlbayes {__version__}; install {version} on it.")
    return prior
