"""What each of the paper's priors says of a set of patches."""

from dataclasses import dataclass, replace

from torch import Tensor

from napari_nlbayes.denoising.patches.context import PatchNormalisation


@dataclass(frozen=True)
class PatchPrior:
    """Noisy patches with their Gaussian priors and their noise, as `posterior` takes them.

    Attributes
    ----------
    centres, normalisation
        Each patch's flat position in its window, and its units.
    sigma, beta
        Columns, in normalised units: the noise variance is ``β² m + σ²``.
    """

    centres: Tensor
    normalisation: PatchNormalisation
    noisy: Tensor
    mean: Tensor
    factor: Tensor
    sigma: Tensor
    beta: Tensor

    @property
    def noise(self) -> Tensor:
        return replace(self.normalisation, slope=self.beta**2, dark=self.sigma**2).noise_variance(
            self.mean
        )
