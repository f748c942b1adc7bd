"""The peak memory of `nlbayes fibres` on a short and a long video. Each run is a process.

Usage: NLBAYES_DATA=folder python benchmarks/fibre_memory.py   (Linux; 17 GB of temporary disk)
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import tifffile
from common import data_folder
from rods import read_plane

COMMAND = "import sys; from napari_nlbayes.cli import main; sys.exit(main())"


def frames(count):
    """Play the real frames of `usaf_shift12` back and forth."""
    paths = sorted(data_folder("fibre", "usaf_shift12").glob("*.tif"))
    real = [read_plane("usaf_shift12", path.name).astype(np.uint8) for path in paths]
    real += real[-2:0:-1]
    return (real[number % len(real)] for number in range(count))


def save_tiff(path, count):
    with tifffile.TiffWriter(path) as file:
        for frame in frames(count):
            file.write(frame, contiguous=True)


def save_avi(path, count):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("rawvideo", 20)
        (stream.height, stream.width), stream.pix_fmt = next(frames(1)).shape, "gray"
        for frame in frames(count):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))


def peak_megabytes(save, name, count, *options):
    with tempfile.TemporaryDirectory() as folder:
        save(video := Path(folder, name), count)
        flat = data_folder("fibre", "usaf", "flat.tif")
        arguments = "fibres", video, "-o", Path(folder, "results"), "--flat", flat, *options
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        run = subprocess.Popen([sys.executable, "-c", COMMAND, *arguments], **quiet)
        _, status, usage = os.wait4(run.pid, 0)
        assert status == 0
        return usage.ru_maxrss / 1024


if __name__ == "__main__":
    # So that neither run compiles.
    peak_megabytes(save_tiff, "video.tif", 10)
    for case in ((save_tiff, "video.tif", ()), (save_avi, "video.avi", ("--no-pictures",))):
        short, long = (peak_megabytes(*case[:2], count, *case[2]) for count in (100, 1000))
        print(f"{case[1]}: {short:.0f} MB and {long:.0f} MB, {long / short - 1:+.0%}", flush=True)
