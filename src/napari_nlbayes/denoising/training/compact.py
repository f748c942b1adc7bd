"""A compact network being fitted to a training set, a batch at a time."""

import copy

import numpy as np
import torch
from torch import Tensor

from napari_nlbayes.denoising.hardware import CPU
from napari_nlbayes.denoising.priors.compact.loss import mean_loss
from napari_nlbayes.denoising.priors.compact.network import CompactNetwork
from napari_nlbayes.denoising.priors.compact.patch_set import TrainingSet
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.threads import core_count, single_core_pool
from napari_nlbayes.denoising.training.loop import Course
from napari_nlbayes.denoising.training.optimiser import Optimiser

_BATCH = 1024
# Fixed, so that the number of cores does not change the result.
_CPU_SHARDS = 4
_VALIDATION_BATCHES = 8
_FEWEST_STEPS, _MOST_STEPS = 300, 3000
# Beyond this many visits to each patch, the network starts to learn the noise by heart.
_EPOCHS = 6
_FINE_TUNING_PACE = 0.3


def compact_course(patches: TrainingSet, steps: int | None) -> Course:
    """Plan a training that is, by default, as long as the amount of data supports."""
    planned = steps or min(max(_EPOCHS * patches.size // _BATCH, _FEWEST_STEPS), _MOST_STEPS)

    def make_learner(prior: Prior, device: torch.device, before: int) -> CompactLearner:
        network = prior.network
        assert isinstance(network, CompactNetwork)
        if patches.has_lenders:
            network = prior.stack_network or network.widened(prior.geometry)
        pace = _FINE_TUNING_PACE if prior.provenance["started_from"] else 1.0
        rng = np.random.default_rng([prior.provenance["seed"], 1 + before])
        return CompactLearner(copy.deepcopy(network).to(device), patches, planned, pace, rng)

    return Course(make_learner, patches.size, planned, patches.has_lenders)


class CompactLearner:
    """Splits each batch, and then each update, among the cores.

    What is validated and kept is the network with its weights averaged over the latest steps.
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
        self._average = copy.deepcopy(network).requires_grad_(False)
        pairs = zip(network.parameters(), self._average.parameters(), strict=True)
        self._optimisers = [Optimiser(parameter, mean, steps, pace) for parameter, mean in pairs]
        self.taken = 0
        shards = _CPU_SHARDS if network.head_bias.device == CPU else 1
        self._rngs = rng.spawn(shards)
        self._held_out = [patches.draw_validation(_BATCH, rng) for _ in range(_VALIDATION_BATCHES)]
        self._pool = single_core_pool(min(core_count(), shards))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def step(self) -> float:
        """Learn from one batch and return its loss."""
        losses, gradients = zip(*self._pool.map(self._differentiate, self._rngs), strict=True)
        list(self._pool.map(Optimiser.step, self._optimisers, zip(*gradients, strict=True)))
        self.taken += 1
        return float(np.mean(losses))

    def validation_loss(self) -> float:
        losses = self._pool.map(lambda held: mean_loss(self._average, held).item(), self._held_out)
        return float(np.mean(list(losses)))

    def snapshot(self) -> CompactNetwork:
        return copy.deepcopy(self._average).cpu()

    def _differentiate(self, rng: np.random.Generator) -> tuple[float, tuple[Tensor, ...]]:
        loss = mean_loss(self._network, self._patches.draw(_BATCH // len(self._rngs), rng))
        return loss.item(), torch.autograd.grad(loss, list(self._network.parameters()))
