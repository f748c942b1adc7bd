"""Dense denoising with the paper's priors: its Eq. 6 for every patch, on any device."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from napari_nlbayes.denoising.hardware import CPU
from napari_nlbayes.denoising.noise.channels import evenly_spaced
from napari_nlbayes.denoising.patches.geometry import flatten
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors.paper.classical import ClassicalPrior
from napari_nlbayes.denoising.priors.paper.network import CROP, PaperNetwork
from napari_nlbayes.denoising.priors.posterior import posterior
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.threads import core_count

_WINDOWS_FOR_SIGMA = 16


class PaperBackend:
    def __init__(self, prior: Prior, device: torch.device) -> None:
        model = copy.deepcopy(prior.network)
        assert isinstance(model, PaperNetwork | ClassicalPrior)
        self.prior, self.device, self._model = prior, device, model.eval()
        self.tile_side = model.tile_side
        self.workers = core_count() if device == CPU else 1

    @torch.no_grad()
    def solver(self, plane: NoisyPlane) -> Callable[[Window, bool], NDArray[np.float32]]:
        self._model.to(self.device)
        tiles = evenly_spaced(plane.tiles(CROP), _WINDOWS_FOR_SIGMA)
        return partial(self._sum_patches, self._model.dark_level(list(map(plane.window, tiles))))

    @torch.inference_mode()
    def _sum_patches(
        self, dark_level: float, window: Window, uncertainty: bool
    ) -> NDArray[np.float32]:
        geometry, (height, width) = self.prior.geometry, window.pixels.shape
        offsets = torch.from_numpy(flatten(geometry.patch_offsets(), width)).to(self.device)
        sums = torch.zeros(1 + 2 * uncertainty, height * width, device=self.device)
        for belief in self._model.beliefs(window, dark_level):
            removed, variance, _ = posterior(belief.noisy, belief.mean, belief.factor, belief.noise)
            removed, variance = removed * belief.frame.scale, variance * belief.frame.scale**2
            terms = torch.stack([removed, removed**2, variance][: len(sums)])
            sums.index_add_(1, (belief.centres[:, None] + offsets).flatten(), terms.flatten(1))
        edge = window.margin - geometry.half
        return sums.view(-1, height, width)[:, edge:-edge, edge:-edge].cpu().numpy()
