"""The names in a folder of results, and telling one from other folders."""

from pathlib import Path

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


def holds_a_run(folder: Path) -> bool:
    return (folder / RUN).is_dir()


def holds_an_unfinished_run(folder: Path) -> bool:
    return (folder / f"{RUN}.partial").is_dir()
