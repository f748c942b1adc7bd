"""Bayesian restoration of microscopy images.

The public names are imported on first use, so that napari can list the plugin without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from napari_nlbayes.denoising.architecture import Architecture as Architecture
    from napari_nlbayes.denoising.architecture import PaperArchitecture as PaperArchitecture
    from napari_nlbayes.denoising.check import Check as Check
    from napari_nlbayes.denoising.check import check as check
    from napari_nlbayes.denoising.geometry import Geometry as Geometry
    from napari_nlbayes.denoising.noise import NoiseModel as NoiseModel
    from napari_nlbayes.denoising.noise_fit import estimate_noise as estimate_noise
    from napari_nlbayes.denoising.pipeline import Denoised as Denoised
    from napari_nlbayes.denoising.pipeline import denoise as denoise
    from napari_nlbayes.denoising.prior import Prior as Prior
    from napari_nlbayes.denoising.prior import load_prior as load_prior
    from napari_nlbayes.denoising.regions import measure_regions as measure_regions
    from napari_nlbayes.denoising.training import train as train
    from napari_nlbayes.fibres.api import restore_cores as restore_cores
    from napari_nlbayes.fibres.api import restore_frames as restore_frames
    from napari_nlbayes.fibres.calibration.bundle import Bundle as Bundle
    from napari_nlbayes.fibres.calibration.bundle import calibrate_bundle as calibrate_bundle
    from napari_nlbayes.fibres.calibration.bundle import load_bundle as load_bundle
    from napari_nlbayes.fibres.calibration.finding import find_cores as find_cores
    from napari_nlbayes.fibres.mcmc.posterior import Cores as Cores
    from napari_nlbayes.fibres.restored import Restored as Restored
    from napari_nlbayes.io.centres_csv import read_centres as read_centres
    from napari_nlbayes.io.reading import read as read
    from napari_nlbayes.io.writing import write as write
    from napari_nlbayes.stack import Stack as Stack

__version__ = "0.4.0"

_MODULES = {
    "Architecture": "denoising.architecture",
    "Bundle": "fibres.calibration.bundle",
    "Check": "denoising.check",
    "Cores": "fibres.mcmc.posterior",
    "Denoised": "denoising.pipeline",
    "Geometry": "denoising.geometry",
    "NoiseModel": "denoising.noise",
    "PaperArchitecture": "denoising.architecture",
    "Prior": "denoising.prior",
    "Restored": "fibres.restored",
    "Stack": "stack",
    "calibrate_bundle": "fibres.calibration.bundle",
    "check": "denoising.check",
    "denoise": "denoising.pipeline",
    "estimate_noise": "denoising.noise_fit",
    "find_cores": "fibres.calibration.finding",
    "load_bundle": "fibres.calibration.bundle",
    "load_prior": "denoising.prior",
    "measure_regions": "denoising.regions",
    "read": "io.reading",
    "read_centres": "io.centres_csv",
    "restore_cores": "fibres.api",
    "restore_frames": "fibres.api",
    "train": "denoising.training",
    "write": "io.writing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
