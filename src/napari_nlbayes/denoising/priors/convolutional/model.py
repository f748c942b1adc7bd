"""The convolutional kind of prior: one network for single planes and for stacks."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.priors.convolutional.network import (
    ConvolutionalArchitecture,
    ConvolutionalNetwork,
)
from napari_nlbayes.denoising.priors.convolutional.patch_transform import PATCH
from napari_nlbayes.denoising.priors.convolutional.solver import ConvolutionalSolver
from napari_nlbayes.denoising.priors.model import PriorModel, Weights
from napari_nlbayes.errors import InputError


@dataclass(frozen=True, eq=False)
class ConvolutionalModel(PriorModel):
    architecture_type = ConvolutionalArchitecture
    is_convolutional = True

    network: ConvolutionalNetwork

    @classmethod
    def build(
        cls, geometry: Geometry, architecture: Any, weights: Weights | None = None, seed: int = 0
    ) -> Self:
        if geometry.patch != PATCH:
            raise InputError(f"A convolutional prior has patches of {PATCH}×{PATCH} pixels.")
        # Layers draw their first weights from the global generator, which is the user's.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = ConvolutionalNetwork(architecture).requires_grad_(False)
        if weights is not None:
            network.load_state_dict(weights)
        return cls(network)

    def weights(self) -> Weights:
        return self.network.state_dict()

    def solver(
        self, geometry: Geometry, device: torch.device, precision: str, is_noise_known: bool
    ) -> ConvolutionalSolver:
        return ConvolutionalSolver(self.network, device, precision)

    @property
    def uses_adjacent_planes(self) -> bool:
        return True
