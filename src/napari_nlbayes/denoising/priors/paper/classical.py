"""Classical NL-Bayes (Lebrun, Buades and Morel, 2013) as the paper's Eq. 4 to 6 give it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from napari_nlbayes.denoising.patches.context import gather_at
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors.paper.patch_prior import PatchPrior
from napari_nlbayes.denoising.priors.paper.search import nearest

# Keeps the covariance positive definite, in units of the noise.
_MIN_VARIANCE = 1e-3


class ClassicalPrior(nn.Module):
    """The mean and covariance of the most similar noisy patches, minus the noise's covariance."""

    tile_side = 48

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self._geometry = geometry
        # With no weights, this is what follows the prior to a device.
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)

    def dark_level(self, windows: Sequence[Window]) -> float:
        return 0.0

    def patch_priors(self, window: Window, dark_level: float) -> Iterator[PatchPrior]:
        centres = torch.from_numpy(window.centres()).to(self.get_buffer("_anchor").device)
        noisy, context = gather_at(
            window, centres, self._match(window, centres.device), self._geometry
        )
        mean, normalisation = context.neighbours.mean(1), context.normalisation
        noise = normalisation.noise_variance(mean)
        whitened = (context.neighbours - mean[:, None]) / noise.sqrt()[:, None]
        # In double precision, as contrast can be thousands of times the noise.
        whitened = whitened.cpu().double()
        variances, axes = torch.linalg.eigh(whitened.mT @ whitened / (whitened.shape[1] - 1))
        clean = (axes * (variances - 1).clamp(min=_MIN_VARIANCE)[:, None]) @ axes.mT
        lower = torch.linalg.cholesky(clean).to(noise) * noise.sqrt()[..., None]
        rows, columns = torch.tril_indices(*lower.shape[1:])
        sigma, beta = normalisation.dark.sqrt(), normalisation.slope.sqrt()
        yield PatchPrior(centres, normalisation, noisy, mean, lower[:, rows, columns], sigma, beta)

    def _match(self, window: Window, device: torch.device) -> Tensor:
        geometry = self._geometry
        even = torch.from_numpy(window.noise.stabilise(window.pixels)).to(device)
        patches = even.unfold(0, geometry.patch, 1).unfold(1, geometry.patch, 1).flatten(2)
        anywhere = torch.ones(patches.shape[:2], dtype=torch.bool, device=device)
        first = window.margin - geometry.half
        rows, columns = (range(first, first + size) for size in window.tile_shape)
        down, along = nearest(
            patches, anywhere, (rows, columns), (1, geometry.search_radius), geometry.neighbours
        )
        return torch.flatten(down * window.pixels.shape[1] + along, 0, 1)
