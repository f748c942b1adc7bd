"""The outlier paper's test problem: random pixels of a picture, with noise and outliers."""

from dataclasses import dataclass

import numpy as np

import napari_nlbayes as nlb

CORES = 30_000


@dataclass(frozen=True)
class Problem:
    centres: np.ndarray
    truth: np.ndarray
    values: np.ndarray
    is_outlier: np.ndarray

    def restore(self, **options):
        return nlb.restore_cores(self.centres, self.values, **options)

    def rmse(self, cores):
        return np.sqrt(np.mean((cores.intensity - self.truth) ** 2))


def make_problem(scene, rate, mean, seed, variance=10_000, noise_variance=10, scale=1):
    rng = np.random.default_rng(seed)
    centres = np.column_stack(np.divmod(rng.choice(scene.size, CORES, False), scene.shape[1]))
    truth = scene[tuple(centres.T)].astype(float)
    is_outlier = rng.random(CORES) < rate
    values = truth + rng.normal(0, noise_variance**0.5, CORES)
    values += is_outlier * rng.normal(mean, variance**0.5, CORES)
    return Problem(centres, truth * scale, values * scale, is_outlier)


def f1(flagged, real):
    return 2 * np.sum(flagged & real) / (flagged.sum() + real.sum())
