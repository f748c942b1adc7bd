"""The compact prior network: from a patch's context to a Gaussian over the clean patch."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn

from napari_nlbayes.denoising.patches.context import Context, Frame, Lent
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.texture import TRAITS
from napari_nlbayes.denoising.priors.model import Architecture

# Outputs are a fraction of the ring's spread, so they take smaller steps than hidden units.
_HEAD_SCALE = 0.2
LENDERS_SHOWN = 2
# Rings that differ by noise alone have a mismatch of 1, give or take this much.
CHANCE_MISMATCH = 1.15
DISTRUST = 4.0


def feature_count(geometry: Geometry, with_lenders: bool) -> int:
    ring, patch = len(geometry.ring_offsets()), geometry.patch**2
    lent = ring + patch + LENDERS_SHOWN * (len(geometry.surround_offsets()) + 1) + 4
    own = ring + 2 + patch * bool(geometry.neighbours) + TRAITS * geometry.surroundings
    return own + lent * with_lenders


def describe(context: Context) -> Tensor:
    """Return the network's input, one row a patch, scaled to be of order one.

    It holds the ring, its contrast against the noise, how few photons it has, the mean of
    the neighbours, the traits of the surroundings, and what adjacent planes lend.
    """
    pooled = [2 * context.neighbours.mean(dim=1)] if context.neighbours.shape[1] else []
    lent = _describe_lent(context.lent, context) if context.lent else []
    frame = describe_frame(context.frame)
    return torch.cat([context.ring, frame, *pooled, context.traits, *lent], dim=1)


def describe_frame(frame: Frame) -> Tensor:
    """Return two columns: each patch's contrast against the noise, and how few photons it has."""
    sd = (frame.slope * frame.level.clamp(min=0) + frame.dark).sqrt()
    contrast = 2 * (frame.scale / sd).log() - 1
    return torch.cat([contrast, 4 * frame.slope / (frame.slope + sd) - 1], dim=1)


def _describe_lent(lent: Lent, context: Context) -> list[Tensor]:
    """Give the planes' mean, weighted by how well their rings match, and the first two apart.

    Apart, they tell a spot that lasts from one that is in a single frame. A plane fades out
    where it differs by more than the ring's own contrast, as an unrelated one does.
    """
    count = len(lent.ring)
    noise = 2 * context.frame.noise_variance(lent.ring.mean(2, keepdim=True) / 2)
    mismatch = (lent.ring - context.ring).var(2, correction=0, keepdim=True) / noise
    excess = (mismatch - CHANCE_MISMATCH).clamp(min=0)
    weights, fade = 1 / (1 + DISTRUST * excess), 1 / (1 + 2 * excess * noise)
    total = weights.sum(0)
    pooled = [(part * weights * fade).sum(0) / total for part in (lent.ring, lent.patch)]
    shown = [
        torch.cat([(lent.surround * fade)[n % count], (mismatch[n % count] + 0.1).log()], 1)
        * (n < count)
        for n in range(LENDERS_SHOWN)
    ]
    flags = total.new_tensor([count / 2 - 1, count > 1, lent.encloses]).expand(len(total), -1)
    return [*pooled, *shown, total / 2 - 1, flags]


class CompactNetwork(nn.Module):
    """A residual perceptron. Untrained, it expects a smooth patch at the level of the ring."""

    def __init__(self, geometry: Geometry, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self._pixels = geometry.patch**2
        generator = torch.Generator().manual_seed(seed)
        widths = (feature_count(geometry, False), *architecture.widths)
        self.weights = nn.ParameterList(
            torch.randn(outputs, inputs, generator=generator) * 0.7 / inputs**0.5
            for inputs, outputs in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths[1:])
        start = torch.cat([torch.zeros(self._pixels), smooth_factor(geometry)])
        self.head_weight = nn.Parameter(torch.zeros(len(start), widths[-1]))
        self.head_bias = nn.Parameter(start / _HEAD_SCALE)

    def widened(self, geometry: Geometry) -> "CompactNetwork":
        """Return a copy that also takes adjacent planes, and as yet ignores them."""
        wide = copy.deepcopy(self)
        extra = feature_count(geometry, True) - feature_count(geometry, False)
        wide.weights[0] = nn.Parameter(nn.functional.pad(self.weights[0].detach(), (0, extra)))
        return wide

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each patch's mean, and the lower triangle of its Cholesky factor row by row.

        The factor's diagonal may have either sign: the covariance ``L Lᵀ`` is valid anyway.
        """
        hidden = features.to(self.head_weight.dtype)
        # Indexing the lists instead would hold the interpreter for a tenth of the time.
        layers = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        for layer, (weight, bias) in enumerate(layers):
            update = nn.functional.linear(hidden, weight, bias).relu_()
            hidden = hidden + update if layer and update.shape == hidden.shape else update
        # Computed transposed, because the compiled solver wants the patch index innermost.
        output = torch.addmm(
            self.head_bias[:, None], self.head_weight, hidden.T, beta=_HEAD_SCALE, alpha=_HEAD_SCALE
        )
        mean, factor = torch.split(output.float(), [self._pixels, len(output) - self._pixels])
        return mean.T, factor.T


def smooth_factor(geometry: Geometry) -> Tensor:
    """Return the packed Cholesky factor that an untrained network gives every patch."""
    distances = torch.from_numpy(geometry.squared_distances()).float()
    covariance = 0.1 * torch.exp(-distances / 8) + 0.003 * torch.eye(len(distances))
    rows, columns = torch.tril_indices(*distances.shape)
    factor: Tensor = torch.linalg.cholesky(covariance)[rows, columns]
    return factor
