"""Movies with default settings, beside a Gaussian blur and bm3d.

Usage: NLBAYES_DATA=folder python benchmarks/movies.py [PART...]
"""

import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import films
import numpy as np
import phantoms
import tifffile
from common import data_folder, peak_memory, timed
from fidelity import table
from peers import stabilised_bm3d
from scipy.ndimage import gaussian_filter

import napari_nlbayes as nlb
from napari_nlbayes import simulate

GAIN, OFFSET = 8, 100
BM3D_FRAMES = 4


def expose(photons, seed=1):
    counts = simulate.detect(photons, gain=GAIN, offset=OFFSET, read_noise=3, seed=seed)
    return counts.round().astype(np.uint16)


def in_photons(image):
    return (np.asarray(image, np.float64) - OFFSET) / GAIN


def compared(raw, gain_of):
    """Score us, the best of many blurs in space and time, and bm3d on a few frames."""
    raw, some = raw.astype(np.float32), slice(None, None, -(-len(raw) // BM3D_FRAMES))
    widths = product((0, 0.5, 1, 2, 4, 8, 16), (0.5, 0.7, 1, 1.5, 2, 3))
    blur = max(gain_of(gaussian_filter(raw, (time, sd, sd)), slice(None)) for time, sd in widths)
    bm3d = gain_of(np.array([stabilised_bm3d(frame) for frame in raw[some]]), some)
    result = nlb.denoise(raw, "TYX", uncertainty=True)
    return result, [f"{gain:.1f}" for gain in (gain_of(result.image, slice(None)), blur, bm3d)]


def simulated():
    def row(name, photons):
        raw = expose(photons)

        def gain_of(image, frames):
            before, after = (in_photons(x) - photons[frames] for x in (raw[frames], image))
            return 10 * np.log10(np.mean(before**2) / np.mean(after**2))

        result, gains = compared(raw, gain_of)
        covered = np.abs(in_photons(result.image) - photons) < 1.96 * result.std / GAIN
        return name, *gains, f"{covered.mean():.1%}"

    scenes = {
        "still, 100 frames of 5 photons": films.bleaching(100, 5),
        "ten such frames": films.bleaching(10, 5),
        "calcium, 200 frames of 2 photons": films.neurons(200, 2).photons,
        "calcium, 0.2 photons": films.neurons(200, 0.2, 64).photons,
        "calcium, 30 photons": films.neurons(200, 30).photons,
        "calcium that shakes, 100 frames": films.shaking()[0],
        "vesicles over still tissue": films.vesicles(),
        "flowing tissue": films.flowing(),
        "cells that move 3 px a frame, 6 frames": phantoms.moving(),
    }
    header = "dB gained", "napari-nlbayes", "best blur", "bm3d", "our 95% intervals cover"
    table(header, (row(*scene) for scene in scenes.items()))


def real():
    def row(name, raw, twin, counted=True):
        """The twin has the same light and noise of its own."""
        raw, twin = raw.astype(np.float32), twin.astype(np.float32)
        counted = np.broadcast_to(counted, raw.shape)

        def gain_of(image, frames):
            noise = np.mean((raw - twin)[frames][counted[frames]] ** 2) / 2
            left = np.mean((image - twin[frames])[counted[frames]] ** 2) - noise
            return 10 * np.log10(noise / left)

        return name, *compared(raw, gain_of)[1]

    rows = []
    for number in (1, 2):
        counts = tifffile.imread(data_folder(f"movies/photon_counting_{number}.tif"))
        half = np.random.default_rng(0).binomial(counts := counts[:, 64:192, 64:192], 0.5)
        rows.append(row(f"photon counting {number}", half, counts - half))
    calcium = tifffile.imread(data_folder("movies/calcium.tif"))[:, :96, :96]
    even, odd = calcium[::2], calcium[1::2]
    scanned = even.any(axis=2, keepdims=True) & odd.any(axis=2, keepdims=True)
    rows += row("calcium, measured pixels", even, odd, scanned), row("with lost lines", even, odd)
    table(("dB gained", "napari-nlbayes", "best blur", "bm3d"), rows)


def events():
    """Events that last one frame, in 60 frames. They lie apart, so that each has its own box."""
    rng, rows = np.random.default_rng(0), []
    corners = np.array(list(product(range(8, 180, 16), repeat=2)))
    frames = rng.integers(1, 59, len(corners))
    offsets = np.indices((9, 9)) - 4
    for name, photons, sds in (
        *((f"spots of {sds} SDs", 10, sds) for sds in (3, 4, 8, 30)),
        ("9×9 pixels, 12% brighter", 100, 0),
    ):
        base = films.bleaching(60, photons, 192)
        rows_, columns = (corners[:, n, None, None] + 4 + offsets[n] for n in range(2))
        box, added = (frames[:, None, None], rows_, columns), np.zeros_like(base)
        shape = films.spot((4, 4), 1, 9)
        added[box] = sds * base[box][:, 4:5, 4:5] ** 0.5 * shape if sds else 0.12 * base[box]
        mask = np.abs(offsets).max(axis=0) <= (1 if sds else 4)
        raw = expose(base + added)
        seen, kept = (in_photons(x) - base for x in (raw, nlb.denoise(raw, "TYX").image))
        true, *sums = (x[box][:, mask].sum(axis=1) for x in (added, seen, kept))
        beside = sum(kept[box[0] + step, *box[1:]][:, mask].sum() for step in (-1, 1)) / 2
        errors = [f"{np.sqrt(np.mean((x / true - 1) ** 2)):.0%}" for x in sums]
        # A centroid's shift is the window's first moment over the light that the spot has in it.
        window = films.spot((4, 4), 1.5, 9)
        light = (added[box] * window).sum(axis=(1, 2))[:, None]
        moments = (np.tensordot(x[box] * window, offsets, ((1, 2), (1, 2))) for x in (seen, kept))
        places = [f"{np.sqrt(np.mean((x / light) ** 2)):.3f}" if sds else "" for x in moments]
        shares = f"{sums[1].sum() / sums[0].sum():.0%}", f"{beside / true.sum():.1%}"
        rows.append((name, *shares, *errors, *places))
    errors = "brightness error, raw", "denoised", "position error, raw", "denoised"
    table(("event", "light kept", "leak into the next frames", *errors), rows)


def transients():
    """ΔF/F in the first frame of each transient, over the mean of each cell's body."""
    rows = []
    for photons in (0.5, 2, 30):
        cells = films.neurons(300, photons, 128, seed=1)
        denoised = in_photons(nlb.denoise(expose(cells.photons), "TYX").image)
        true, found = (
            np.tensordot(cells.bodies, x, ((1, 2), (1, 2))) for x in (cells.photons, denoised)
        )
        is_quiet = true <= np.quantile(true, 0.2, axis=1, keepdims=True)
        true, found = (x / x.mean(axis=1, keepdims=True, where=is_quiet) - 1 for x in (true, found))
        ratios = found[cells.rises > 0] / true[cells.rises > 0]
        rows.append((f"{photons}", f"{ratios.mean():.1%}", f"{ratios.std():.1%}", f"{ratios.size}"))
    table(("photons", "peak ΔF/F over the truth", "its SD", "transients"), rows)


def motion():
    photons, path = films.shaking(400)
    error = nlb.denoise(expose(photons), "TYX", lazy=True).motion - path
    print(f"\nMotion of 96×96 pixels at 2 photons: RMS error {error.std(axis=0).max():.3f} pixels")


def speed():
    movies = {
        "calcium, 300×256×256": expose(films.neurons(300, 2, 256).photons),
        "real calcium, 300×160×160": tifffile.imread(data_folder("movies/calcium.tif")),
        "everything flows, 60×256×256": expose(films.flowing(60, 256, 0.5)),
    }
    rows = []
    for name, raw in movies.items():
        nlb.denoise(raw[:8], "TYX")
        ours = np.median([timed(nlb.denoise, raw, "TYX")[1] for _ in range(3)])
        peer = np.median([timed(stabilised_bm3d, frame * 1.0)[1] for frame in raw[:5]]) * len(raw)
        rows.append((name, f"{ours:.1f}", f"{peer:.0f}", f"{peer / ours:.0f}×"))
    table(("movie", "seconds", "bm3d, seconds", "faster by"), rows)


def memory():
    photons, peaks = np.tile(films.neurons(100, 2, 128).photons, (1, 4, 4)), []
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "movie.tif"), Path(folder, "denoised.ome.tif")
        for length in (500, 5000):
            frames = (expose(photons[n % len(photons)], n) for n in range(length))
            options = {"shape": (length, 512, 512), "dtype": np.uint16, "bigtiff": True}
            tifffile.imwrite(source, frames, metadata={"axes": "TYX"}, **options)
            arguments = ["denoise", str(source), "-o", str(target), "--overwrite"]
            peak, seconds = timed(peak_memory, arguments)
            peaks.append((f"{length}", f"{peak / 1e9:.2f}", f"{seconds:.0f}"))
    table(("frames of 512×512, file to file", "peak GB", "seconds"), peaks)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    every = simulated, real, events, transients, motion, speed, memory
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        parts[name]()
