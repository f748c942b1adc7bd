"""The paper's loss and optimiser, one batch of crops at a time."""

import copy
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from napari_nlbayes.denoising.priors.paper.model import PaperModel
from napari_nlbayes.denoising.priors.paper.network import CROP, PaperNetwork
from napari_nlbayes.denoising.priors.posterior import negative_log_likelihood
from napari_nlbayes.denoising.training.crops import CROPS_PER_BATCH, CropBatch, Crops

EPOCHS = 100
_FIRST_RATE, _EPOCHS_PER_HALVING = 3e-4, 40
_NOISE_REWARD = 0.1
_VALIDATION_BATCHES = 3
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


def scheduled_steps(pixels: int) -> int:
    """Return the steps of the whole schedule. An epoch draws as many pixels as there are."""
    return EPOCHS * math.ceil(pixels / (CROPS_PER_BATCH * CROP**2))


def learning_rate(step: int, steps: int) -> float:
    """Return the rate for a step counted from 0, in a schedule of 100 epochs over `steps`."""
    return float(_FIRST_RATE / 2 ** (EPOCHS * step // steps // _EPOCHS_PER_HALVING))


def losses(network: PaperNetwork, batch: CropBatch) -> tuple[Tensor, Tensor]:
    """Return the paper's loss per patch, and the part to report, on the compact network's scale."""
    prior = network(batch.crops)
    likelihood = negative_log_likelihood(prior.noisy, prior.mean, prior.factor, prior.noise)
    weights = torch.from_numpy(batch.counted / max(batch.counted.sum(), 1)).to(likelihood)
    reported = likelihood.detach() / prior.noisy.shape[1] - prior.normalisation.loss_of_noise()
    reward = _NOISE_REWARD * (prior.sigma + prior.beta)[:, 0]
    return weights @ (likelihood - reward), weights @ reported


class PaperTrainer:
    """Each step has its own random stream, so a resumed run repeats an unbroken one."""

    def __init__(self, network: PaperNetwork, crops: Crops, steps: int, seed: int) -> None:
        self._network, self._crops = network.requires_grad_(), crops
        self._steps, self._seed, self.taken = steps, seed, 0
        self._optimiser = torch.optim.Adam(network.parameters(), _FIRST_RATE)

    def step(self) -> float:
        batch = self._crops.draw(np.random.default_rng([self._seed, 1, self.taken]))
        self._optimiser.param_groups[0]["lr"] = learning_rate(self.taken, self._steps)
        self._optimiser.zero_grad()
        loss, reported = losses(self._network.train(), batch)
        torch.autograd.backward(loss)
        self._optimiser.step()
        self.taken += 1
        return reported.item()

    @torch.no_grad()
    def validation_loss(self) -> float:
        rng = np.random.default_rng([self._seed, 2])
        batches = (self._crops.draw_validation(rng) for _ in range(_VALIDATION_BATCHES))
        return float(np.mean([losses(self._network.eval(), batch)[1].item() for batch in batches]))

    def snapshot(self) -> PaperModel:
        network = copy.deepcopy(self._network).cpu().eval().requires_grad_(False)
        network.zero_grad()
        return PaperModel(network)

    def state(self) -> dict[str, Tensor]:
        """Return all that the next step depends on."""
        moments = {
            f"{moment}.{number}": own[moment]
            for number, own in self._optimiser.state_dict()["state"].items()
            for moment in _MOMENTS
        }
        return {**self._network.state_dict(), **moments, "taken": torch.tensor(self.taken)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._network.load_state_dict({name: state[name] for name in self._network.state_dict()})
        whole = self._optimiser.state_dict()
        whole["state"] = {
            number: {moment: state[f"{moment}.{number}"] for moment in _MOMENTS}
            for number in whole["param_groups"][0]["params"]
            if f"step.{number}" in state
        }
        self._optimiser.load_state_dict(whole)
        self.taken = int(state["taken"])
