"""Checking that adjacent planes help a plane, before they are used."""

import numpy as np
import torch

from napari_nlbayes.denoising.noise.channels import evenly_spaced
from napari_nlbayes.denoising.patches.compiled_matching import WIDEST_TILE, find_neighbours
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.priors.compact.loss import mean_loss
from napari_nlbayes.denoising.priors.compact.patch_set import TooFewPixelsError, TrainingSet
from napari_nlbayes.denoising.priors.prior import Prior

_TILES = 9
_FEWEST_PATCHES, _MOST_PATCHES, _PIXELS_A_PATCH = 512, 4096, 12
# In nats a pixel. A smaller lead is worth less than the non-local pass, which adjacent planes
# largely displace.
_LEAST_LEAD = 0.005


@torch.inference_mode()
def lenders_help(plane: NoisyPlane, prior: Prior) -> bool:
    """Compare how well the two networks predict a sample of the plane's noisy patches."""
    lent = [plane.window(t) for t in evenly_spaced(plane.tiles(WIDEST_TILE), _TILES)]
    steps = [find_neighbours(window, prior.geometry) for window in lent]
    count = min(max(plane.pixels.size // _PIXELS_A_PATCH, _FEWEST_PATCHES), _MOST_PATCHES)
    try:
        patches = TrainingSet(lent, steps, prior.geometry).draw(count, np.random.default_rng(0))
    except TooFewPixelsError:
        return False
    with_lenders = mean_loss(prior.network_for(lent[0]), patches)
    alone = mean_loss(prior.network_for(lent[0].alone()), patches.without_lenders(prior.geometry))
    return bool(with_lenders < alone - _LEAST_LEAD)
