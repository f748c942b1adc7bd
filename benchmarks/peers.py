"""The methods that ours is compared with."""

import bm3d
import numpy as np
from scipy.integrate import cumulative_trapezoid
from skimage.restoration import denoise_nl_means

import napari_nlbayes as nlb


def anscombe_bm3d(frame):
    return _after_anscombe(frame, _bm3d)


def stabilised_bm3d(frame):
    """Stabilise by the integral of 1 / SD, which also serves where the fit finds no gain."""
    noise = nlb.estimate_noise(frame)
    grey = np.linspace(frame.min(), frame.max(), 4096)
    variance = noise.variance(grey) + 0.375 * noise.gain**2
    even = cumulative_trapezoid(variance**-0.5, grey, initial=0)
    unbiased = grey + np.gradient(variance, grey) / 4
    return np.interp(bm3d.bm3d(np.interp(frame, grey, even), 1.0), even, unbiased)


def anscombe_nl_means(frame):
    return _after_anscombe(frame, _nl_means)


def _bm3d(stabilised):
    least, span = stabilised.min(), np.ptp(stabilised)
    return bm3d.bm3d((stabilised - least) / span, 1 / span) * span + least


def _nl_means(stabilised):
    """The settings were the best of a small grid on fmd/train."""
    return denoise_nl_means(stabilised, patch_size=5, patch_distance=4, h=0.7, sigma=1)


def _after_anscombe(frame, denoise):
    """Denoise between a generalised Anscombe transform and its unbiased inverse.

    The inverse is Mäkitalo and Foi's closed form, and the noise fit is our blind one.
    """
    noise = nlb.estimate_noise(frame)
    dark = (noise.read_noise / noise.gain) ** 2
    photons = (frame - noise.offset) / noise.gain
    root = np.sqrt(1.5)
    z = np.maximum(denoise(2 * np.sqrt(np.maximum(photons + dark + 3 / 8, 0))), root)
    restored = z**2 / 4 + root / (4 * z) - 11 / (8 * z**2) + 5 * root / (8 * z**3) - 1 / 8 - dark
    return restored * noise.gain + noise.offset
