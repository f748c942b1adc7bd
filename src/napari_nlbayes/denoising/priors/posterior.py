"""The likelihood and the posterior of a patch under a Gaussian prior, in plain torch.

With prior mean ``m``, prior covariance ``L Lᵀ`` and diagonal noise covariance ``Σ``, a noisy
patch ``y`` follows ``N(m, Cy)`` with ``Cy = L Lᵀ + Σ``.
`compact.compiled_posterior` does the same faster on the CPU.
"""

import torch
from torch import Tensor

# Keeps Cy positive definite in float32 where contrast dwarfs the noise.
JITTER = 1e-4


def negative_log_likelihood(noisy: Tensor, mean: Tensor, factor: Tensor, noise: Tensor) -> Tensor:
    """Return ``½ (y − m)ᵀ Cy⁻¹ (y − m) + ½ log |Cy|`` for each patch.

    `noisy`, `mean` and the variances `noise` are (patches, pixels). `factor` is (patches,
    entries), the lower triangle of ``L`` row by row.
    """
    root = _marginal_root(factor, noise)
    whitened = torch.linalg.solve_triangular(root, (noisy - mean)[..., None], upper=False)
    loss: Tensor = whitened.square().sum((1, 2)) / 2 + _half_log_determinant(root)
    return loss


def posterior(
    noisy: Tensor, mean: Tensor, factor: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the noise that the MAP estimate removes, the posterior variances and ``½ log |Cy|``.

    The first two are ``Σ Cy⁻¹ (y − m)`` and the diagonal of ``Σ − Σ Cy⁻¹ Σ``.
    """
    root = _marginal_root(factor, noise)
    identity = torch.eye(root.shape[1], dtype=root.dtype, device=root.device).expand_as(root)
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    whitened = (inverse * (noisy - mean)[:, None, :]).sum(2)
    residual = noise * (inverse * whitened[:, :, None]).sum(1)
    return residual, noise - noise**2 * inverse.square().sum(1), _half_log_determinant(root)


def _half_log_determinant(root: Tensor) -> Tensor:
    return root.diagonal(dim1=1, dim2=2).log().sum(1)


def _marginal_root(factor: Tensor, noise: Tensor) -> Tensor:
    patches, pixels = noise.shape
    rows, columns = torch.tril_indices(pixels, pixels).to(factor.device)
    lower = factor.new_zeros(patches, pixels, pixels)
    lower[:, rows, columns] = factor
    root: Tensor = torch.linalg.cholesky(lower @ lower.mT + torch.diag_embed(noise + JITTER))
    return root
