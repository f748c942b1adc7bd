"""The DnCNN that the prior network and the noise network are made of."""

from functools import cache

import torch
from torch import Tensor, nn

LEAK = 0.1
# The deep path starts faint beside the skip connection, so early training is that of a shallow net.
_FIRST_DEEP_GAIN = 0.3


class DnCNN(nn.Module):
    """Convolutions with batch normalisation and a skip, then two tails that pool each patch.

    The input is a mosaic of patches: (images, rows, columns, channels, patch pixels). Each
    tail gives (patches, outputs).
    """

    def __init__(
        self,
        channels: int,
        layers: int,
        features: int,
        outputs: tuple[int, ...],
        patch: int,
        confined: bool,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self._patch, self._confined = patch, confined
        # Inside a patch of one pixel, the outer taps would meet nothing but padding.
        taps = 1 if confined and patch == 1 else 3
        self.kernels = nn.ParameterList(
            random_kernel(features if n else channels, features, taps, generator)
            for n in range(layers)
        )
        self.bias = nn.Parameter(torch.zeros(features))
        norms = [nn.BatchNorm1d(features) for _ in range(layers - 1)]
        nn.init.constant_(norms[-1].weight, _FIRST_DEEP_GAIN)
        self.norms = nn.ModuleList(norms)
        # After pooling, a 1×1 convolution is a linear layer.
        self.tail_weights = nn.ParameterList(torch.zeros(count, features) for count in outputs)
        self.tail_biases = nn.ParameterList(torch.zeros(count) for count in outputs)

    def forward(self, mosaic: Tensor) -> list[Tensor]:
        convolve = _convolve_within if self._confined else _convolve_across
        first, *rest = self.kernels.parameters()
        hidden = skip = convolve(self._arrange(mosaic), first) + self.bias
        hidden = nn.functional.leaky_relu(hidden, LEAK)
        for kernel, norm in zip(rest, self.norms, strict=True):
            normalised = norm(convolve(hidden, kernel).flatten(0, -2))
            hidden = nn.functional.leaky_relu_(normalised, LEAK).view(skip.shape)
        pooled = self._pool(hidden + skip)
        tails = zip(self.tail_weights, self.tail_biases, strict=True)
        return [nn.functional.linear(pooled, weight, bias) for weight, bias in tails]

    def _arrange(self, mosaic: Tensor) -> Tensor:
        """Lay out as (patch pixels, patches, channels), or as (images, height, width, channels)."""
        if self._confined:
            return mosaic.flatten(0, 2).permute(2, 0, 1)
        squares = torch.unflatten(mosaic, -1, (self._patch, self._patch))
        return squares.permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)

    def _pool(self, hidden: Tensor) -> Tensor:
        if self._confined:
            return hidden.mean(0)
        pooled = nn.functional.avg_pool2d(hidden.permute(0, 3, 1, 2), self._patch)
        return pooled.permute(0, 2, 3, 1).flatten(0, 2)


def random_kernel(channels: int, features: int, taps: int, generator: torch.Generator) -> Tensor:
    """Draw weights with the SD that torch's own convolutions start from."""
    sd: float = (3 * channels * taps**2) ** -0.5
    return torch.randn(features, channels, taps, taps, generator=generator) * sd


def _convolve_across(images: Tensor, kernel: Tensor) -> Tensor:
    return nn.functional.conv2d(images.permute(0, 3, 1, 2), kernel, padding=1).permute(0, 2, 3, 1)


def _convolve_within(patches: Tensor, kernel: Tensor) -> Tensor:
    """Convolve each patch on its own, padded with zeros, by the Toom-Cook method.

    A 5×5 patch then takes 49 products of a matrix of weights, where sliding it takes 225.
    """
    (pixels, count, channels), (features, _, taps, _) = patches.shape, kernel.shape
    from_patch, from_taps, back = (
        matrix.to(patches.device) for matrix in _toom_cook(round(pixels**0.5), taps)
    )
    values = (from_patch @ patches.reshape(pixels, -1)).view(-1, count, channels)
    weights = (from_taps @ kernel.view(features * channels, -1).T).view(-1, features, channels)
    return (back @ torch.bmm(values, weights.mT).flatten(1)).view(pixels, count, features)


@cache
@torch.inference_mode(False)
def _toom_cook(side: int, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices that evaluate a patch and a kernel as polynomials, and interpolate."""
    points = side + taps - 1
    # Points spread evenly over the projective line keep the rounding errors small.
    angles = torch.arange(points, dtype=torch.float64)[:, None] * torch.pi / points

    def evaluate(terms: int) -> Tensor:
        powers = torch.arange(terms)
        return angles.cos() ** (terms - 1 - powers) * angles.sin() ** powers

    back = torch.linalg.inv(evaluate(points))[taps // 2 :][:side].contiguous()
    from_patch, from_taps, back = (
        torch.kron(matrix, matrix).float()
        for matrix in (evaluate(side), evaluate(taps).flip(1), back)
    )
    return from_patch, from_taps, back
