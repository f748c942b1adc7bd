"""The N3 block (Plötz and Roth, 2018): nearest neighbours in a learned embedding."""

from dataclasses import dataclass

import torch
from scipy.ndimage import minimum_filter
from torch import Tensor, nn

from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors.paper.dncnn import LEAK, random_kernel
from napari_nlbayes.denoising.priors.paper.search import nearest

_LAYERS = 3
# The embedding of a pixel sees 3 pixels each way, so blind matching looks this far past a patch.
RING = 2 * _LAYERS + 1
_DIRECTIONS = [(down, along) for down in (-1, 0, 1) for along in (-1, 0, 1) if down or along]
# The gradient is shared among this many candidates for each pick; the rest have next to no weight.
_RUNNERS_UP = 3
_TEMPERATURE = 0.2


@dataclass(frozen=True)
class Picks:
    """Candidates for each patch of a grid, and which of them are its neighbours.

    Attributes
    ----------
    steps
        (rows, columns, candidates): the flat step to each; 0 where none was left.
    choice
        (rows, columns, neighbours, candidates), with a single 1 for each neighbour. It is None
        outside training, where the candidates are the neighbours.
    """

    steps: Tensor
    choice: Tensor | None = None


class N3Block(nn.Module):
    """Picks k neighbours in turn, without replacement.

    A patch's descriptor is the embedding of its own pixels or, for blind matching, an eighth of
    the features from each of eight places around it, none of which can see into it.
    """

    def __init__(
        self, geometry: Geometry, features: int, blind: bool, generator: torch.Generator
    ) -> None:
        super().__init__()
        self._geometry, self._blind = geometry, blind
        self.kernels = nn.ParameterList(
            _near_a_blur(features if n else 1, features, generator) for n in range(_LAYERS)
        )
        # A bias in the last layer would cancel in every distance.
        self.biases = nn.ParameterList(torch.zeros(features) for _ in range(_LAYERS - 1))

    def forward(self, window: Window, grid: tuple[range, range]) -> Picks:
        """Pick the neighbours of the patches centred on these rows and columns of a window."""
        geometry, edge = self._geometry, self._geometry.extent
        descriptors = self._describe(window)
        side = 2 * (edge if self._blind else geometry.half) + 1
        whole = minimum_filter(window.measured, side)[edge:-edge, edge:-edge]
        allowed = torch.from_numpy(whole).to(descriptors.device)
        rows, columns = (range(axis.start - edge, axis.stop - edge, axis.step) for axis in grid)
        min_distance = geometry.nearest_candidate if self._blind else geometry.patch
        count = geometry.neighbours * (_RUNNERS_UP if self.training else 1)
        down, along = nearest(
            descriptors, allowed, (rows, columns), (min_distance, geometry.search_radius), count
        )
        steps = down * window.pixels.shape[1] + along
        if not self.training:
            return Picks(steps)
        row, column = (torch.tensor(axis, device=steps.device) for axis in (rows, columns))
        own = (row[:, None] * allowed.shape[1] + column)[..., None]
        at = torch.cat([own, own + down * allowed.shape[1] + along], dim=2)
        compared = descriptors.flatten(0, 1).index_select(0, at.flatten()).view(*at.shape, -1)
        distances = (compared[:, :, 1:] - compared[:, :, :1]).square().sum(3)
        return Picks(steps, pick_in_turn(distances, steps != 0, geometry.neighbours))

    def _describe(self, window: Window) -> Tensor:
        """Return (height, width, length) for the centres at least `extent` inside the window."""
        geometry, (*inner, last) = self._geometry, self.kernels.parameters()
        hidden = torch.from_numpy(window.noise.stabilise(window.pixels)).to(last)
        hidden = hidden[None, :, :, None].permute(0, 3, 1, 2)
        for kernel, bias in zip(inner, self.biases, strict=True):
            hidden = nn.functional.leaky_relu_(nn.functional.conv2d(hidden, kernel, bias), LEAK)
        embedding = nn.functional.conv2d(hidden, last)[0].permute(1, 2, 0)
        edge = geometry.extent - _LAYERS
        height, width = (size - 2 * edge for size in embedding.shape[:2])
        if self._blind:
            away = geometry.hole + _LAYERS + 1
            offsets = [(away * down, away * along) for down, along in _DIRECTIONS]
            parts = embedding.chunk(len(offsets), dim=2)
        else:
            offsets = geometry.patch_offsets().tolist()
            parts = (embedding,) * len(offsets)
        shifted = (
            part[edge + down : edge + down + height, edge + along : edge + along + width]
            for part, (down, along) in zip(parts, offsets, strict=True)
        )
        return torch.cat(list(shifted), dim=2)


def pick_in_turn(distances: Tensor, found: Tensor, count: int) -> Tensor:
    """Return `count` hard picks among candidates that are sorted by distance, one pick a row.

    Each is the likeliest of those not yet taken. Its gradient is that of their probabilities
    (the straight-through estimator), which is how the embedding learns.
    """
    # Against the candidates' mean distance, so that the temperature suits any brightness.
    scale = (distances * found).sum(-1, keepdim=True) / found.sum(-1, keepdim=True).clamp(min=1)
    logits = -distances / (_TEMPERATURE * scale + 1e-12)
    hard = torch.eye(count, distances.shape[-1], device=distances.device)
    taken = hard.cumsum(0) > hard
    soft = logits[..., None, :].masked_fill(taken | ~found[..., None, :], -1e30).softmax(-1)
    return hard + (soft - soft.detach())


def _near_a_blur(channels: int, features: int, generator: torch.Generator) -> Tensor:
    """Draw a first kernel. A wholly random one would begin by comparing little but noise."""
    taps = torch.tensor([0.25, 0.5, 0.25])
    blur = 2.5 * random_kernel(channels, features, 1, generator) * taps[:, None] * taps
    return blur + 0.3 * random_kernel(channels, features, 3, generator)
