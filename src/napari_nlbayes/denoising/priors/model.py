"""The kinds of prior and their shapes. Nothing here needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from napari_nlbayes.errors import InputError

_MOST_LAYERS = 16
_WIDEST_LAYER = 2048
NOISE_INPUTS = ("ring", "patch", "none")


@dataclass(frozen=True)
class Architecture:
    """The shape of the compact network.

    Attributes
    ----------
    kind
        Always "compact".
    widths
        The width of each hidden layer.
    components
        The number of Gaussians in the prior. Only 1 is supported.
    """

    kind: str = "compact"
    widths: tuple[int, ...] = (192, 192, 192, 96)
    components: int = 1

    def __post_init__(self) -> None:
        _check_kind(self.kind, "compact")
        if self.components != 1:
            raise InputError("This version supports priors of one component only.")
        if not 1 <= len(self.widths) <= _MOST_LAYERS or not all(
            isinstance(width, int) and 1 <= width <= _WIDEST_LAYER for width in self.widths
        ):
            raise InputError(
                f"A network has 1 to {_MOST_LAYERS} layers of width 1 to {_WIDEST_LAYER}."
            )


@dataclass(frozen=True)
class PaperArchitecture:
    """The shape of the paper's networks, with a switch for each departure from it.

    Attributes
    ----------
    kind
        Always "dncnn".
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

    kind: str = "dncnn"
    layers: int = 17
    features: int = 64
    blind_matching: bool = True
    confined: bool = True
    sees_ring: bool = True
    centred: bool = True
    noise_input: str = "ring"

    def __post_init__(self) -> None:
        _check_kind(self.kind, "dncnn")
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


@dataclass(frozen=True)
class NoNetwork:
    """Classical NL-Bayes: the neighbours' own mean and covariance are the prior."""

    kind: str = "classical"


AnyArchitecture = Architecture | PaperArchitecture | NoNetwork


def architecture_from(fields: Mapping[str, Any]) -> AnyArchitecture:
    """Rebuild an architecture from its fields as JSON holds them."""
    if fields.get("kind") == "dncnn":
        return PaperArchitecture(**fields)
    if fields.get("kind") == "classical":
        return NoNetwork(**fields)
    return Architecture(**{**fields, "widths": tuple(fields["widths"])})


def _check_kind(kind: str, expected: str) -> None:
    if kind != expected:
        raise InputError(f"This architecture is of the kind {expected!r}, not {kind!r}.")
