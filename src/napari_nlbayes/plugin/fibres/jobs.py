"""The fibre widget's jobs. They import numba in the worker, so that the widget opens quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.jobs import Job, as_job
from napari_nlbayes.plugin.common.loading import load_fibres
from napari_nlbayes.stack import Stack

if TYPE_CHECKING:
    from napari_nlbayes.fibres.calibration.bundle import Bundle
    from napari_nlbayes.fibres.restored import Restored


@dataclass(frozen=True)
class Probe:
    """What a bundle is calibrated from. `image` is a flat field, or else the frames."""

    image: Stack
    is_flat: bool
    dark: Stack | None
    centres: NDArray[np.float64] | None
    field: NDArray[np.bool_] | None


def calibrate(probe: Probe | Path) -> "Job[Bundle]":
    yield from load_fibres()
    from napari_nlbayes.fibres.calibration.bundle import calibrate_bundle, load_bundle

    def make_bundle() -> "Bundle":
        if isinstance(probe, Path):
            return load_bundle(probe)
        return calibrate_bundle(
            probe.image, probe.dark, probe.centres, is_flat=probe.is_flat, field=probe.field
        )

    return (yield from as_job(make_bundle, "Calibrating the bundle"))


def find_outliers(
    frames: Stack, probe: Probe | Path, settings: FrameSettings, control: Stack | None
) -> "Job[Restored]":
    bundle = yield from calibrate(probe)
    from napari_nlbayes.fibres.run import restore_job

    return (yield from restore_job(frames, bundle, settings, control))
