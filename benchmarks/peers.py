"""The methods that ours is compared with."""

import bm3d
import numpy as np

import napari_nlbayes as nlb


def anscombe_bm3d(frame):
    """Run BM3D between a generalised Anscombe transform and its unbiased inverse.

    The inverse is Mäkitalo and Foi's closed form, and the noise fit is our blind one.
    """
    noise = nlb.estimate_noise(frame)
    dark = (noise.read_noise / noise.gain) ** 2
    photons = (frame - noise.offset) / noise.gain
    stabilised = 2 * np.sqrt(np.maximum(photons + dark + 3 / 8, 0))
    span = np.ptp(stabilised)
    z = bm3d.bm3d((stabilised - stabilised.min()) / span, 1 / span) * span + stabilised.min()
    root = np.sqrt(1.5)
    z = np.maximum(z, root)
    restored = z**2 / 4 + root / (4 * z) - 11 / (8 * z**2) + 5 * root / (8 * z**3) - 1 / 8 - dark
    return restored * noise.gain + noise.offset
