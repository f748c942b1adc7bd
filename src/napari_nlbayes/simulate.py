"""Seeded specimens with a known truth, for samples, tests and benchmarks."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

_Floats = NDArray[np.float64]

_CELL_WIDTH = 64
# Slices lie this many pixels apart.
Z_STEP = 3.0


def confocal_specimen(
    shape: tuple[int, ...], *, peak_photons: float = 40.0, seed: int = 0
) -> _Floats:
    """Return expected photons for cells with membranes, nuclei, filaments and vesicles.

    Parameters
    ----------
    shape
        YX or ZYX.
    peak_photons
        The brightness that only one pixel in a thousand exceeds.
    """
    rng = np.random.default_rng(seed)
    volume = (1, *shape)[-3:]
    dye = _cells(volume, rng) + _filaments(volume, rng) + _vesicles(volume, rng)
    blurred = gaussian_filter(dye, (0.7, 1.2, 1.2)) + 0.1 * gaussian_filter(dye, (2, 8, 8))
    photons: _Floats = blurred * peak_photons / np.quantile(blurred, 0.999)
    return photons.reshape(shape)


def detect(
    photons: _Floats,
    *,
    gain: float = 1.0,
    offset: float = 0.0,
    read_noise: float = 0.0,
    seed: int = 0,
) -> _Floats:
    """Return one noisy exposure, whose expected value is ``gain * photons + offset``."""
    rng = np.random.default_rng(seed)
    return gain * rng.poisson(photons) + rng.normal(offset, read_noise, photons.shape)


def _texture(shape: tuple[int, ...], width: float, rng: np.random.Generator) -> _Floats:
    field: _Floats = gaussian_filter(rng.normal(size=shape), (width / Z_STEP, width, width))
    return field / float(field.std())


def _cells(shape: tuple[int, ...], rng: np.random.Generator) -> _Floats:
    spacing = np.array([Z_STEP, 1, 1])
    rows, columns = (np.arange(-0.5, size / _CELL_WIDTH + 1) for size in shape[1:])
    lattice = np.stack(np.meshgrid(0.0, rows, columns), axis=-1).reshape(-1, 3) * _CELL_WIDTH
    centres = lattice + rng.uniform(-1, 1, lattice.shape) * (6, 22, 22)
    centres[:, 0] += shape[0] * Z_STEP / 2
    warp = np.stack([2 * _texture(shape, 12, rng) for _ in range(3)], axis=-1)
    voxels = np.moveaxis(np.indices(shape), 0, -1) * spacing + warp
    distance, cell = KDTree(centres).query(voxels, k=2)
    brightness = rng.uniform(0.2, 1, len(centres)) * (rng.random(len(centres)) > 0.25)
    membrane = np.exp(-(((distance[..., 1] - distance[..., 0]) / 2) ** 2))
    nucleus = (distance[..., 0] < 15) * np.exp(0.3 * _texture(shape, 1.5, rng))
    dye: _Floats = brightness[cell[..., 0]] * (0.04 + 0.9 * membrane + 0.5 * nucleus)
    return dye


def _filaments(shape: tuple[int, ...], rng: np.random.Generator) -> _Floats:
    dye = np.zeros(shape)
    for _ in range(1 + dye.size // 9000):
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.02, 400))
        steps = np.stack([np.full(400, rng.normal(0, 0.02)), np.sin(heading), np.cos(heading)], 1)
        path = rng.uniform(0, shape) + np.cumsum(steps / 4, axis=0)
        inside = ((path >= 0) & (path < shape)).all(axis=1)
        np.add.at(dye, tuple(path[inside].astype(int).T), rng.uniform(0.15, 0.5))
    return dye


def _vesicles(shape: tuple[int, ...], rng: np.random.Generator) -> _Floats:
    points = (rng.random(shape) < 4e-4) * rng.uniform(4, 12, shape)
    dye: _Floats = gaussian_filter(points, (0, 1, 1))
    return dye
