"""Opening a large file, and the memory and time of denoising from file to file.

Usage: python benchmarks/files.py   (needs a display, Linux's /proc, and 4 GB of temporary disk)
"""

import os
import tempfile
from pathlib import Path

import napari
import numpy as np
import psutil
import tifffile
from common import peak_memory, timed

import napari_nlbayes as nlb
from napari_nlbayes import simulate
from napari_nlbayes.cli import main as command

SIDE = 512
FLAVOURS = {
    "ImageJ": {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}},
    "BigTIFF": {"bigtiff": True},
    "OME-TIFF": {"bigtiff": True, "ome": True, "metadata": {"axes": "TYX"}},
}
PHOTONS = simulate.confocal_specimen((SIDE, SIDE))


def save_series(path, length, side=SIDE, **flavour):
    exposures = [
        simulate.detect(PHOTONS[:side, :side], gain=8, offset=100, seed=seed).astype(np.uint16)
        for seed in range(8)
    ]
    planes = (exposures[number % 8] for number in range(length))
    tifffile.imwrite(path, planes, shape=(length, side, side), dtype=np.uint16, **flavour)


def opening(folder):
    viewer = napari.Viewer()

    def show(path):
        viewer.open(path, plugin="napari-nlbayes")
        viewer.dims.set_current_step(0, 5)
        viewer.screenshot(flash=False)

    def read(path):
        return np.asarray(nlb.read(path)[0].data[5])

    def measure(action, path):
        runs = []
        for _ in range(7):
            before = psutil.Process().io_counters().read_chars
            seconds = timed(action, path)[1]
            runs.append((seconds, psutil.Process().io_counters().read_chars - before))
            viewer.layers.clear()
        return np.median(runs, axis=0)

    print("| file | how | 4 MB, ms | 4 GB, ms | ratio | share read |\n|---|---|---|---|---|---|")
    small, large = folder / "small.tif", folder / "large.tif"
    for name, flavour in FLAVOURS.items():
        save_series(small, 8, **flavour)
        save_series(large, 8192, **flavour)
        for how, action in (("viewer", show), ("`read`", read)):
            (base, _), (seconds, read_bytes) = measure(action, small), measure(action, large)
            print(
                f"| {name} | {how} | {1e3 * base:.1f} | {1e3 * seconds:.1f} | "
                f"{seconds / base:.1f}× | {read_bytes / large.stat().st_size:.2%} |",
                flush=True,
            )
    large.unlink()
    viewer.close()


def streaming(folder):
    os.chdir(folder)
    for length in (10, 100):
        save_series(f"{length}.tif", length, 256, **FLAVOURS["ImageJ"])
    (stack,) = nlb.read("10.tif")
    options = ["--overwrite", "--device", "cpu"]

    def in_memory():
        return timed(nlb.denoise, stack, device="cpu")[1]

    in_memory()
    rows = []
    for output in ("out.ome.tif", "out.ome.zarr"):
        short, long = (
            peak_memory(["denoise", f"{n}.tif", "-o", output, *options]) for n in (10, 100)
        )
        arguments = ["denoise", "10.tif", "-o", output, *options]
        ratio = np.median([timed(command, arguments)[1] / in_memory() for _ in range(3)])
        rows.append(f"| {output} | {short / 1e9:.2f} | {long / 1e9:.2f} | {ratio:.2f}× |")
    print("\n| result | GB, 10 planes | GB, 100 planes | time against in memory |")
    print("|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    for part in (opening, streaming):
        with tempfile.TemporaryDirectory() as temporary:
            part(Path(temporary))
