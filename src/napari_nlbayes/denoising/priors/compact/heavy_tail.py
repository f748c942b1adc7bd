"""Keeping what the context could not foresee, such as a spot smaller than the patch.

Under one Gaussian, a patch that contradicts its context is all taken for noise. So the
network's Gaussian is mixed with two rare, broad ones of the same mean, whose covariance is
smooth, as anything seen through a lens is. The patch's likelihood weighs the three.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from napari_nlbayes.denoising.patches.context import PatchNormalisation
from napari_nlbayes.denoising.patches.geometry import Geometry

_PRIOR_ODDS = 0.02
# In multiples of the noise variance.
_VARIANCES = (4.0, 40.0)
# That of a Gaussian spot with σ of about 1.1 pixels.
_SQUARED_CORRELATION_LENGTH = 5.0


@dataclass(frozen=True)
class PatchPosterior:
    """The posterior under the network's Gaussian. Patches are rows, in their own units."""

    noisy: Tensor
    mean: Tensor
    noise: Tensor
    residual: Tensor
    variance: Tensor | None
    half_log_determinant: Tensor


class HeavyTailMixture:
    def __init__(self, geometry: Geometry) -> None:
        distances = torch.from_numpy(geometry.squared_distances()).double()
        spectrum, basis = torch.linalg.eigh(torch.exp(-distances / _SQUARED_CORRELATION_LENGTH))
        self._basis: Tensor = basis.float()
        # In that basis each broad Gaussian removes a fixed share of every coefficient.
        self._shares: Tensor = 1 / (1 + torch.tensor(_VARIANCES)[:, None] * spectrum.float())

    def mix(
        self, posterior: PatchPosterior, normalisation: PatchNormalisation, is_even: bool = True
    ) -> list[Tensor]:
        """Return the mixture's residual and, if solved for, its square and its variance.

        All have one patch per column, and are in normalised units. `is_even` says that no pixel
        is noisier than its brightness makes it.
        """
        excess_residual = None
        if not is_even:
            posterior, excess_residual = _evened(posterior, normalisation)
        basis, shares = (
            tensor.to(posterior.noisy.device) for tensor in (self._basis, self._shares)
        )
        deviation, noise, residual = (
            (posterior.noisy - posterior.mean).T,
            posterior.noise.T,
            posterior.residual.T,
        )
        # A patch brighter than predicted is noisier too. Without this, lone photons in the dark
        # would count as spots.
        observed = normalisation.noise_variance(posterior.noisy.mean(1, keepdim=True)).T
        excess = (observed / noise.mean(0)).clamp(min=1)
        sd = (noise * excess).sqrt()
        coefficients = basis.T @ (deviation / sd)

        misfit = (residual * deviation / noise).sum(0) / excess
        expected = -posterior.half_log_determinant - misfit / 2
        broad = (shares.log().sum(1, keepdim=True) - shares @ coefficients.square()) / 2
        broad = broad - noise.log().sum(0) / 2
        weights = torch.cat([expected, broad + torch.tensor(_PRIOR_ODDS).log()]).softmax(0)

        mixed = weights[0] * residual + sd * (basis @ (coefficients * (shares.T @ weights[1:])))
        scale = normalisation.scale.T
        total = (mixed if excess_residual is None else mixed + excess_residual.T) * scale
        if posterior.variance is None:
            return [total]
        variance = weights[0] * (posterior.variance.T + (residual - mixed).square())
        for weight, share in zip(weights[1:], shares[:, :, None], strict=True):
            disagreement = sd * (basis @ (coefficients * share)) - mixed
            variance += weight * (sd.square() * (basis.square() @ (1 - share)) + disagreement**2)
        return [total, total**2, variance * scale**2]


def _evened(
    posterior: PatchPosterior, normalisation: PatchNormalisation
) -> tuple[PatchPosterior, Tensor]:
    """Return the patches that give the same estimate under even noise, and what that took off."""
    noise = normalisation.noise_variance(posterior.mean)
    kept = noise / posterior.noise
    taken = posterior.residual * (1 - kept)
    evened = PatchPosterior(
        posterior.noisy - taken,
        posterior.mean,
        noise,
        posterior.residual - taken,
        posterior.variance,
        posterior.half_log_determinant + kept.log().sum(1) / 2,
    )
    return evened, taken
