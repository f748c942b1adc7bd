"""The FMD confocal test set and its scoring protocol."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import napari_nlbayes as nlb

SETS = {"BPAE": ("BPAE_R", "BPAE_G", "BPAE_B"), "MICE": ("MICE",), "FISH": ("FISH",)}


@dataclass(frozen=True)
class Field:
    """Four noisy frames of one scene, and the mean of fifty."""

    frames: np.ndarray
    truth: np.ndarray

    def score(self, image):
        """Return the PSNR and SSIM of one restored frame."""
        clipped = np.clip(image, 0, 255).astype(np.float64)
        return (
            peak_signal_noise_ratio(self.truth, clipped, data_range=255),
            structural_similarity(self.truth, clipped, data_range=255),
        )


def load_field(name, part="test"):
    if "NLBAYES_DATA" not in os.environ:
        raise SystemExit("Set NLBAYES_DATA to the folder that holds fmd/; see docs/benchmarks.md.")
    folder = Path(os.environ["NLBAYES_DATA"], "fmd", part)
    frames = [nlb.read(folder / "raw" / f"{name}_{number}.png")[0].data for number in range(1, 5)]
    truth = nlb.read(folder / "gt" / f"{name}_1.png")[0].data
    return Field(np.stack(frames), truth.astype(np.float64))
