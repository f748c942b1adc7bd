"""Denoising every patch of a window: on the tuned CPU path, or in plain torch on any device."""

import copy
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from napari_nlbayes.denoising import hardware as devices
from napari_nlbayes.denoising.patches import compiled_matching, context, matching
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors import posterior
from napari_nlbayes.denoising.priors.compact.compiled_context import Gatherer
from napari_nlbayes.denoising.priors.compact.compiled_posterior import by_column
from napari_nlbayes.denoising.priors.compact.compiled_posterior import (
    posterior as compiled_posterior,
)
from napari_nlbayes.denoising.priors.compact.heavy_tail import Solution, Surprise
from napari_nlbayes.denoising.priors.compact.network import describe
from napari_nlbayes.denoising.priors.paper.solver import PaperBackend
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.threads import core_count

# Small enough for the activations to stay in the processor's cache.
_PATCHES_AT_ONCE = 1024

# Sums a window's removed noise and, if asked for uncertainty, its square and the posterior
# variance. Each is a plane in normalised units, over the tile and the half patch around it.
Solver = Callable[[Window, bool], NDArray[np.float32]]


class Backend(Protocol):
    """Computes what the patches of a window say about their pixels."""

    prior: Prior
    device: torch.device
    tile_side: int
    workers: int

    def solver(self, plane: NoisyPlane) -> Solver:
        """Return what solves the windows of a plane."""


def backend_for(prior: Prior, device: torch.device, precision: str = "float32") -> Backend:
    if not prior.is_compact:
        return PaperBackend(prior, device)
    if device != devices.CPU:
        return TorchBackend(prior, device)
    return CompiledBackend(prior, dtype=devices.choose_precision(precision))


class CompiledBackend:
    """One tile a core, each from search to solve, so that no core waits for another."""

    def __init__(
        self,
        prior: Prior,
        tile_side: int = compiled_matching.WIDEST_TILE,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.prior, self.device = prior, torch.device("cpu")
        self.tile_side = min(tile_side, compiled_matching.WIDEST_TILE)
        self.workers = core_count()
        self._rounded = prior.as_type(dtype)
        self._surprise = Surprise(prior.geometry)

    def solver(self, plane: NoisyPlane) -> Solver:
        return self.sum_patches

    @torch.inference_mode()
    def sum_patches(self, window: Window, uncertainty: bool) -> NDArray[np.float32]:
        geometry, network = self.prior.geometry, self._rounded.network_for(window)
        gatherer, centres = Gatherer.of(window, geometry), window.centres()
        steps = compiled_matching.find_neighbours(window, geometry)
        models = window.noise.repeated(len(centres))
        upright = np.zeros(len(centres), np.int64)
        sums = np.zeros((1 + 2 * uncertainty, *window.pixels.shape), np.float32)
        for start in range(0, len(centres), _PATCHES_AT_ONCE):
            part = slice(start, start + _PATCHES_AT_ONCE)
            traits = window.traits[window.cells[part]]
            patches = gatherer.gather(
                centres[part], steps[part], models[part], traits, upright[part]
            )
            mean, factor = network(patches.features)
            noise = patches.frame.noise_variance(mean)
            residual, lower, diagonal = map(by_column, (patches.noisy - mean, factor, noise))
            solved = compiled_posterior(residual, lower, diagonal, uncertainty)
            removed, variance, determinant = map(torch.from_numpy, solved)
            solution = Solution(
                patches.noisy,
                mean,
                noise,
                removed.T,
                variance.T if uncertainty else None,
                determinant,
            )
            for term, total in zip(self._surprise.mix(solution, patches.frame), sums, strict=True):
                gatherer.scatter(term.contiguous().numpy(), centres[part], total)
        edge = window.margin - geometry.half
        return sums[:, edge:-edge, edge:-edge]


class TorchBackend:
    """The readable reference, which also runs on a GPU."""

    workers = 1

    def __init__(self, prior: Prior, device: torch.device, tile_side: int = 272) -> None:
        self.prior, self.device, self.tile_side = prior, device, tile_side
        self._own_prior = copy.deepcopy(prior)
        self._surprise = Surprise(prior.geometry)

    def solver(self, plane: NoisyPlane) -> Solver:
        return self.sum_patches

    @torch.no_grad()
    def sum_patches(self, window: Window, uncertainty: bool) -> NDArray[np.float32]:
        geometry, network = self.prior.geometry, self._own_prior.network_for(window).to(self.device)
        steps = matching.find_neighbours(window, geometry, self.device)
        noisy, around = context.gather(window, steps, geometry)
        mean, factor = network(describe(around))
        noise = around.frame.noise_variance(mean)
        removed, variance, determinant = posterior.posterior(noisy, mean, factor, noise)
        solution = Solution(
            noisy, mean, noise, removed, variance if uncertainty else None, determinant
        )
        terms = torch.stack(self._surprise.mix(solution, around.frame))
        height, width = (size + geometry.patch - 1 for size in window.tile_shape)
        sums = torch.nn.functional.fold(terms, (height, width), geometry.patch)
        return sums[:, 0].cpu().numpy()
