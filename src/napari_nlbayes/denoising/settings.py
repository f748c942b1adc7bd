"""What a user decides about a run or a training. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from napari_nlbayes.denoising.noise.channels import KnownNoise
from napari_nlbayes.denoising.noise.detector import Detector
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.priors.kinds import DEFAULT_PRESET, KINDS, PriorKind, preset_named
from napari_nlbayes.errors import InputError, set_whole_numbers

if TYPE_CHECKING:
    from napari_nlbayes.denoising.priors.model import BaseArchitecture
    from napari_nlbayes.denoising.priors.prior import Prior

PRECISIONS = ("auto", "float32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How to train. `train` describes the fields."""

    preset: str = DEFAULT_PRESET
    patch: int | None = None
    neighbours: int | None = None
    geometry: Geometry | None = None
    architecture: "BaseArchitecture | None" = None
    steps: int | None = None
    seed: int = 0
    noise: KnownNoise = None
    device: str = "auto"
    from_scratch: bool = False
    checkpoints: Path | None = None

    def __post_init__(self) -> None:
        set_whole_numbers(self, "patch", "neighbours", "steps", "seed")
        if self.architecture:
            object.__setattr__(self, "architecture", self.architecture.trained_part())
        _check_noise(self.noise)
        if self.steps is not None and self.steps < 1:
            raise InputError("Training takes at least one step.")
        if not 0 <= self.seed < 2**63:
            raise InputError("The seed must be a whole number from 0 to 2⁶³ − 1.")
        if self.preset != DEFAULT_PRESET and self.kind is not preset_named(self.preset)[0]:
            raise InputError(f"The preset {self.preset} has another kind of architecture.")
        if not self.kind.presets:
            raise InputError(
                "This architecture cannot be trained on noisy images; choose a preset."
            )
        self.geometry_to_train()

    @property
    def kind(self) -> PriorKind:
        return KINDS[self.architecture.kind] if self.architecture else preset_named(self.preset)[0]

    def geometry_to_train(self) -> Geometry:
        _, preset = preset_named(self.preset)
        return (self.geometry or preset.geometry).sized(self.patch, self.neighbours)

    def architecture_to_train(self) -> "BaseArchitecture":
        architecture = self.architecture or self.kind.model_type().architecture_type()
        return architecture if self.noise is None else architecture.for_known_noise()


@dataclass(frozen=True, kw_only=True)
class DenoiseSettings:
    """How to denoise. `denoise` describes the fields."""

    prior: "Prior | Path | None" = None
    train: bool = False
    training_steps: int | None = None
    seed: int = 0
    uncertainty: bool = False
    keep_defects: bool = False
    adjacent_planes: bool = True
    noise: KnownNoise = None
    device: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        _check_noise(self.noise)
        if self.prior is not None and self.training:
            raise InputError("Give a prior or ask to train one, not both.")
        if self.precision not in PRECISIONS:
            raise InputError(
                f"The precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}."
            )

    @property
    def training(self) -> TrainingSettings | None:
        """The settings for a prior that is trained on the spot, if one is."""
        if not self.train and self.training_steps is None:
            return None
        return TrainingSettings(
            steps=self.training_steps, seed=self.seed, noise=self.noise, device=self.device
        )


def _check_noise(noise: object) -> None:
    if isinstance(noise, Detector):
        return
    models = noise if isinstance(noise, Sequence) else [noise]
    if not all(isinstance(model, NoiseModel | None) for model in models):
        raise InputError(
            "The noise must be a Detector, a NoiseModel, or a list of one for each channel."
        )
