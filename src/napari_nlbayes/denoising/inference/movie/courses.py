"""Removing noise from time courses, without rounding off their steps and spikes.

A course is split into Haar wavelets at every position. The coefficients of each scale are taken to
come from a mixture of zero-mean Gaussians, whose weights are fitted to that course and scale, and
each is replaced by its posterior mean. A smooth course loses most of its noise, and a jump that
stands out of the noise stays as it is (Xing, Carbonetto and Stephens, JMLR 22, 2021).
"""

import torch
from torch import Tensor

# The variances of the mixture's parts, noise included, in units of the noise variance.
_VARIANCES = 1 + torch.tensor([0, 0.25, 1, 4, 16, 64, 256, 4096])
# The fit starts from weights that halve from each part to the next, and no weight falls to zero.
_FIRST_WEIGHTS, _MIN_WEIGHT, _ITERATIONS = 0.5 ** torch.arange(len(_VARIANCES)), 1e-3, 8
# The longest wavelet spans 32 frames.
_MAX_SCALES = 5


def denoise_courses(courses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the estimate and its variance. `courses` is (courses, frames), with noise of SD 1."""
    frames = courses.shape[1]
    scales = max(min(_MAX_SCALES, frames.bit_length() - 2), 0)
    reach = 2**scales
    mirrored = courses[:, :reach].flip(1), courses, courses[:, -reach:].flip(1)
    smooth, details = torch.cat(mirrored, 1), []
    variance = torch.full_like(smooth, 1 / reach)
    for step in (2**scale for scale in range(scales)):
        later = smooth.roll(-step, 1)
        smooth, detail = (smooth + later) / 2, (smooth - later) / 2
        kept = _share_of_signal(detail**2 * (2 * step), slice(reach - step, -reach - step))
        details.append((step, detail * kept))
        variance += kept.roll(step - 1, 1) / (2 * step)
    for step, detail in reversed(details):
        smooth = (smooth + detail + (smooth - detail).roll(step, 1)) / 2
    return smooth[:, reach:-reach], variance[:, reach:-reach]


def _share_of_signal(squares: Tensor, fitted: slice) -> Tensor:
    """Fit the mixture to the `fitted` coefficients of each row, by expectation maximisation."""
    variances = _VARIANCES[:, None]
    likelihoods = (-0.5 * (squares[:, None] / variances + variances.log())).softmax(1)
    sample, weights = likelihoods[..., fitted], _FIRST_WEIGHTS.expand(len(squares), 1, -1)
    for _ in range(_ITERATIONS):
        weights = weights * (sample / (weights @ sample)).mean(2)[:, None] + _MIN_WEIGHT
    return ((weights * (1 - 1 / _VARIANCES)) @ likelihoods / (weights @ likelihoods))[:, 0]
