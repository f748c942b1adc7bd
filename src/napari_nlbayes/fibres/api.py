"""The Python functions for fibre-bundle frames, and for any irregularly placed samples."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from napari_nlbayes.core.jobs import OnProgress, finish, reported
from napari_nlbayes.core.options import takes
from napari_nlbayes.errors import InputError, as_array
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.graph import CoreGraph
from napari_nlbayes.fibres.images import as_frames, checked_mask
from napari_nlbayes.fibres.results.restored import Restored
from napari_nlbayes.fibres.run import restore_job
from napari_nlbayes.fibres.sampler.adaptive import Known
from napari_nlbayes.fibres.sampler.chains import Schedule
from napari_nlbayes.fibres.sampler.models import sample
from napari_nlbayes.fibres.sampler.posterior import Cores
from napari_nlbayes.fibres.settings import FrameSettings, SamplerSettings
from napari_nlbayes.stack import Stack


@takes(FrameSettings)
def restore_frames(
    frames: Any,
    bundle: Bundle,
    axes: str | None = None,
    *,
    region: ArrayLike | None = None,
    control: Any = None,
    progress: OnProgress = None,
    **options: Any,
) -> Restored:
    """Restore a raw frame or video, and find, follow and count its objects.

    Each of the result's notes is also issued as a warning.

    Parameters
    ----------
    frames, axes
        An array or a `Stack` with at most one time axis and one colour axis, such as "TYXS".
        A stack's pixel size and frame interval give the tables their µm, mm² and seconds.
    bundle
        From `calibrate_bundle` or `load_bundle`.
    region
        A mask of the frame's rows and columns, to which the tables are limited.
    control
        A frame or video of like tissue with no objects, through the same probe. The threshold
        is then set so that such frames give `false_per_frame` objects each.
    progress
        Called with a stage's name and the fraction of it that is done, or None if that is not
        known. An error that it raises stops the work.
    """
    settings = FrameSettings.of(**options)
    mask = None if region is None else checked_mask(region, bundle.shape, "region")
    stack = Stack.of(frames, axes)
    if control is not None:
        control = Stack.of(control, stack.axes) if _is_like(control, stack) else as_frames(control)
    restored = reported(restore_job(stack, bundle, settings, control), progress)
    for note in restored.notes:
        warnings.warn(note, stacklevel=2)
    return restored.counted(None, mask)


def _is_like(image: Any, stack: Stack) -> bool:
    return not isinstance(image, Stack) and np.ndim(image) == len(stack.shape)


@takes(SamplerSettings)
def restore_cores(
    centres: ArrayLike,
    values: ArrayLike,
    model: str = "adaptive",
    seed: int = 0,
    **options: Any,
) -> Cores:
    """Separate irregularly placed samples into a scene, sparse outliers and noise.

    The cost is linear in the number of cores.

    Parameters
    ----------
    centres
        (cores, 2).
    values
        (cores,), or (cores, channels) for colour, with one label for each core. NaN marks a
        missing value, which is filled in.
    model
        "adaptive", whose network tells objects of 1 to 12 cores from tissue; "published",
        the paper's model of single cores; or "median", the median of each core and its
        neighbours, which flags nothing.
    seed
        The same seed gives the same result on any number of threads.
    """
    settings = SamplerSettings(model, seed=seed, **options)
    graph, given = CoreGraph.of(centres), as_array(values, "values", np.float64)
    if given.ndim not in (1, 2) or len(given) != len(graph):
        raise InputError(f"Values of shape {given.shape} do not fit {len(graph)} centres.")
    cores = finish(sample(graph, given.reshape(len(graph), -1), Schedule(settings), Known()))
    return replace(
        cores,
        intensity=cores.intensity.reshape(given.shape),
        amplitude_if_outlier=cores.amplitude_if_outlier.reshape(given.shape),
    )
