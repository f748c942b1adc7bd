"""Lazy results, and the noise fit that makes planes independent of their grouping."""

import dask.array
import numpy as np
import pytest
from phantoms import CountingStack, phantom, rmse

import napari_nlbayes as nlb
from napari_nlbayes import simulate


@pytest.mark.parametrize("chunks", [-1, 1, (3, 17, 2, 25)])
def test_chunking_never_changes_the_result(prior, chunks):
    noisy = phantom((5, 2, 40, 40))[1].swapaxes(1, 2)
    expected = nlb.denoise(noisy, "ZYCX", prior, uncertainty=True)
    chunked = dask.array.from_array(noisy, (1, -1, 1, -1) if chunks == 1 else chunks)
    lazy = nlb.denoise(chunked, "ZYCX", prior, uncertainty=True, lazy=True)
    np.testing.assert_array_equal(np.asarray(lazy.image), expected.image, strict=True)
    np.testing.assert_array_equal(np.asarray(lazy.std), expected.std)


def test_a_lazy_result_computes_only_what_is_used(prior):
    source = CountingStack(2000, 64)
    result = nlb.denoise(source, "TYX", prior, lazy=True, adjacent_planes=False)
    source.reads.clear()
    for _ in range(2):
        np.asarray(result.image[1234])
    assert source.reads == [1234]


def z_stack(gains, seed=0):
    photons = simulate.confocal_specimen((len(gains), 128, 128), seed=seed) + 0.2
    gains = np.asarray(gains)[:, None, None]
    # The gain is raised just enough to make up for the light lost.
    photons *= gains.min() / gains
    return gains * photons + 100, simulate.detect(photons, gain=gains, offset=100, read_noise=2)


@pytest.mark.parametrize("gains", [np.geomspace(2, 12, 16), np.linspace(9, 3, 6)])
def test_the_fit_follows_a_gain_ramped_with_depth(prior, gains):
    truth, noisy = z_stack(gains)
    result = nlb.denoise(noisy, "ZYX", prior)
    (by_slice,) = result.record["noise_by_slice"]
    np.testing.assert_allclose([model["gain"] for model in by_slice], gains, rtol=0.15)
    with pytest.warns(UserWarning, match="noise that you entered"):
        one_gain = nlb.denoise(noisy, "ZYX", prior, noise=result.noise[0])
    assert rmse(result.image, truth) < rmse(one_gain.image, truth)


@pytest.mark.parametrize("seed", range(3))
def test_light_lost_with_depth_is_no_ramp(prior, seed):
    photons = simulate.confocal_specimen((12, 96, 96), seed=seed)
    photons *= np.geomspace(1, 0.01, 12)[:, None, None]
    noisy = simulate.detect(photons, gain=4, offset=100, read_noise=2, seed=seed)
    assert nlb.denoise(noisy, "ZYX", prior, lazy=True).record["noise_by_slice"] == [[]]


def test_a_dask_array_with_keys_of_the_user_s_own(prior):
    _, noisy = phantom((40, 40))
    plane = dask.delayed(np.copy)(noisy, dask_key_name=("plane", 0))
    result = nlb.denoise(dask.array.from_delayed(plane, noisy.shape, noisy.dtype), prior=prior)
    np.testing.assert_array_equal(result.image, nlb.denoise(noisy, prior=prior).image)
