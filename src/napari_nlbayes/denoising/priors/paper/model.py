"""Two kinds of prior: the paper's networks, and classical NL-Bayes, which it compares with."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.priors.blind_spot import BlindSpotSolver
from napari_nlbayes.denoising.priors.model import BaseArchitecture, PriorModel, Weights
from napari_nlbayes.denoising.priors.paper.architecture import PaperArchitecture
from napari_nlbayes.denoising.priors.paper.classical import ClassicalPrior
from napari_nlbayes.denoising.priors.paper.network import PaperNetwork
from napari_nlbayes.denoising.priors.paper.solver import PaperSolver
from napari_nlbayes.errors import InputError


@dataclass(frozen=True, eq=False)
class PaperModel(PriorModel):
    architecture_type = PaperArchitecture
    network: PaperNetwork

    @classmethod
    def build(
        cls, geometry: Geometry, architecture: Any, weights: Weights | None = None, seed: int = 0
    ) -> Self:
        network = PaperNetwork(geometry, architecture, seed).requires_grad_(False)
        if weights is not None:
            network.load_state_dict(weights)
        return cls(network)

    def weights(self) -> Weights:
        return self.network.state_dict()

    def solver(
        self, geometry: Geometry, device: torch.device, precision: str, is_noise_known: bool
    ) -> BlindSpotSolver:
        network = copy.deepcopy(self.network)
        network.estimates_noise = not is_noise_known
        return PaperSolver(network, geometry, device)


@dataclass(frozen=True)
class NoNetwork(BaseArchitecture):
    """Classical NL-Bayes: the neighbours' own mean and covariance are the prior."""

    kind: ClassVar[str] = "classical"


class ClassicalModel(PriorModel):
    architecture_type = NoNetwork

    @classmethod
    def build(
        cls, geometry: Geometry, architecture: Any, weights: Weights | None = None, seed: int = 0
    ) -> Self:
        if geometry.neighbours < 2:
            raise InputError("Classical NL-Bayes needs at least 2 neighbours.")
        return cls()

    def weights(self) -> Weights:
        return {}

    def solver(
        self, geometry: Geometry, device: torch.device, precision: str, is_noise_known: bool
    ) -> BlindSpotSolver:
        return PaperSolver(ClassicalPrior(geometry), geometry, device)
