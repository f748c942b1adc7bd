"""Many videos with one calibration, here or on a cluster, into one table."""

import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.core import cluster
from napari_nlbayes.core.jobs import Job, Progress, as_job, finish, labelled
from napari_nlbayes.core.threads import in_background
from napari_nlbayes.errors import InputError, explain, is_interruption
from napari_nlbayes.io.protection import real_path
from napari_nlbayes.runs.count import summary
from napari_nlbayes.runs.count.finding import Source, find_videos
from napari_nlbayes.runs.count.one import VideoTask
from napari_nlbayes.runs.count.request import ProbeFiles, VideoRequest
from napari_nlbayes.runs.count.summary import Row
from napari_nlbayes.runs.files import read_video
from napari_nlbayes.runs.outcomes import DONE_BEFORE, FAILED, SKIPPED
from napari_nlbayes.stack import Stack

_SECONDS_BETWEEN_CHECKS = 1.0
_Conclude = Callable[[Source, Row], None]


def study_job(
    paths: Sequence[Path],
    output: Path,
    request: VideoRequest,
    scheduler: str | None = None,
    announce: Callable[[Row], object] | None = None,
) -> Job[tuple[list[Row], Path]]:
    """Return one row for each video, and the file of their table. A bad video fails alone."""
    if real_path(output) in map(real_path, paths):
        raise InputError("The results need a folder of their own; choose another.")
    if output.exists() and not output.is_dir():
        raise InputError(f"The output {output} must be a folder.")
    ignored = [output, *request.references]
    sources = yield from as_job(partial(find_videos, paths, ignored), "Finding the videos")
    request = yield from as_job(partial(_calibrated, request, sources), "Calibrating the bundle")
    rows: dict[str, Row] = {}

    def conclude(source: Source, row: Row) -> None:
        has_results = row["status"] in (summary.COUNTED, DONE_BEFORE)
        row = {"video": source.name, **row, "results": source.results if has_results else ""}
        rows[source.name] = row
        if announce:
            announce(row)

    tasks = [
        (source, VideoTask(source.files, output.absolute() / source.results, request))
        for source in sources
        if source.files
    ]
    yield from _on_cluster(scheduler, tasks, conclude) if scheduler else _here(tasks, conclude)
    for source in sources:
        if not source.files:
            conclude(source, {"status": SKIPPED, "notes": source.why_skipped})
    output.mkdir(parents=True, exist_ok=True)
    listed = [rows[source.name] for source in sources]
    return listed, summary.write(output, listed)


def _calibrated(request: VideoRequest, sources: list[Source]) -> VideoRequest:
    """Calibrate once, unless the cores are to be found in each video. Make paths absolute."""
    counting, probe = request.counting, request.probe
    for path in request.references:
        if not path.exists():
            raise InputError(f"There is no file at {path}.")
    control, region, dark, field = (
        path and path.absolute()
        for path in (counting.control, counting.region, probe.dark, probe.field)
    )
    counting = replace(counting, control=control, region=region)
    probe = replace(probe, dark=dark, field=field)
    if probe.bundle:
        probe = ProbeFiles(bundle=probe.loaded())
    elif probe.flat:
        # Of the frames, only the size and the units count, and those only for centres in µm.
        frames = _first_readable(request, sources) if probe.centres else None
        probe = ProbeFiles(bundle=probe.calibrate(frames or read_video([probe.flat])))
    return replace(request, probe=probe, counting=counting)


def _first_readable(request: VideoRequest, sources: list[Source]) -> Stack | None:
    for source in (source for source in sources if source.files):
        with suppress(InputError):
            return request.open(source.files)
    return None


def _row(task: VideoTask) -> Job[Row]:
    try:
        earlier = yield from as_job(task.done_before, "Checking")
        restored = earlier or (yield from task.run())
        figures = yield from as_job(partial(summary.figures, restored), "Counting")
    except Exception as error:
        if is_interruption(error):
            raise
        return {"status": FAILED, "notes": explain(error)}
    return figures | {"status": DONE_BEFORE if earlier else summary.COUNTED}


def _here(tasks: list[tuple[Source, VideoTask]], conclude: _Conclude) -> Job[None]:
    for number, (source, task) in enumerate(tasks, 1):
        conclude(source, (yield from labelled(_row(task), f"Video {number} of {len(tasks)}")))


def _on_cluster(
    address: str, tasks: list[tuple[Source, VideoTask]], conclude: _Conclude
) -> Job[None]:
    """The workers read and write the files themselves, as a video is too large to send."""
    from distributed import Event, KilledWorker

    with cluster.client_at(address) as client, cluster.connected(client):
        stop, running = Event(f"nlbayes-{secrets.token_hex(8)}", client), {}
        try:
            for source, task in tasks:
                work = partial(_row_on_worker, task, __version__, stop.name)
                running[client.submit(work, key=f"video-{secrets.token_hex(8)}")] = source
            while running:
                progress = Progress("Counting on the cluster", 1 - len(running) / len(tasks))
                future = yield from cluster.first_done(client, running, progress)
                try:
                    row = yield from cluster.result_from(client, future, progress)
                except KilledWorker:
                    row = {"status": FAILED, "notes": "Each worker that tried it died."}
                conclude(running.pop(future), row)
        finally:
            # dask cannot stop a task that has begun, so each looks out for this.
            with suppress(Exception):
                in_background(stop.set).result(timeout=5)


def _row_on_worker(task: VideoTask, version: str, stop_name: str) -> Row:
    from distributed import Event

    cluster.check_version(version)
    if not task.paths[0].parent.is_dir():
        raise InputError(f"A worker cannot see {task.paths[0].parent}; it needs a shared disk.")
    stop: Any = Event(stop_name)
    checked = time.monotonic()

    def look_out(_: Progress) -> None:
        nonlocal checked
        if time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
            checked = time.monotonic()
            if stop.is_set():
                raise CancelledError

    return finish(_row(task), look_out)
