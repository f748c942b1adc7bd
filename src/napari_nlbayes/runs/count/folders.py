"""The names in a folder of results, and telling one from other folders."""

from contextlib import suppress
from pathlib import Path

from napari_nlbayes.fibres.kinds import BRIGHT, DARK

RUN, SUMMARY, BUNDLE = "nlbayes_run", "summary.csv", "bundle.safetensors"
OBJECTS, CORES, COUNTS = "objects.csv", "outliers.csv", "counts.csv"
TRACKS, MOTION, ON_MOSAIC = "tracks.csv", "motion.csv", "mosaic.csv"
FRAME_PICTURES = ("restored.tif", "scene.tif", "probability.tif")
MOSAIC, SUPER_RESOLVED = "mosaic.tif", "super_resolved.tif"
RESULTS = (
    OBJECTS,
    CORES,
    COUNTS,
    TRACKS,
    MOTION,
    ON_MOSAIC,
    *FRAME_PICTURES,
    MOSAIC,
    SUPER_RESOLVED,
)
_FIGURES = ("per_frame", "low", "high", "tracks", "per_mm2")
SUMMARY_COLUMNS = [
    *("video", "status", "frames"),
    *(f"{kind}_{figure}" for kind in (BRIGHT, DARK) for figure in _FIGURES),
    *("area_mm2", "threshold", "in_region", "decisions", "notes", "results"),
]


def holds_a_run(folder: Path) -> bool:
    return (folder / RUN).is_dir()


def holds_an_unfinished_run(folder: Path) -> bool:
    return (folder / f"{RUN}.partial").is_dir()


def holds_results(folder: Path) -> bool:
    """Those of a video, finished or not, or of a study."""
    return holds_a_run(folder) or holds_an_unfinished_run(folder) or is_summary(folder / SUMMARY)


def is_summary(path: Path) -> bool:
    """A table to which the user has added a column is the user's."""
    with suppress(OSError), path.open("rb") as file:
        return file.readline(1000).rstrip() == ",".join(SUMMARY_COLUMNS).encode()
    return False
