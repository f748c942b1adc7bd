"""The shape of the paper's networks."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from napari_nlbayes.denoising.priors.model import BaseArchitecture
from napari_nlbayes.errors import InputError

NOISE_INPUTS = ("ring", "patch", "none")


@dataclass(frozen=True)
class PaperArchitecture(BaseArchitecture):
    """The shape of the paper's networks, with a switch for each departure from it.

    Attributes
    ----------
    layers, features
        Of the prior network. The N3 block and the noise network have as many features.
    blind_matching
        Match patches on what lies around them. The paper compares the noisy patches.
    confined
        Keep each convolution inside its patch. The paper's cross the patches' borders.
    sees_ring
        Show the prior network the adjacent pixels too. The paper shows the neighbours alone.
    centred
        Centre and scale each patch by its ring, instead of each crop by its pixels.
    noise_input
        What the noise network sees: the "ring", the noisy "patch" as in the paper, or "none"
        for no such network.
    """

    kind: ClassVar[str] = "dncnn"
    layers: int = 17
    features: int = 64
    blind_matching: bool = True
    confined: bool = True
    sees_ring: bool = True
    centred: bool = True
    noise_input: str = "ring"

    def __post_init__(self) -> None:
        if self.layers not in range(2, 33) or self.features not in range(8, 257, 8):
            raise InputError("A DnCNN has 2 to 32 layers, and 8 to 256 features in steps of 8.")
        if self.noise_input not in NOISE_INPUTS:
            raise InputError(f"noise_input must be one of {', '.join(NOISE_INPUTS)}.")

    @classmethod
    def literal(cls) -> "PaperArchitecture":
        """Return the networks as published, which can see the noise that they are to remove."""
        switches: dict[str, Any] = dict.fromkeys(
            ("blind_matching", "confined", "sees_ring", "centred"), False
        )
        return cls(**switches, noise_input="patch")

    def for_known_noise(self) -> Self:
        return replace(self, noise_input="none")
