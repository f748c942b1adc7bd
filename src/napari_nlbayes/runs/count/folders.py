"""The names in a folder of results, and telling one from other folders."""

from pathlib import Path

from napari_nlbayes.runs.sheets import COUNTING
from napari_nlbayes.runs.summary import Summary

RUN, BUNDLE = "nlbayes_run", "bundle.safetensors"
OBJECTS, CORES, COUNTS = "objects.csv", "outliers.csv", "counts.csv"
TRACKS, MOTION, ON_MOSAIC = "tracks.csv", "motion.csv", "mosaic.csv"
TABLES = OBJECTS, CORES, COUNTS, TRACKS, MOTION, ON_MOSAIC
FRAME_PICTURES = ("restored.tif", "scene.tif", "probability.tif")
MOSAIC, SUPER_RESOLVED = "mosaic.tif", "super_resolved.tif"
PICTURES = *FRAME_PICTURES, MOSAIC, SUPER_RESOLVED


def holds_a_run(folder: Path) -> bool:
    return (folder / RUN).is_dir()


def holds_an_unfinished_run(folder: Path) -> bool:
    return (folder / f"{RUN}.partial").is_dir()


def is_study(folder: Path) -> bool:
    summary = Summary(folder, COUNTING)
    try:
        return summary.table.exists() or summary.report.exists()
    except OSError:
        return False


def holds_results(folder: Path) -> bool:
    """Those of a video, finished or not, or of a study."""
    return holds_a_run(folder) or holds_an_unfinished_run(folder) or is_study(folder)
