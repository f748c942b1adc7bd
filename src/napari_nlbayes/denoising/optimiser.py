"""Muon for the weight matrices and Adam for the rest.

Muon takes each step along the orthogonalised momentum. torch has its own, but it works in
bfloat16, which most laptop processors only emulate, slowly.
"""

import torch
from torch import Tensor, nn

_MATRIX_RATE = 0.01
_VECTOR_RATE = 0.003
_WEIGHT_DECAY = 0.1
_MOMENTUM = 0.95
_WARM_UP = 0.03
_DECAY = 0.8


class Optimiser:
    """Updates a network over a known number of steps, with a rate that ends at zero."""

    def __init__(self, network: nn.Module, steps: int) -> None:
        self._steps, self._taken = steps, 0
        self._matrices = [p for p in network.parameters() if p.ndim == 2]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        self._vectors = [p for p in network.parameters() if p.ndim != 2]
        self._moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self._vectors]

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and clear them."""
        self._taken += 1
        done = self._taken / self._steps
        pace = min(done / _WARM_UP, 1, (1 - done + 1 / self._steps) / _DECAY)
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            gradient = _take_gradient(matrix)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonalise(gradient.lerp_(momentum, _MOMENTUM))
            tallness = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.mul_(1 - pace * _MATRIX_RATE * _WEIGHT_DECAY)
            matrix.add_(direction, alpha=-pace * _MATRIX_RATE * tallness)
        for vector, (mean, square) in zip(self._vectors, self._moments, strict=True):
            gradient = _take_gradient(vector)
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.lerp_(gradient**2, 0.01)
            spread = (square / (1 - 0.99**self._taken)).sqrt() + 1e-8
            vector.addcdiv_(mean, spread, value=-pace * _VECTOR_RATE)


def _take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    return gradient


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Bring the singular values near one by Newton-Schulz steps, with Muon's coefficients."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
