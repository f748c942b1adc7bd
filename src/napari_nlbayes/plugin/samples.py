"""The entries under File > Open Sample."""

from typing import Any

import numpy as np

from napari_nlbayes import simulate

_PIXEL_MICROMETRES = 0.1
# Cores 3.3 µm apart, at ten frames per second.
_FIBRE_PIXEL_MICROMETRES, _FRAME_SECONDS = 0.6, 0.1


def fibre_video() -> list[tuple[Any, dict[str, Any], str]]:
    video = simulate.bundle_video()
    size, units = _FIBRE_PIXEL_MICROMETRES, ("µm", "µm")
    flat = {"name": "Simulated flat field", "visible": False, "scale": (size, size), "units": units}
    frames = {
        "name": "Simulated fibre video",
        "axis_labels": ("T", "Y", "X"),
        "scale": (_FRAME_SECONDS, size, size),
        "units": ("s", *units),
        "contrast_limits": (0, 900),
    }
    return [(video.flat, flat, "image"), (video.frames, frames, "image")]


def confocal_stack() -> list[tuple[Any, dict[str, Any], str]]:
    photons = simulate.confocal_specimen((8, 256, 256), peak_photons=25) + 0.2
    counts = simulate.detect(photons, gain=40, offset=100, read_noise=6)
    settings = {
        "name": "Simulated confocal stack",
        "axis_labels": ("Z", "Y", "X"),
        "scale": tuple(_PIXEL_MICROMETRES * step for step in (simulate.Z_STEP, 1, 1)),
        "units": ("µm",) * 3,
        "contrast_limits": (100, 1000),
    }
    return [(counts.round().astype(np.uint16), settings, "image")]
