"""The compact kind of prior: one network for planes on their own, and one for stacks."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from napari_nlbayes.denoising.hardware import CPU, choose_precision
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.priors.blind_spot import BlindSpotSolver
from napari_nlbayes.denoising.priors.compact.network import Architecture, CompactNetwork
from napari_nlbayes.denoising.priors.compact.solvers import CompiledSolver, TorchSolver
from napari_nlbayes.denoising.priors.model import PriorModel, Weights

_STACK = "stack."


@dataclass(frozen=True, eq=False)
class CompactModel(PriorModel):
    architecture_type = Architecture
    network: CompactNetwork
    stack_network: CompactNetwork | None = None

    @classmethod
    def build(
        cls, geometry: Geometry, architecture: Any, weights: Weights | None = None, seed: int = 0
    ) -> Self:
        network = CompactNetwork(geometry, architecture, seed).requires_grad_(False)
        if weights is None:
            return cls(network)
        network.load_state_dict({k: v for k, v in weights.items() if not k.startswith(_STACK)})
        if not (geometry.adjacent_planes and any(name.startswith(_STACK) for name in weights)):
            return cls(network)
        wide = network.widened(geometry).requires_grad_(False)
        wide.load_state_dict({name: weights[_STACK + name] for name in network.state_dict()})
        return cls(network, wide)

    def weights(self) -> Weights:
        stacked = self.stack_network.state_dict(prefix=_STACK) if self.stack_network else {}
        return {**self.network.state_dict(), **stacked}

    def solver(
        self, geometry: Geometry, device: torch.device, precision: str, is_noise_known: bool
    ) -> BlindSpotSolver:
        networks = self.network, self.stack_network or self.network
        if device == CPU:
            return CompiledSolver(networks, geometry, choose_precision(precision))
        return TorchSolver(networks, geometry, device)

    @property
    def uses_adjacent_planes(self) -> bool:
        return self.stack_network is not None
