"""Counting in real human lung, in a real export, and from a few objects to a crowd.

Usage: NLBAYES_DATA=folder python benchmarks/fibre_lung.py
"""

import warnings

import numpy as np
import pandas as pd
from common import data_folder
from rods import Specimen, bright, distances_to
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist
from skimage import color, data
from skimage.feature import peak_local_max

import napari_nlbayes as nlb
from napari_nlbayes import simulate

# In pixels: how far a mark lies below and right of its dot, and how near a match must be.
MARK_OFFSET, REACH = 1.2, 5
LAPLACIAN_SD, LAPLACIAN_FALSE = 1.6, 5


def lung(name):
    return np.asarray(nlb.read(data_folder("fibre", "lung", f"{name}.tif"))[0].data).squeeze()


def ours(frame):
    restored = nlb.restore_frames(frame, nlb.calibrate_bundle(frame, is_flat=False))
    return bright(restored.objects)[["y", "x"]].to_numpy()


def depth_in_field(shape):
    """Return each pixel's distance from the rim of the round field."""
    offsets = np.indices(shape) - (np.array(shape)[:, None, None] - 1) / 2
    return min(shape) / 2 - np.hypot(*offsets)


def laplacian_peaks(frame):
    score = -ndimage.gaussian_laplace(frame.astype(float), LAPLACIAN_SD)
    peaks = peak_local_max(score * (depth_in_field(frame.shape) > 10), min_distance=3)
    return peaks, score[tuple(peaks.T)]


def matches(found, truth):
    pairs = csr_array(cdist(found.reshape(-1, 2), truth) < REACH)
    return int((maximum_bipartite_matching(pairs) >= 0).sum())


def brightness_ratios(frame, places):
    """Return each dot's brightest pixel over the median of the 21×21 pixels around it."""
    pixels = tuple(np.rint(places).astype(int).T)
    return ndimage.maximum_filter(frame, 3)[pixels] / ndimage.median_filter(frame, 21)[pixels]


def with_dots(frame, count, rng):
    """Add Gaussian dots at 3 to 5 times the light around them, away from the brightest tissue."""
    around, light, places = ndimage.gaussian_filter(frame * 1.0, 4), frame * 1.0, []
    is_free = (depth_in_field(frame.shape) > 23) & (around < frame.max() / 3)
    typical, (rows, columns) = np.median(frame[frame > 3]), np.indices(frame.shape)
    for _ in range(count):
        place = rng.choice(np.argwhere(is_free)) + rng.uniform(-0.5, 0.5, 2)
        distance = np.hypot(rows - place[0], columns - place[1])
        height = rng.uniform(2, 4) * max(around.flat[distance.argmin()], typical)
        light += height * np.exp(-0.5 * (distance / rng.uniform(1.5, 2.2)) ** 2)
        is_free &= distance > 9
        places.append(place)
    return np.rint(light).clip(0, frame.max()).astype(frame.dtype), np.array(places)


def real_lung():
    threshold = np.sort(laplacian_peaks(lung("without"))[1])[-LAPLACIAN_FALSE - 1]

    def laplacian(frame):
        peaks, scores = laplacian_peaks(frame)
        return peaks[scores > threshold]

    marks = pd.read_csv(data_folder("fibre", "lung", "marked.csv"))[["y", "x"]].to_numpy()
    rng = np.random.default_rng(100)
    dotted = [with_dots(lung("without"), count, rng) for count in (20, 20, 20, 200, 800)]
    for name, find in (("defaults", ours), ("Laplacian", laplacian)):
        counts = {
            frame: len(find(lung(frame))) for frame in ("without", "tissue", "dense", "cells")
        }
        found = find(lung("marked")[1])
        hits = matches(found, marks - MARK_OFFSET)
        score = 2 * hits / (len(found) + len(marks))
        print(f"{name}: {counts}; {hits} of {len(marks)} marks in {len(found)}, F1 {score:.2f}")
        unmarked = found[cdist(found, marks - MARK_OFFSET).min(axis=1) >= REACH]
        ratios = brightness_ratios(lung("marked")[1], unmarked)
        print(f"  {np.sum(ratios >= 3)} of its {len(ratios)} unmarked ones are 3× the light around")
        for frame, places in dotted:
            found = find(frame)
            added = len(found) - counts["without"]
            print(f"  of {len(places)} dots: {matches(found, places)} found, {added} objects added")


def real_video():
    (video,) = nlb.read(data_folder("fibre", "cellvizio", "colon.mpeg"))
    restored = nlb.restore_frames(video, nlb.calibrate_bundle(video, is_flat=False))
    print("colon.mpeg:", restored.headline, *restored.notes, sep="\n  ")


def spacings():
    for spacing in (2.6, 3.3, 4.5, 6):
        frames = (
            simulate.exported_video(512, 1, spacing=spacing, seed=n).frames[0] for n in range(5)
        )
        found = [nlb.calibrate_bundle(frame, is_flat=False).graph.spacing for frame in frames]
        print(f"an export with cores {spacing} pixels apart: {min(found):.1f} to {max(found):.1f}")


def loads(name, specimen):
    """Rods at +2×. They lie two spacings apart or more, until there is no room for that."""
    rng, cores = np.random.default_rng(100), specimen.is_inner.sum()
    for count in (5, 20, 100, cores // 100, cores // 30, cores // 10, cores // 5, cores // 3):
        places = specimen.places(count, rng, gap=2 if count <= cores // 10 else 0)
        light = specimen.rods(places, specimen.heights(places, 2), rng)
        row = specimen.restore(specimen.with_light(light, rng)).counts().iloc[0]
        print(
            f"{name}: {len(places)} rods on {cores} cores count as {row.bright_objects} "
            f"({row.bright_objects / len(places):.0%}), with {row.bright_light / light.sum():.0%} "
            f"of their light{'; a lower bound' * bool(row.lower_bound)}",
            flush=True,
        )


def clumps(name, specimen):
    rng = np.random.default_rng(100)
    for factor in (2, 4):
        found = []
        for size in (19, 37, 61, 100):
            places, light = specimen.places(10, rng, gap=30), 0 * specimen.levels
            light[specimen.tree.query(places, size)[1]] = specimen.heights(places, factor)[:, None]
            objects = specimen.restore(specimen.with_light(light, rng)).objects()
            middles = objects[objects["kind"] == "clump"][["y", "x"]].to_numpy()
            found.append(int((distances_to(middles, places) < 3 * specimen.spacing).sum()))
        print(f"{name}: of 10 clumps of 19, 37, 61 and 100 cores at +{factor}×, found {found}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    real_lung()
    real_video()
    spacings()
    for name, specimen in {
        "immunohistochemistry": Specimen.painted(-color.rgb2gray(data.immunohistochemistry())),
        "grass": Specimen.painted(data.grass()),
        "brick": Specimen.painted(data.brick()),
        "tissue_half": Specimen.real("tissue_half"),
    }.items():
        loads(name, specimen)
        clumps(name, specimen)
