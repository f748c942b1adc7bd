"""The choices that a user makes about a fibre run."""

import math
from dataclasses import dataclass, field, replace

from napari_nlbayes.core.optional import require
from napari_nlbayes.errors import InputError, set_whole_numbers

MODELS = ("adaptive", "published", "median")
SIGNS = {"both": (1, -1), "bright": (1,), "dark": (-1,), "none": ()}
OUTLIERS = tuple(SIGNS)
READOUTS = ("spot", "pixel")
INTERPOLATIONS = ("linear", "natural")

# Objects that are less likely than this are not kept.
MIN_PROBABILITY = 0.1
# The least distance between an export's cores, in pixels.
MIN_SPACING = 1.5

_SWEEPS = {"adaptive": 125, "published": 1500}
_MAX_SWEEPS = 100_000


@dataclass(frozen=True)
class SamplerSettings:
    """How to sample. `restore_cores` describes the fields."""

    model: str = "adaptive"
    outliers: str = "both"
    clustered: bool = False
    seed: int = 0
    chains: int = 4
    sweeps: int | None = None

    def __post_init__(self) -> None:
        set_whole_numbers(self, "seed", "chains", "sweeps")
        _check_choice("model", self.model, MODELS)
        _check_choice("outliers", self.outliers, OUTLIERS)
        if self.seed < 0:
            raise InputError("The seed cannot be negative.")
        if not 1 <= self.chains <= 64:
            raise InputError("The number of chains must be from 1 to 64.")
        if not 20 <= self.length <= _MAX_SWEEPS:
            raise InputError(f"The number of sweeps must be from 20 to {_MAX_SWEEPS:,}.")

    @property
    def length(self) -> int:
        """The sweeps of each chain."""
        return _SWEEPS.get(self.model, _MAX_SWEEPS) if self.sweeps is None else self.sweeps

    @property
    def burn_in(self) -> int:
        """How many of the sweeps are discarded."""
        return self.length // 5


@dataclass(frozen=True)
class FrameSettings:
    """How to get from frames to cores and back. `restore_frames` describes the fields."""

    sampler: SamplerSettings = field(default_factory=SamplerSettings)
    readout: str = "spot"
    interpolation: str = "linear"
    align: bool = True
    false_per_frame: float = 1.0

    def __post_init__(self) -> None:
        _check_choice("readout", self.readout, READOUTS)
        _check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        check_false_rate(self.false_per_frame)
        if self.interpolation == "natural":
            require("startinpy", "Natural-neighbour interpolation")

    def allowing(self, false_per_frame: float | None, *, has_control: bool) -> "FrameSettings":
        if false_per_frame is None:
            return self
        check_false_rate(false_per_frame)
        if not has_control:
            raise InputError("A number of false objects needs a negative control.")
        return replace(self, false_per_frame=false_per_frame)


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise InputError("The threshold is a probability, from 0 to 1.")


def check_spacing(spacing: float, *, is_calibrated: bool) -> None:
    if is_calibrated:
        raise InputError(
            "A core spacing is for an export, and goes with no flat field or calibration."
        )
    if not MIN_SPACING <= spacing < math.inf:
        raise InputError(f"The core spacing must be {MIN_SPACING:g} pixels or more, not {spacing}.")


def check_false_rate(false_per_frame: float) -> None:
    if not 0 <= false_per_frame < math.inf:
        raise InputError("The number of false objects per frame must be 0 or more.")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
