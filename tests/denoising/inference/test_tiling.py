"""Tiles, devices, and what happens when a device fails."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from phantoms import decibels_gained, phantom

import napari_nlbayes as nlb
from napari_nlbayes.denoising import api as pipeline
from napari_nlbayes.denoising import hardware as devices
from napari_nlbayes.denoising.hardware import CPU
from napari_nlbayes.denoising.inference.tiling import PlaneDenoiser
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.priors.compact.solvers import CompiledBackend, TorchBackend
from napari_nlbayes.jobs import finish

GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} device"))
    for name, present in (
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.backends.mps.is_available()),
    )
]


def average(backend, frames):
    first, *others = phantom((frames, 200, 333))[1]
    adjacent = [(("T", 1), other) for other in others]
    plane = NoisyPlane(first, nlb.NoiseModel(4, 100, 2), backend.prior.geometry, adjacent)
    with closing(PlaneDenoiser(backend)) as denoiser:
        return finish(denoiser.average(plane, uncertainty=True))


@pytest.mark.parametrize("frames", [1, 3])
def test_tiled_and_compiled_equals_untiled_and_plain(prior, frames):
    untiled = average(TorchBackend(prior, CPU, tile_side=400), frames)
    # In normalised units the noise SD is 0.4 at the least.
    np.testing.assert_allclose(
        average(CompiledBackend(prior, tile_side=64), frames), untiled, rtol=1e-3, atol=1e-3
    )
    np.testing.assert_allclose(
        average(CompiledBackend(prior), frames), untiled, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_trains_and_agrees_with_the_cpu(device):
    truth, noisy = phantom((200, 333))
    result = nlb.denoise(noisy, device=device, uncertainty=True, training_steps=300)
    assert result.record["device"] == result.prior.provenance["device"] == device
    assert decibels_gained(result.image, noisy, truth) > 7
    on_cpu = nlb.denoise(
        noisy, prior=result.prior, device="cpu", precision="float32", uncertainty=True
    )
    np.testing.assert_allclose(result.image, on_cpu.image, atol=0.02)
    np.testing.assert_allclose(result.std, on_cpu.std, atol=0.02)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """torch's meta device, which holds no data and so lacks most operations."""
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("meta"))


@pytest.mark.parametrize(("largest", "note"), [(140, "smaller tiles"), (10, "CPU took over")])
def test_running_out_of_memory(prior, monkeypatch, largest, note):
    _, noisy = phantom((150, 150))
    expected = nlb.denoise(noisy, prior=prior, device="cpu", precision="float32").image
    solve = TorchBackend.sum_patches

    def solve_if_small(self, window, uncertainty):
        if max(window.tile_shape) > largest:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return solve(TorchBackend(prior, CPU), window, uncertainty)

    monkeypatch.setattr(TorchBackend, "sum_patches", solve_if_small)
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("meta"))
    with pytest.warns(UserWarning, match=note):
        result = nlb.denoise(noisy, prior=prior)
    np.testing.assert_allclose(result.image, expected, atol=0.01)


@pytest.mark.usefixtures("pretend_gpu")
def test_the_cpu_takes_over_from_a_device_that_lacks_an_operation():
    truth, noisy = phantom((64, 64))
    with pytest.warns(UserWarning, match="meta device failed .* CPU took over"):
        result = nlb.denoise(noisy, training_steps=60)
    assert result.record["device"] == result.prior.provenance["device"] == "cpu"
    assert decibels_gained(result.image, noisy, truth) > 4


def test_bfloat16_costs_next_to_nothing():
    truth, noisy = phantom((2, 96, 96))
    exact, rounded = (
        nlb.denoise(noisy, "TYX", device="cpu", precision=p) for p in ("float32", "bfloat16")
    )
    assert (rounded.image != exact.image).any()
    assert abs(decibels_gained(rounded.image, exact.image, truth)) < 0.02


def test_an_absent_device_is_refused(prior):
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        nlb.denoise(phantom((32, 32))[1], prior=prior, device="cuda:99")


def test_concurrent_runs_agree_and_leave_torch_s_threads_alone(prior):
    _, noisy = phantom((150, 150))
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        images = list(pool.map(lambda _: nlb.denoise(noisy, prior=prior).image, range(3)))
    np.testing.assert_array_equal(images[0], images[1])
    np.testing.assert_array_equal(images[0], images[2])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == threads


def test_closing_a_job_stops_its_threads_within_a_tile_each(prior, monkeypatch):
    solved, solve = [], CompiledBackend.sum_patches
    monkeypatch.setattr(
        CompiledBackend, "sum_patches", lambda *args: solved.append(1) or solve(*args)
    )
    before = set(threading.enumerate())
    stack = nlb.Stack(np.tile(phantom((128, 128))[1], (16, 16)), "YX")
    job = pipeline.denoise_job(stack, prior, pipeline.DenoiseSettings(device="cpu"))
    while not next(job).fraction:
        pass
    job.close()
    at_close = len(solved)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert len(solved) <= at_close + torch.get_num_threads()
