"""The Python functions for files of fibre-bundle videos, and for saved results."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from napari_nlbayes.core.jobs import OnProgress, finish, reported
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.restored import Restored
from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.runs.count import results, summary
from napari_nlbayes.runs.count.request import CountingFiles, Pictures, ProbeFiles, VideoRequest
from napari_nlbayes.runs.count.study import study_job
from napari_nlbayes.runs.outcomes import FAILED

_Path = str | os.PathLike[str]


def restore_videos(
    videos: _Path | Sequence[_Path],
    output: _Path,
    bundle: Bundle | None = None,
    axes: str | None = None,
    *,
    pixel_size: float | None = None,
    spacing: float | None = None,
    threshold: float | None = None,
    control: _Path | None = None,
    false_per_frame: float | None = None,
    region: _Path | None = None,
    pictures: bool = False,
    super_resolve: int | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    readout: str = "spot",
    interpolation: str = "linear",
    align: bool = True,
    progress: OnProgress = None,
    **sampler: Any,
) -> pd.DataFrame:
    """Count the objects in videos of any length, and return one row for each video.

    Each gets a folder of results inside `output`, beside the table `summary.csv`. A video that
    fails gets a row and a warning. Called again, it continues where it was interrupted.

    Parameters
    ----------
    videos
        Files of videos, folders of numbered frames, or folders of either.
    bundle
        The calibration for all. Without one, the cores are found in each video.
    pixel_size
        In µm at the tissue, in place of the files' own. Densities need it.
    spacing
        The distance between the cores of exports, in pixels. By default it is measured in each.
    threshold
        The probability above which an object is counted, by default 0.5.
    control, region
        Files of a negative control, and of an image that is not 0 where objects are counted.
    pictures
        Also save three pictures of each frame, at 4 bytes per pixel each.
    super_resolve
        The frame of which to save a super-resolved picture.
    overwrite
        Replace earlier results. The decisions on a video are kept.
    scheduler
        The address of a dask cluster whose workers see the same files.
    axes, false_per_frame, readout, interpolation, align, progress, **sampler
        As in `restore_frames`.
    """
    settings = FrameSettings(SamplerSettings(**sampler), readout, interpolation, align)
    files = (None if own is None else _path(own) for own in (control, region))
    request = VideoRequest(
        ProbeFiles(bundle=bundle, spacing=spacing),
        settings.allowing(false_per_frame, has_control=control is not None),
        CountingFiles(threshold, *files),
        Pictures(pictures, super_resolve),
        axes,
        pixel_size,
        overwrite,
    )
    paths = [videos] if isinstance(videos, str | os.PathLike) else videos
    rows, _ = reported(
        study_job(list(map(_path, paths)), _path(output), request, scheduler), progress
    )
    for row in rows:
        if row["status"] == FAILED:
            warnings.warn(f"{row['video']}: {row['notes']}", stacklevel=2)
    return summary.as_table(rows)


def save_restored(
    folder: _Path, restored: Restored, *, pictures: bool = False, overwrite: bool = False
) -> None:
    """Save a result's tables and mosaic, and all that is needed to review it later.

    If the folder holds this run already, its review and its tables are brought up to date, and
    `restored` takes in any decisions that were stored there from elsewhere.
    `pictures` also saves three pictures of each frame, in a folder that is new or overwritten.
    """
    if results.is_saved_in(path := _path(folder), restored) and not (overwrite or pictures):
        results.save_review(path, restored)
        finish(results.update_tables(path, restored))
    else:
        finish(results.save_results(path, restored, Pictures(pictures), overwrite))


def load_restored(folder: _Path) -> Restored:
    """Open a video's folder of results, with the threshold, region and decisions of its review.

    Each frame's values are read from the folder when they are needed.
    """
    return results.load_results(_path(folder))


def _path(name: _Path) -> Path:
    return Path(name).expanduser()
