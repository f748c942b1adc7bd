"""The training loss: how unlikely a network finds the noisy patches."""

from typing import Any

import torch
from torch import Tensor

from napari_nlbayes.denoising.patches.context import PatchNormalisation
from napari_nlbayes.denoising.priors.compact.compiled_context import Patches
from napari_nlbayes.denoising.priors.compact.compiled_posterior import by_column, loss_and_gradient
from napari_nlbayes.denoising.priors.compact.network import CompactNetwork
from napari_nlbayes.denoising.priors.posterior import negative_log_likelihood


def mean_loss(network: CompactNetwork, patches: Patches) -> Tensor:
    """Return the negative log-likelihood a pixel, on the network's device.

    The loss of pure noise at the ring's brightness is subtracted. That changes no gradient,
    and makes the losses of bright and dim patches comparable.
    """
    device = network.head_bias.device
    normalisation = PatchNormalisation(
        *(column.to(device) for column in vars(patches.normalisation).values())
    )
    noisy = patches.noisy.to(device)
    mean, factor = network(patches.features.to(device))
    # No gradient flows through the variance: skewed photon noise would bias the mean by it.
    noise = normalisation.noise_variance(mean.detach())
    if device.type == "cpu":
        total = _CompiledLoss.apply(noisy - mean, factor, noise)  # type: ignore[no-untyped-call]
    else:
        total = negative_log_likelihood(noisy, mean, factor, noise).sum()
    loss: Tensor = total / noisy.numel() - normalisation.loss_of_noise().mean()
    return loss


class _CompiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deviation: Tensor, factor: Tensor, noise: Tensor) -> Tensor:
        losses, *gradients = loss_and_gradient(*map(by_column, (deviation, factor, noise)))
        ctx.gradients = [torch.from_numpy(gradient).T for gradient in gradients]
        return torch.from_numpy(losses).sum()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, Tensor, None]:
        by_deviation, by_factor = ctx.gradients
        return by_deviation * outer[0], by_factor * outer[0], None
