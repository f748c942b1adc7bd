"""One network being fitted to a training set, a batch at a time."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from napari_nlbayes.denoising.devices import CPU
from napari_nlbayes.denoising.loss import mean_loss
from napari_nlbayes.denoising.network import CompactNetwork
from napari_nlbayes.denoising.optimiser import Optimiser
from napari_nlbayes.denoising.threads import core_count, single_core_pool
from napari_nlbayes.denoising.training_set import TrainingSet

BATCH = 1024
# Fixed, so that the number of cores does not change the result.
_CPU_SHARDS = 4
_VALIDATION_BATCHES = 8


class Learner:
    """Splits each batch, and then each update, among the cores.

    Attributes
    ----------
    average
        The network with its weights averaged over the latest steps.
    """

    def __init__(
        self,
        network: CompactNetwork,
        patches: TrainingSet,
        steps: int,
        pace: float,
        rng: np.random.Generator,
    ) -> None:
        self._network, self._patches = network.requires_grad_(), patches
        self.average = copy.deepcopy(network).requires_grad_(False)
        pairs = zip(network.parameters(), self.average.parameters(), strict=True)
        self._optimisers = [Optimiser(parameter, mean, steps, pace) for parameter, mean in pairs]
        shards = _CPU_SHARDS if network.head_bias.device == CPU else 1
        self._rngs = rng.spawn(shards)
        self._held_out = [patches.draw_validation(BATCH, rng) for _ in range(_VALIDATION_BATCHES)]
        self._pool = single_core_pool(min(core_count(), shards))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def step(self) -> float:
        """Learn from one batch and return its loss."""
        losses, gradients = zip(*self._pool.map(self._differentiate, self._rngs), strict=True)
        loss = float(np.mean(losses))
        if not math.isfinite(loss):
            raise ValueError("Training diverged; check the images for extreme pixel values.")
        list(self._pool.map(Optimiser.step, self._optimisers, zip(*gradients, strict=True)))
        return loss

    def validation_loss(self) -> float:
        losses = self._pool.map(lambda held: mean_loss(self.average, held).item(), self._held_out)
        return float(np.mean(list(losses)))

    def _differentiate(self, rng: np.random.Generator) -> tuple[float, tuple[Tensor, ...]]:
        loss = mean_loss(self._network, self._patches.draw(BATCH // len(self._rngs), rng))
        return loss.item(), torch.autograd.grad(loss, list(self._network.parameters()))
