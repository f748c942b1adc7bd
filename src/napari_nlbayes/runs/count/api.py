"""The Python functions for files of fibre-bundle videos, and for saved results."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from napari_nlbayes.core.jobs import OnProgress, finish, reported
from napari_nlbayes.core.options import takes
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.results.restored import Restored
from napari_nlbayes.runs.count import results, views
from napari_nlbayes.runs.count.task import CountTask
from napari_nlbayes.runs.driver import drive
from napari_nlbayes.runs.settings import CountBatch

_Path = str | os.PathLike[str]


@takes(CountBatch)
def restore_videos(
    videos: _Path | Sequence[_Path],
    output: _Path,
    bundle: Bundle | None = None,
    axes: str | None = None,
    *,
    progress: OnProgress = None,
    **options: Any,
) -> pd.DataFrame:
    """Count the objects in videos of any length, and return one row for each video.

    Each gets a folder of results inside `output`, beside `summary.csv` and `report.html`. A video
    that fails gets a row and a warning. Called again, it continues where it was interrupted.

    Parameters
    ----------
    videos
        Files of videos, folders of numbered frames, folders of either, or patterns with *.
    bundle
        The calibration for all. Without one, the cores are found in each video.
    axes, progress
        As in `restore_frames`.
    """
    task = CountTask(_path(output), CountBatch.of(bundle=bundle, axes=axes, **options))
    paths = [videos] if isinstance(videos, str | os.PathLike) else videos
    finished = reported(drive(task, list(map(_path, paths))), progress)
    for failure in finished.failures:
        warnings.warn(failure.explanation, stacklevel=2)
    return task.sheet.table(finished.rows)


def save_restored(
    folder: _Path, restored: Restored, *, pictures: bool = False, overwrite: bool = False
) -> None:
    """Save a result's tables and mosaic, and all that is needed to review it later.

    If the folder holds this run already, its review and its tables are brought up to date.
    `restored` takes in any decisions on the same frames that are stored there, even with
    `overwrite`. `pictures` also saves three pictures of each frame, in a folder that is new or
    overwritten. If one of the tables is open in another program, nothing is changed.
    """
    if results.is_saved_in(path := _path(folder), restored) and not (overwrite or pictures):
        views.check_views_closed(path)
        results.save_review(path, restored)
        views.refresh(path, restored)
        return
    for note in finish(results.save_results(path, restored, pictures, overwrite)):
        warnings.warn(note, stacklevel=2)


def load_restored(folder: _Path) -> Restored:
    """Open a video's folder of results, with the threshold, region and decisions of its review.

    Tables that are missing or out of date are made again, with a warning if they cannot be. Each
    frame's values are read from the folder when they are needed.
    """
    restored, trouble = results.open_results(_path(folder))
    if trouble:
        warnings.warn(trouble, stacklevel=2)
    return restored


def _path(name: _Path) -> Path:
    return Path(name).expanduser()
