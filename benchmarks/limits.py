"""The method's weak points: error bars, small spots, non-local patches and correlated noise.

Usage: NLBAYES_DATA=folder python benchmarks/limits.py
"""

import numpy as np
from fmd import load_field
from scipy.ndimage import gaussian_filter, maximum_filter

import napari_nlbayes as nlb
from napari_nlbayes import simulate

BACKGROUND_PHOTONS = 10


def spot_flux(prior, peak_sds):
    """Return the share of flux kept in 3×3 boxes around spots of σ = 1 px."""
    centres = np.zeros((512, 512))
    centres[16::32, 16::32] = 1
    spots = gaussian_filter(centres, 1)
    spots *= peak_sds * BACKGROUND_PHOTONS**0.5 / spots.max()
    restored = nlb.denoise(simulate.detect(BACKGROUND_PHOTONS + spots), prior=prior).image
    boxes = maximum_filter(centres, 3) > 0
    return (restored[boxes] - BACKGROUND_PHOTONS).sum() / spots[boxes].sum()


def main():
    widefield = load_field("WideField_BPAE_G", "train")
    truth = simulate.confocal_specimen((512, 512)) + 0.5
    noisy = simulate.detect(truth, read_noise=0.3)
    result = nlb.denoise(noisy, uncertainty=True)
    covered = np.abs(result.image - truth) < 1.96 * result.std
    slope = np.hypot(*np.gradient(truth))
    edges = slope > np.quantile(slope, 0.95)
    print(f"95% intervals cover {covered.mean():.1%}; on edges {covered[edges].mean():.1%}")

    without_spots = nlb.train(load_field("TwoPhoton_BPAE_B", "train").frames[0])
    for name, prior in (("cells with vesicles", result.prior), ("nuclei", without_spots)):
        kept = ", ".join(f"{spot_flux(prior, sds):.0%} at {sds} SDs" for sds in (2, 4, 8, 16))
        print(f"Spot flux kept by a prior trained on {name}: {kept}")

    field = load_field("TwoPhoton_BPAE_G", "train")
    for neighbours in (0, 8):
        prior = nlb.train(field.frames, "NYX", geometry=nlb.Geometry(neighbours=neighbours))
        scores = [field.score(nlb.denoise(frame, prior=prior).image)[0] for frame in field.frames]
        print(f"Two-photon field with {neighbours} neighbours: {np.mean(scores):.2f} dB")

    frame = widefield.frames[0]
    before, after = (widefield.score(image)[0] for image in (frame, nlb.denoise(frame).image))
    print(f"Correlated widefield noise: {before:.2f} dB raw, {after:.2f} dB denoised")


if __name__ == "__main__":
    main()
