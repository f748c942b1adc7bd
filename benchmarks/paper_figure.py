"""The paper's Figure 3 with the compact network: patch size, k, and local against non-local.

Each network is trained from scratch on the twelve noisy BPAE test frames, and scored on the
first frame of each colour.
There is no other context: no texture features, no adjacent planes and no non-local pass.

Usage: NLBAYES_DATA=folder python benchmarks/paper_figure.py FIGURE.png [--steps N]
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from fmd import SETS, load_field

import napari_nlbayes as nlb

PATCHES, NEIGHBOURS = (1, 3, 5, 7), (4, 8, 16)
# With 5×5 patches, a ring of 5 is the eight adjacent patches of the paper's local variant.
GEOMETRY = nlb.Geometry(ring=5, search_radius=16, adjacent_planes=0, group=0, surroundings=False)


def measure(fields, patch, neighbours, steps):
    """Return the PSNR of each colour."""
    frames = [frame for field in fields for frame in field.frames]
    geometry = GEOMETRY.sized(patch, neighbours)
    prior = nlb.train(frames, geometry=geometry, steps=steps, from_scratch=True)
    scores = [field.score(nlb.denoise(field.frames[0], prior=prior).image)[0] for field in fields]
    cells = " | ".join(f"{score:.3f}" for score in (*scores, np.mean(scores)))
    print(f"| {patch} | {neighbours} | {cells} |", flush=True)
    return np.array(scores)


def draw(scores, path):
    figure, (sizes, reach) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for k in NEIGHBOURS:
        sizes.plot(PATCHES, [scores[p, k].mean() for p in PATCHES], "o-", label=f"k = {k}")
    sizes.set(xticks=PATCHES, xlabel="patch size", ylabel="PSNR on BPAE, dB", title="(a)")
    sizes.legend(frameon=False)
    bars = reach.bar(SETS["BPAE"], scores[5, 8] - scores[5, 0], width=0.5)
    pairs = zip(scores[5, 0], scores[5, 8], strict=True)
    reach.bar_label(bars, [f"{local:.2f} → {other:.2f}" for local, other in pairs], padding=2)
    reach.axhline(0, color="black", linewidth=0.8)
    reach.set(ylabel="non-local less local, dB", title="(b) patch size 5, k = 8")
    reach.margins(y=0.25)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("figure")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    fields = [load_field(f"Confocal_{name}") for name in SETS["BPAE"]]
    print(f"| patch | k | {' | '.join(SETS['BPAE'])} | mean |\n{'|---' * 6}|")
    settings = [(5, 0), *((patch, k) for patch in PATCHES for k in NEIGHBOURS)]
    draw({each: measure(fields, *each, options.steps) for each in settings}, options.figure)


if __name__ == "__main__":
    main()
