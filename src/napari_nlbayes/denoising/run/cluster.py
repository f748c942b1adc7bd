"""Working through a plan's planes on a dask cluster."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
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

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 600
_MAX_BYTES_UNDER_WAY = 2**29


@contextmanager
def cluster_at(address: str) -> Iterator[Computer]:
    """Connect to a scheduler. Planes go out and come back, so workers need no shared disk."""
    import dask
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No dask scheduler answers at {address}.") from error
    # A plane travels inside its task, so that the scheduler can hand it out again if need be.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        yield partial(_jobs, client)


def _jobs(
    client: Any, plan: Plan, planes: Sequence[PlaneIndex]
) -> Generator[Job[DenoisedPlane], None, None]:
    running, sent = deque[Any](), 0
    prior = client.submit(_checked, plan.prior, __version__, pure=False)
    settings = replace(plan.settings, prior=None)
    # Each task also holds the planes beside its own.
    plane_bytes = 4 * math.prod(plan.stack.plane_shape)
    max_ahead = _MAX_BYTES_UNDER_WAY // plane_bytes // (1 + 2 * plan.prior.geometry.adjacent_planes)

    def job(number: int) -> Job[DenoisedPlane]:
        nonlocal sent
        try:
            ahead = max(min(2 * sum(client.nthreads().values()), max_ahead), 1)
            while sent < min(number + ahead, len(planes)):
                task = partial(_denoise_on_worker, plan.task(planes[sent]), settings)
                running.append(client.submit(task, prior, pure=False))
                sent += 1
            plane = yield from _wait(client, running[0])
        except (OSError, CancelledError) as error:
            if client.status == "running":
                raise
            raise ConnectionError("The connection to the dask scheduler was lost.") from error
        running.popleft()
        return plane

    try:
        yield from map(job, range(len(planes)))
    finally:
        for future in (prior, *running):
            future.release()


def _denoise_on_worker(task: PlaneTask, settings: DenoiseSettings, prior: Prior) -> DenoisedPlane:
    return finish(PlaneDenoiser(prior, settings).job(task))


def _wait(client: Any, future: Any) -> Job[DenoisedPlane]:
    last_seen = time.monotonic()
    while True:
        yield Progress(STAGE, 0)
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
