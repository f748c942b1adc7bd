"""What a user decides about a measurement."""

from dataclasses import dataclass

from napari_nlbayes.core.options import Settings, option

EACH_SLICE, ALL_SLICES, OWN_SLICE = "each", "sum", "own"
# Pixels between a region and its ring, for the light that spills from it.
RING_GAP = 2

PUBLISH = "Publish the raw mean and its standard error: denoising dims faint spots."


@dataclass(frozen=True, kw_only=True)
class MeasureSettings(Settings):
    """How to measure."""

    radius: float = option(
        3.0,
        "Radius",
        "Of the disc around each point.",
        limits=(0.5, 500),
        step=0.5,
        unit="pixels",
        applies=lambda values: values.get("has_points", True),
    )
    slices: str = option(
        EACH_SLICE,
        "Measure in",
        "For regions drawn in one slice. Labels that span slices are volumes.",
        choices={
            EACH_SLICE: "Each slice apart",
            ALL_SLICES: "All slices together",
            OWN_SLICE: "Only its own slice",
        },
        applies=lambda values: "Z" in (values.get("axes") or "Z").upper(),
    )
    all_frames: bool = option(
        True,
        "Measure in every frame",
        "Otherwise, a region drawn in one frame is measured only there.",
        flag="--own-frames",
        applies=lambda values: "T" in (values.get("axes") or "T").upper(),
    )
    ring: float | None = option(
        None,
        "Ring width",
        f"Subtract the mean of a ring that starts {RING_GAP} pixels from each region.",
        limits=(1, 100),
        unit="pixels",
        unset="No ring",
        applies=lambda values: values.get("has_ring", True),
    )
    background_region: int | None = option(
        None,
        "Background region",
        "Subtract the mean of the region with this number.",
        limits=(1, 2**63 - 1),
        unset="None",
        applies=lambda values: values.get("has_background_region", True),
    )
    baseline: int | None = option(
        None,
        "Baseline",
        "Add dF/F, against the mean of this many first frames.",
        limits=(1, 10**9),
        unit="frames",
        unset="None",
    )
