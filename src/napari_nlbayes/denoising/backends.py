"""Denoising every patch of a window: on the tuned CPU path, or in plain torch on any device."""

import copy
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from napari_nlbayes.denoising import context, matching, posterior
from napari_nlbayes.denoising.compiled import matching as compiled_matching
from napari_nlbayes.denoising.compiled import posterior as compiled_posterior
from napari_nlbayes.denoising.compiled.context import Gatherer
from napari_nlbayes.denoising.network import describe
from napari_nlbayes.denoising.prior import Prior
from napari_nlbayes.denoising.threads import core_count
from napari_nlbayes.denoising.window import Window

# Small enough for the activations to stay in the processor's cache.
_PATCHES_AT_ONCE = 1024


class Backend(Protocol):
    """Computes what the patches of a window say about their pixels."""

    prior: Prior
    device: torch.device
    tile_side: int
    workers: int

    def sum_patches(self, window: Window, uncertainty: bool) -> NDArray[np.float32]:
        """Sum the removed noise, and if asked the posterior variance, over the patches.

        The result has one plane for each, in normalised units. It covers the tile and the
        half patch around it.
        """


class CompiledBackend:
    """One tile a core, each from search to solve, so that no core waits for another."""

    def __init__(self, prior: Prior, tile_side: int = compiled_matching.WIDEST_TILE) -> None:
        self.prior, self.device = prior, torch.device("cpu")
        self.tile_side = min(tile_side, compiled_matching.WIDEST_TILE)
        self.workers = core_count()

    @torch.inference_mode()
    def sum_patches(self, window: Window, uncertainty: bool) -> NDArray[np.float32]:
        geometry = self.prior.geometry
        gatherer, centres = Gatherer(window.pixels, geometry), window.centres()
        steps = compiled_matching.find_neighbours(window, geometry)
        noise = window.noise.repeated(len(centres))
        upright = np.zeros(len(centres), np.int64)
        sums = np.zeros((1 + uncertainty, *window.pixels.shape), np.float32)
        for start in range(0, len(centres), _PATCHES_AT_ONCE):
            part = slice(start, start + _PATCHES_AT_ONCE)
            patches = gatherer.gather(centres[part], steps[part], noise[part], upright[part])
            mean, factor = self.prior.network(patches.features)
            terms = patches.noisy - mean, factor, patches.frame.noise_variance(mean)
            residual, lower, variance = map(compiled_posterior.by_column, terms)
            removed, variance = compiled_posterior.posterior(residual, lower, variance, uncertainty)
            scale = patches.frame.scale.numpy().T
            gatherer.scatter(removed * scale, centres[part], sums[0])
            if uncertainty:
                gatherer.scatter(variance * scale**2, centres[part], sums[1])
        edge = window.margin - geometry.half
        return sums[:, edge:-edge, edge:-edge]


class TorchBackend:
    """The readable reference, which also runs on a GPU."""

    workers = 1

    def __init__(self, prior: Prior, device: torch.device, tile_side: int = 272) -> None:
        self.prior, self.device, self.tile_side = prior, device, tile_side
        self._network = copy.deepcopy(prior.network)

    @torch.no_grad()
    def sum_patches(self, window: Window, uncertainty: bool) -> NDArray[np.float32]:
        geometry, network = self.prior.geometry, self._network.to(self.device)
        pixels = torch.from_numpy(window.pixels).to(self.device)
        centres = torch.from_numpy(window.centres()).to(self.device)
        steps = matching.find_neighbours(window, geometry, self.device)
        noisy, around = context.gather(pixels, centres, steps, window.noise, geometry)
        mean, factor = network(describe(around))
        noise, scale = around.frame.noise_variance(mean), around.frame.scale
        removed, variance = posterior.posterior(noisy, mean, factor, noise)
        terms = torch.stack([removed * scale, variance * scale**2][: 1 + uncertainty])
        height, width = (size + geometry.patch - 1 for size in window.tile_shape)
        sums = torch.nn.functional.fold(terms.mT, (height, width), geometry.patch)
        return sums[:, 0].cpu().numpy()
