import numpy as np
import pytest
from phantoms import phantom
from scipy.ndimage import gaussian_filter, rotate, zoom
from skimage.restoration import richardson_lucy

import napari_nlbayes as nlb
from napari_nlbayes import simulate

TRUTH, NOISY = phantom((128, 128), 30)


@pytest.mark.parametrize("peak", [2, 30, 3000])
def test_raw_data_is_fine_and_the_plot_follows_the_detector(peak):
    _, noisy = phantom((128, 128), peak)
    result = nlb.denoise(noisy)
    check = nlb.check(result)
    assert check.verdict == "fine"
    np.testing.assert_allclose(check.residual, noisy - result.image, atol=2e-3)
    (channel,) = check.channels
    true_variance = nlb.NoiseModel(4, 100, 2).variance(channel.intensity)
    assert np.median(channel.variance / true_variance) == pytest.approx(1, abs=0.25)


def test_an_overstated_noise_removes_structure():
    with pytest.warns(UserWarning, match="was removed"):
        check = nlb.check(nlb.denoise(NOISY, noise=nlb.NoiseModel(16, 100, 4)))
    assert check.verdict == "structure removed"
    assert "noise that you entered" in check.explanation


def test_saturation():
    with pytest.warns(UserWarning, match="saturated"):
        check = nlb.check(nlb.denoise(NOISY.clip(max=np.quantile(NOISY, 0.95))))
    assert check.verdict == "saturated"
    assert "5% of the pixels" in check.explanation


def deconvolved(image):
    lens = gaussian_filter(np.pad([[1.0]], 5), 1.2)
    return richardson_lucy(np.pad(image - 80, 16, "reflect"), lens, 15, clip=False)[16:-16, 16:-16]


@pytest.mark.parametrize(
    "process",
    [
        deconvolved,
        lambda image: gaussian_filter(image, 1.5).round(),
        lambda image: rotate(zoom(image[:64, :64], 2, order=1), 10, reshape=False, mode="mirror"),
        lambda image: nlb.denoise(image).image,
    ],
)
def test_processed_images_are_recognised(process):
    with pytest.warns(UserWarning, match="processed"):
        assert nlb.check(nlb.denoise(process(NOISY))).verdict == "processed"


def test_the_worst_channel_gives_the_verdict_and_blank_ones_and_gaps_are_passed_over():
    image = np.stack([NOISY, 0 * NOISY, gaussian_filter(NOISY, 1.5)], axis=-1)
    image[5, 5, 0] = np.nan
    with pytest.warns(UserWarning, match="left as they are|Channel 3: .* processed"):
        check = nlb.check(nlb.denoise(image, "YXC"))
    assert [channel.verdict for channel in check.channels] == ["fine", "processed"]
    assert (check.verdict, check.residual.shape) == ("processed", image.shape)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("T3_Z6_CH1_X300_Y200_DCV_ZSTD", {"processed"}),
        ("T3_Z5_CH2_X240_Y170", {"fine", "noise left"}),
        pytest.param(
            "T3_Z5_CH2_X240_Y170",
            {"fine"},
            marks=pytest.mark.xfail(
                reason="Its clipped background has 1.3 times the model's noise."
            ),
        ),
    ],
)
def test_a_real_deconvolved_file_is_told_from_a_raw_one(real_data, name, verdicts):
    (stack,) = nlb.read(real_data / f"formats/czi/CellDivision_{name}.czi")
    assert nlb.check(nlb.denoise(stack.read_plane(stack.channels()[0][7]))).verdict in verdicts


def test_the_verdict_is_in_the_record_and_one_bad_plane_decides_it():
    _, noisy = phantom((9, 64, 64), 10)
    assert nlb.denoise(noisy, "TYX").record["verdict"] == "fine"
    noisy[7] += np.random.default_rng(1).normal(0, 6, (64, 64))
    with pytest.warns(UserWarning, match="Some noise was left in"):
        result = nlb.denoise(noisy, "TYX")
    assert (result.record["verdict"], result.record["checked_planes"]) == ("noise left", 9)


@pytest.mark.filterwarnings("ignore:Hot pixels")
@pytest.mark.parametrize("peak", [1, 30, 1000])
def test_an_understated_noise_is_not_fine(peak):
    with pytest.warns(UserWarning, match="noise that you entered"):
        result = nlb.denoise(phantom((128, 128), peak)[1], noise=nlb.NoiseModel(2, 100, 1.4))
    assert result.verdict == "noise left"


def test_a_lazy_result_has_no_verdict_until_it_is_seen():
    result = nlb.denoise(phantom((5, 48, 48))[1], "TYX", lazy=True)
    assert result.verdict is None
    assert nlb.check(result).verdict == result.verdict == "fine"


def test_noise_that_cannot_be_measured_is_said_so_and_little_is_removed():
    points = np.zeros((96, 96))
    points[4::8, 4::8] = 1e5
    noisy = np.random.default_rng(0).poisson(gaussian_filter(points, 1) + 10)
    with pytest.warns(UserWarning, match="processed|cannot be measured"):
        result = nlb.denoise(noisy)
    assert result.verdict in ("unmodelled", "processed")
    assert np.abs(result.image - noisy).max() < 0.3 * noisy.max() ** 0.5


def test_a_gain_map_that_the_image_lacks_is_not_fine():
    gain = np.random.default_rng(0).normal(4, 0.2, (128, 128))
    detector = nlb.detector_from_maps(100 + 0 * gain, gain, 4 + 0 * gain)
    with pytest.warns(UserWarning, match="gain map"):
        assert nlb.denoise(phantom((128, 128), 300)[1], noise=detector).verdict == "unmodelled"


@pytest.mark.parametrize("seed", range(3))
def test_a_dim_stack_of_small_planes_is_fine(seed):
    photons = simulate.confocal_specimen((96, 96))
    noisy = simulate.detect(np.stack([3 * photons / photons.max()] * 12), seed=seed)
    assert nlb.denoise(noisy, "TYX").verdict == "fine"
