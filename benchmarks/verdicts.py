"""What `check` says of raw frames, and of the same frames spoiled in known ways.

Usage: NLBAYES_DATA=folder python benchmarks/verdicts.py [real] [spoiled]
"""

import sys
import warnings
from collections import Counter

import imagecodecs
import numpy as np
from common import data_folder
from fmd import SETS, load_field
from scipy import ndimage
from skimage.restoration import richardson_lucy

import napari_nlbayes as nlb
from napari_nlbayes import simulate
from napari_nlbayes.denoising.run.verdict import VERDICTS

SIDE = 256


def deconvolved(frame):
    lens = ndimage.gaussian_filter(np.pad([[1.0]], 5), 1.2)
    padded = np.pad(frame - frame.min(), 16, "reflect")
    return richardson_lucy(padded, lens, 15, clip=False)[16:-16, 16:-16]


def as_jpeg(frame):
    grey = (255 * (frame - frame.min()) / np.ptp(frame)).round().astype(np.uint8)
    return imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(grey, level=75))


def overstated(frame):
    noise = nlb.estimate_noise(frame)
    return nlb.denoise(
        frame, noise=nlb.NoiseModel(4 * noise.gain, noise.offset, 2 * noise.read_noise)
    )


def after(spoil):
    return lambda frame: nlb.denoise(spoil(frame))


CASES = {
    "raw": nlb.denoise,
    "denoised with twice the noise SD": overstated,
    "the brightest 5% clipped": after(lambda frame: frame.clip(max=np.quantile(frame, 0.95))),
    "deconvolved": after(deconvolved),
    "already denoised": after(lambda frame: np.array(nlb.denoise(frame).image)),
    "enlarged 2×": after(lambda frame: ndimage.zoom(frame[: SIDE // 2, : SIDE // 2], 2, order=1)),
    "blurred, σ = 1.5": after(lambda frame: ndimage.gaussian_filter(frame, 1.5)),
    "blurred, σ = 0.7": after(lambda frame: ndimage.gaussian_filter(frame, 0.7)),
    "3×3 median": after(lambda frame: ndimage.median_filter(frame, 3)),
    "JPEG, quality 75": after(as_jpeg),
}


# Files that are known to be a detector's own output. Each is judged by a few planes' middles.
RAW = (
    *("fmd/*/raw/*_1.png", "pairs/*/*_raw.tif", "noisy/*.tif", "volumes/*.tif"),
    *(f"movies/{name}.tif" for name in ("calcium", "frap", "mitosis", "photon_counting_?")),
    *("more_formats/scanimage_3.8.tif", "more_formats/metamorph.TIF", "more_formats/toxo.dv"),
    *(f"formats/{name}" for name in ("nd2/*", "oib/*", "lsm/*", "czi/*Y170.czi", "czi/Well*")),
)


def raw_files():
    for path in (path for pattern in RAW for path in sorted(data_folder().glob(pattern))):
        stack = nlb.read(path)[0]
        spans = {"Y": 512, "X": 512, "T": 20, "Z": 6, "C": 3}
        box = tuple(
            slice(start := max(size - spans.get(axis, 3), 0) // 2, start + spans.get(axis, 3))
            for axis, size in zip(stack.axes, stack.shape, strict=True)
        )
        yield path.relative_to(data_folder()), np.asarray(stack.data[box]), stack.axes


def real():
    counts = Counter()
    for name, pixels, axes in raw_files():
        check = nlb.check(nlb.denoise(pixels, axes))
        counts[check.verdict] += 1
        if check.verdict != "fine":
            print(name, check.verdict, check.explanation, flush=True)
    share = (counts["fine"] + counts["saturated"]) / counts.total()
    print(f"{dict(counts)}: {share:.0%} are fine or saturated\n")


def spoiled():
    fields = [load_field(f"Confocal_{name}") for names in SETS.values() for name in names]
    frames = [field.frames[0, 128 : 128 + SIDE, 128 : 128 + SIDE].astype(float) for field in fields]
    for seed, peak in enumerate((3, 10, 30, 100, 1000), 50):
        photons = simulate.confocal_specimen((SIDE, SIDE), peak_photons=peak, seed=seed)
        frames.append(simulate.detect(photons, gain=4, offset=100, read_noise=2, seed=seed))
    print(f"| of {len(frames)} frames | {' | '.join(VERDICTS)} |\n{'|---' * (1 + len(VERDICTS))}|")
    for name, denoise in CASES.items():
        counts = Counter(nlb.check(denoise(frame)).verdict for frame in frames)
        print(f"| {name} | {' | '.join(str(counts[v] or '') for v in VERDICTS)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (real, spoiled):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
