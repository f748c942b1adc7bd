"""What a user decides about a measurement."""

from dataclasses import dataclass

from napari_nlbayes.errors import InputError, set_whole_numbers

EACH_SLICE, ALL_SLICES, OWN_SLICE = SLICES = ("each", "sum", "own")
DEFAULT_RADIUS = 3.0
# Pixels between a region and its ring, for the light that spills from it.
RING_GAP = 2
MAX_RING = 100

PUBLISH = (
    "Publish the raw mean and its standard error: it is unbiased, whereas denoising dims faint "
    "spots."
)


@dataclass(frozen=True, kw_only=True)
class MeasureSettings:
    """How to measure. `measure_regions` describes the fields."""

    all_frames: bool = True
    slices: str = EACH_SLICE
    background_region: int | None = None
    ring: float | None = None
    baseline: int | None = None

    def __post_init__(self) -> None:
        set_whole_numbers(self, "background_region", "baseline")
        if self.slices not in SLICES:
            raise InputError(f"slices must be one of {', '.join(SLICES)}, not {self.slices!r}.")
        if self.ring is not None and not 1 <= self.ring <= MAX_RING:
            raise InputError(f"A ring is 1 to {MAX_RING} pixels wide.")
        if self.baseline is not None and self.baseline < 1:
            raise InputError("A baseline has at least one frame.")
