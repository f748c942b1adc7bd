"""Muon for the weight matrices and Adam for the rest.

Muon takes each step along the orthogonalised momentum. torch has its own, but it works in
bfloat16, which most laptop processors only emulate, slowly.
"""

import torch
from torch import Tensor

_MATRIX_RATE = 0.01
_VECTOR_RATE = 0.003
_WEIGHT_DECAY = 0.02
_MOMENTUM = 0.95
_SQUARE_MOMENTUM = 0.99
# As shares of all the steps.
_WARM_UP, _DECAY, _AVERAGING = 0.03, 0.8, 0.02


class Optimiser:
    """Updates one parameter over a known number of steps, with a rate that ends at zero.

    It also keeps the recent mean of the parameter in `average`, which makes any step a good
    one to stop at.
    """

    def __init__(
        self, parameter: Tensor, average: Tensor, steps: int, rate_scale: float, uses_muon: bool
    ) -> None:
        self._parameter, self._average, self._steps = parameter, average, steps
        self._momentum, self._square = torch.zeros_like(parameter), torch.zeros_like(parameter)
        self._rate_scale, self._uses_muon, self.taken = rate_scale, uses_muon, 0

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that, with `taken`, must be restored to go on from here."""
        return {
            "parameter": self._parameter.detach(),
            "average": self._average,
            "momentum": self._momentum,
            "square": self._square,
        }

    @torch.no_grad()
    def step(self, gradients: tuple[Tensor, ...]) -> None:
        """Take one step along the mean of these gradients."""
        self.taken += 1
        done, parameter = self.taken / self._steps, self._parameter
        rate_scale = self._rate_scale * min(
            done / _WARM_UP, 1, (1 - done + 1 / self._steps) / _DECAY
        )
        gradient = sum(gradients[1:], gradients[0]) / len(gradients)
        self._momentum.lerp_(gradient, 1 - _MOMENTUM)
        if self._uses_muon:
            direction = _orthogonalise(gradient.lerp_(self._momentum, _MOMENTUM).flatten(1))
            tallness = max(1, direction.shape[0] / direction.shape[1]) ** 0.5
            parameter.mul_(1 - rate_scale * _MATRIX_RATE * _WEIGHT_DECAY)
            parameter.add_(
                direction.reshape(parameter.shape), alpha=-rate_scale * _MATRIX_RATE * tallness
            )
        else:
            self._square.lerp_(gradient**2, 1 - _SQUARE_MOMENTUM)
            rms = (self._square / (1 - _SQUARE_MOMENTUM**self.taken)).sqrt() + 1e-8
            parameter.addcdiv_(self._momentum, rms, value=-rate_scale * _VECTOR_RATE)
        self._average.lerp_(parameter, 1 / max(min(self.taken, _AVERAGING * self._steps), 1))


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
