"""Movies with a known truth, in photons. The defaults were chosen on other tissue and seeds."""

from dataclasses import dataclass

import numpy as np
from fmd import load_field
from scipy import ndimage
from scipy.signal import lfilter


def tissue(side):
    """Return a part of a real picture of a mouse's brain, with a mean of 1."""
    truth = load_field("Confocal_MICE").truth.astype(float)
    picture = ndimage.gaussian_filter(truth[200 : 200 + side, 200 : 200 + side], 0.7)
    return picture / picture.mean()


def bleaching(frames, photons, side=96):
    return np.multiply.outer(photons * np.exp(-np.arange(frames) / 300), tissue(side))


def spot(centre, sd, side=96):
    along_y, along_x = (np.exp(-0.5 * ((np.arange(side) - place) / sd) ** 2) for place in centre)
    return np.outer(along_y, along_x)


@dataclass(frozen=True)
class Neurons:
    """`bodies` marks each cell, and `rises` holds the start of each of its transients."""

    photons: np.ndarray
    bodies: np.ndarray
    rises: np.ndarray


def neurons(frames, photons, side=96, seed=0):
    """Ring-shaped cells, one to 300 pixels, that each fire once in 50 frames over a neuropil."""
    rng, count = np.random.default_rng(seed), side**2 // 300
    fine, broad = (ndimage.gaussian_filter(rng.normal(size=(side, side)), sd) for sd in (1.2, 8))
    neuropil = np.exp(0.25 * fine / fine.std() + 0.2 * broad / broad.std())
    glow = 1 + lfilter([0.03], [1, -0.95], rng.normal(size=frames))
    centres = rng.uniform(0, side, (count, 2, 1, 1))
    distances = np.hypot(*(np.indices((side, side)) - centres).swapaxes(0, 1))
    distances /= rng.uniform(3.5, 5.5, (count, 1, 1))
    rings = ndimage.gaussian_filter((distances < 1) - 0.6 * (distances < 0.5), (0, 0.8, 0.8))
    rises = (rng.random((count, frames)) < 0.02) * rng.uniform(0.5, 2.5, (count, frames))
    traces = rng.uniform(0.4, 1.2, (count, 1)) * (1 + lfilter([1], [1, -0.9], rises))
    light = np.multiply.outer(glow, neuropil) + np.tensordot(traces.T, rings, 1)
    return Neurons(light * (photons / light.mean()), distances < 1, rises)


def shaking(frames=100, seed=0):
    """Return neurons that drift and shake, and each frame's displacement."""
    rng = np.random.default_rng(seed)
    path = rng.normal(0, 0.2, (frames, 2)).cumsum(axis=0) + rng.normal(0, 1, (frames, 2))
    steady = neurons(frames, 2, 128).photons
    moved = np.array(list(map(ndimage.shift, steady, path)))
    return moved[:, 16:-16, 16:-16].clip(0), path


def vesicles(frames=60, seed=0):
    """Fifteen spots that diffuse by 1.5 pixels a frame over still tissue."""
    rng = np.random.default_rng(seed)
    places = rng.normal(0, 1.5, (frames, 15, 2)).cumsum(axis=0) + rng.uniform(0, 96, (15, 2))
    spots = np.array([sum(spot(centre, 1.3) for centre in frame) for frame in places])
    return bleaching(frames, 10) + 12.6 * spots


def flowing(frames=60, side=96, speed=0.25, seed=0):
    """Tissue whose parts each move their own way, by about `speed` pixels a frame."""
    field = np.random.default_rng(seed).normal(size=(2, side, side))
    field = ndimage.gaussian_filter(field, 20, axes=(1, 2))
    grid, picture = np.indices((side, side)) + 24, 10 * tissue(side + 48)
    steps = np.arange(frames) * speed / field.std()
    film = [ndimage.map_coordinates(picture, grid + step * field, mode="mirror") for step in steps]
    return np.clip(film, 0, None)
