"""What a user decides about a training."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from napari_nlbayes.denoising.noise.channels import KnownNoise
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.priors.kinds import preset_named
from napari_nlbayes.denoising.priors.model import AnyArchitecture, Architecture, PaperArchitecture
from napari_nlbayes.errors import InputError


@dataclass(frozen=True)
class TrainingSettings:
    """How to train. `train` describes the fields."""

    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    noise: KnownNoise = None
    geometry: Geometry = field(default_factory=Geometry)
    architecture: AnyArchitecture = field(default_factory=Architecture)
    from_scratch: bool = False
    checkpoints: Path | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise InputError("Training takes at least one step.")
        if not 0 <= self.seed < 2**63:
            raise InputError("The seed must be a whole number from 0 to 2⁶³ − 1.")

    def with_preset(
        self, name: str, patch: int | None, neighbours: int | None
    ) -> "TrainingSettings":
        preset = preset_named(name)
        geometry = preset.geometry.sized(patch, neighbours)
        return replace(self, geometry=geometry, architecture=preset.architecture)

    @property
    def architecture_to_train(self) -> AnyArchitecture:
        """The architecture, without a noise network if the noise is known."""
        if isinstance(self.architecture, PaperArchitecture) and self.noise is not None:
            return replace(self.architecture, noise_input="none")
        return self.architecture
