"""Scaling the cosine coefficients of every overlapping 5×5 patch, and averaging the patches.

Patches are taken in cells of 2×2, which share their variances. The four patches of a cell lie
within the 3×3 cells around it, so each direction is one product of matrices.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn
from torch.nn import functional

PATCH = 5
COEFFICIENTS = PATCH**2
# Few enough for their coefficients to stay in the processor's cache.
_CELLS_AT_ONCE = 4096
_CELLS_AROUND = list(product(range(3), repeat=2))


class PatchTransform(nn.Module):
    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        cosines = dct(np.eye(PATCH), norm="ortho", axis=0)
        shifted = np.stack([np.pad(cosines, ((0, 0), (start, 1 - start))) for start in (0, 1)])
        by_cell = shifted.reshape(2, PATCH, 3, 2)
        # Rows: patch in the cell, then frequency. Columns: cell around, then pixel in that cell.
        basis = np.einsum("auiy,bvjx->abuvijyx", by_cell, by_cell).reshape(4 * COEFFICIENTS, 36)
        self.register_buffer("basis", torch.from_numpy(basis).float(), persistent=False)

    def forward(self, terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the sum of some filtered planes. Beyond its edge, a plane counts as zero.

        Each term is a plane and its patches' factors, which are (batch, coefficients, cells).
        """
        batch, _, height, width = terms[0][0].shape
        rows, columns = height // 2, width // 2
        cells = [
            functional.pixel_unshuffle(functional.pad(own, (2, 2, 2, 2)), 2) for own, _ in terms
        ]
        sums, basis = torch.zeros_like(cells[0]), self.basis.expand(batch, -1, -1)
        band = max(_CELLS_AT_ONCE // columns, 1) if sums.is_cpu else rows
        for top in range(0, rows, band):
            bottom = min(top + band, rows)
            boxes = [np.s_[..., top + y : bottom + y, x : x + columns] for y, x in _CELLS_AROUND]
            scaled = [
                torch.bmm(basis, torch.cat([own[box] for box in boxes], 1).flatten(2))
                .view(batch, 4, COEFFICIENTS, -1)
                .mul_(factors[:, None, :, top * columns : bottom * columns])
                for own, (_, factors) in zip(cells, terms, strict=True)
            ]
            patches = torch.bmm(basis.mT, reduce(Tensor.add_, scaled).flatten(1, 2))
            for box, part in zip(
                boxes, patches.view(batch, 9, 4, -1, columns).unbind(1), strict=True
            ):
                sums[box].add_(part)
        counts = torch.outer(*(_patches_holding(size, sums.device) for size in (height, width)))
        return functional.pixel_shuffle(sums, 2)[..., 2:-2, 2:-2] / counts


def _patches_holding(size: int, device: torch.device) -> Tensor:
    """Count along one axis. Only patches whose centre is in the plane are solved."""
    places = torch.arange(size, dtype=torch.float32, device=device)
    return 1 + places.clamp(max=PATCH // 2) + places.flip(0).clamp(max=PATCH // 2)
