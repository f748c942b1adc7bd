"""`context.gather` and `network.describe` in one pass, and the scatter that undoes a gather."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_nlbayes.denoising.context import Frame
from napari_nlbayes.denoising.geometry import Geometry, Offsets, flatten, flips_and_rotations
from napari_nlbayes.denoising.network import feature_count
from napari_nlbayes.jit import kernel

_Floats = NDArray[np.float32]
_Steps = NDArray[np.int32]


@dataclass(frozen=True)
class Patches:
    """Noisy patches with the compact network's input for each, one patch a row."""

    noisy: Tensor
    features: Tensor
    frame: Frame


class Gatherer:
    """Reads patches from one image of normalised pixels."""

    def __init__(self, pixels: _Floats, geometry: Geometry) -> None:
        self._pixels = pixels.ravel()
        self._features = feature_count(geometry)
        self._patch = flatten(flips_and_rotations(geometry.patch_offsets()), pixels.shape[1])
        self._ring = flatten(flips_and_rotations(geometry.ring_offsets()), pixels.shape[1])

    def gather(
        self,
        centres: NDArray[np.int64],
        steps: _Steps,
        noise: _Floats,
        orientations: NDArray[np.int64],
    ) -> Patches:
        """Read the patches at flat `centres`; `noise` holds each one's slope and dark variance."""
        noisy = np.empty((self._patch.shape[1], len(centres)), np.float32)
        features = np.empty((len(centres), self._features), np.float32)
        units = np.empty((2, len(centres)), np.float32)
        _gather(
            self._pixels, centres, steps, noise, orientations, self._patch, self._ring,
            noisy, features, units,
        )  # fmt: skip
        frame = Frame(*torch.from_numpy(np.concatenate([units, noise.T]))[..., None])
        return Patches(torch.from_numpy(noisy).T, torch.from_numpy(features), frame)

    def scatter(self, values: _Floats, centres: NDArray[np.int64], total: _Floats) -> None:
        """Add each column of `values` to `total` at the pixels of its patch."""
        _scatter(values, centres, self._patch[0], total.ravel())


@kernel
def _gather(
    pixels: _Floats,
    centres: NDArray[np.int64],
    steps: _Steps,
    noise: _Floats,
    orientations: NDArray[np.int64],
    patch_offsets: Offsets,
    ring_offsets: Offsets,
    noisy: _Floats,
    features: _Floats,
    units: _Floats,
) -> None:
    ring_size, patch_size = ring_offsets.shape[1], patch_offsets.shape[1]
    zero, one = np.float32(0), np.float32(1)
    pooled = np.empty(patch_size, np.float32)
    for n in range(len(centres)):
        centre, row = centres[n], features[n]
        patch, ring = patch_offsets[orientations[n]], ring_offsets[orientations[n]]
        for i in range(ring_size):
            row[i] = pixels[np.uint64(centre + ring[i])]
        level = spread = zero
        for i in range(ring_size):
            level += row[i]
        level /= np.float32(ring_size)
        for i in range(ring_size):
            row[i] -= level
            spread += row[i] * row[i]
        slope = noise[n, 0]
        sd = np.sqrt(slope * max(level, zero) + noise[n, 1])
        scale = np.sqrt(spread / np.float32(ring_size) + sd * sd)
        inverse = one / scale
        for i in range(ring_size):
            row[i] *= inverse
        row[ring_size] = np.float32(2) * np.log(scale / sd) - one
        row[ring_size + 1] = np.float32(4) * slope / (slope + sd) - one
        for i in range(patch_size):
            noisy[i, n] = (pixels[np.uint64(centre + patch[i])] - level) * inverse
        units[0, n], units[1, n] = level, scale
        if steps.shape[1]:
            pooled[:] = 0
            for step in steps[n]:
                if step:
                    for i in range(patch_size):
                        pooled[i] += pixels[np.uint64(centre + step + patch[i])] - level
            weight = np.float32(2) * inverse / np.float32(steps.shape[1])
            tail = row[ring_size + 2 :]
            for i in range(patch_size):
                tail[i] = pooled[i] * weight


@kernel
def _scatter(values: _Floats, centres: NDArray[np.int64], patch: Offsets, total: _Floats) -> None:
    for i in range(len(patch)):
        for n in range(len(centres)):
            total[np.uint64(centres[n] + patch[i])] += values[i, n]
