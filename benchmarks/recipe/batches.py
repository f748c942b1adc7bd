"""Batches of examples, and the loss of a network on them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from napari_nlbayes.denoising.priors.convolutional.merging import places_of
from napari_nlbayes.denoising.priors.convolutional.network import Observation
from recipe.exposures import expose
from recipe.scenes import LAYOUTS

# As a share of the noise variance. Without it, the emptiest scenes would count for most.
_NEGLIGIBLE_ERROR = 0.02
_ERROR_BAR_WEIGHT = 0.1


@dataclass(frozen=True)
class Batch:
    seen: Observation
    truth: torch.Tensor
    emphasis: torch.Tensor
    truth_variance: torch.Tensor


def draw_batch(rng, scenes, pairs, count, side, is_stack, real_share):
    steps = LAYOUTS[rng.integers(len(LAYOUTS))] if is_stack else (0,)
    examples = []
    for _ in range(count):
        example = pairs.example(rng, side, len(steps)) if rng.random() < real_share else None
        if example is None:
            light = scenes.stack(rng, side, steps) if is_stack else scenes.plane(rng, side)
            example = expose(rng, light, steps)
        examples.append(example)

    def stacked(field, *shape):
        values = np.array([field(example) for example in examples], np.float32)
        return torch.from_numpy(values).view(count, -1, *shape)

    planes = stacked(lambda e: e.planes, side, side)
    seen = Observation(
        planes[:, :1],
        stacked(lambda e: e.noise.slope, 1, 1),
        stacked(lambda e: e.noise.dark, 1, 1),
        stacked(lambda e: e.excess_variance, side, side),
        planes[:, 1:] if is_stack else None,
        places_of([("T", step) for step in steps[1:]]).expand(count, -1, -1) if is_stack else None,
    )
    return Batch(
        seen,
        stacked(lambda e: e.truth, side, side),
        stacked(lambda e: e.emphasis, side, side),
        stacked(lambda e: e.truth_variance, 1, 1),
    )


def losses(network, batch, emphasis):
    """Return each example's log squared error, as PSNR has it, and its error bars' likelihood."""
    estimate = network(batch.seen)
    error = batch.seen.pixels - estimate.residual - batch.truth
    variance = batch.seen.variance(batch.truth)
    counted = batch.emphasis >= 0
    # Halfway between PSNR, to which only bright parts matter, and errors in units of the noise.
    cells = functional.avg_pool2d(variance, 8)
    scale = functional.interpolate(cells + cells.mean((2, 3), True), scale_factor=8.0) / 2
    weights = counted * (1 + emphasis * batch.emphasis)
    plain, emphasised = (
        (own * error.square() / scale).mean((1, 2, 3)) for own in (counted, weights)
    )
    # With the emphasis inside the logarithm, a scene would count for less the more spots it has.
    floored = plain + _NEGLIGIBLE_ERROR
    score = floored.log() + (emphasised - plain) / floored.detach()
    expected = (2 * estimate.log_sd).exp() + batch.truth_variance * variance
    surprise = error.detach().square() / expected
    # Beyond 4 SDs an error counts by its size, so that one miss does not upset a step.
    surprise = torch.where(surprise < 16, surprise, 8 * surprise.clamp(min=16).sqrt() - 16)
    likelihood = (weights * ((expected / variance).log() + surprise)).mean((1, 2, 3)) / 2
    return score, likelihood


def total_loss(network, batch, emphasis):
    errors, error_bars = losses(network, batch, emphasis)
    return (errors + _ERROR_BAR_WEIGHT * error_bars).sum()
