"""The FMD confocal test set and its scoring protocol."""

from dataclasses import dataclass

import numpy as np
from common import data_folder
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
    folder = data_folder("fmd", part)
    frames = [nlb.read(folder / "raw" / f"{name}_{number}.png")[0].data for number in range(1, 5)]
    truth = nlb.read(folder / "gt" / f"{name}_1.png")[0].data
    return Field(np.stack(frames), truth.astype(np.float64))
