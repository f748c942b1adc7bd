"""Bad input gets its cause, and our own faults keep their traceback."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from phantoms import phantom

import napari_nlbayes as nlb
from napari_nlbayes.cli import main
from napari_nlbayes.denoising.noise import channels


@pytest.mark.parametrize("command", ["denoise raw.tif -o out", "train raw.tif -o p.safetensors"])
def test_a_fault_of_ours_is_not_blamed_on_the_input(command, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("raw.tif", 0 * phantom((48, 48))[1])
    assert main(command.split()) == 1
    assert "The image is constant" in capsys.readouterr().err
    assert not caplog.records

    def faulty_fit(runs, *_):
        return runs[0][0] + runs[0][0][:5]

    tifffile.imwrite("raw.tif", phantom((48, 48))[1])
    monkeypatch.setattr(channels, "examine", faulty_fit)
    assert main(command.split()) == 1
    assert "Something unexpected went wrong (ValueError: operands" in capsys.readouterr().err
    assert "in faulty_fit" in caplog.text


PLANE, CENTRES = phantom((48, 48))[1], np.random.default_rng(0).random((30, 2))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nlb.denoise([PLANE, PLANE[:40]], "NYX"), "of one size"),
        (lambda: nlb.denoise("cells.tif"), r"read\(path\)"),
        (lambda: nlb.denoise([nlb.Stack(PLANE, "YX")]), "one Stack"),
        (lambda: nlb.denoise(PLANE, noise=4.0), "NoiseModel"),
        (lambda: nlb.denoise(PLANE, prior=True), "a Prior or the path"),
        (lambda: nlb.denoise(PLANE, device=0), "no device '0'"),
        (lambda: nlb.train(PLANE, noise=[{"gain": 4}]), "NoiseModel"),
        (lambda: nlb.train(PLANE, steps=1e3), r"\(steps\) must be a whole number"),
        (lambda: nlb.train(PLANE, seed=None), r"\(seed\) must be a whole number"),
        (lambda: nlb.train(PLANE, preset="nlbnn-p", architecture=nlb.Architecture()), "kind"),
        (lambda: nlb.restore_cores(CENTRES, ["dim"] * 30), "values must be numbers"),
        (lambda: nlb.restore_cores([[1, 2], [3]], [1, 2]), "centres must be numbers"),
        (lambda: nlb.restore_cores(CENTRES, np.ones(30), sweeps=1e2), "whole number"),
        (lambda: nlb.write("a.tif", PLANE), "Only a Stack"),
        (lambda: nlb.write("a.tif", nlb.Stack(PLANE, "YX"), dtype="banana"), "not banana"),
        (lambda: nlb.write("a.tif", nlb.Stack(PLANE, "YX", {"X": 0})), "above zero"),
        (lambda: nlb.write("a.tif", nlb.Stack(PLANE, "YX", channel_colours=("red",))), "rrggbb"),
        (lambda: nlb.read(Path().glob("*.tif")), "no files"),
        (lambda: nlb.read_centres("absent.csv"), "no file at"),
    ],
)
def test_a_slip_in_a_call_is_named(call, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nlb.InputError, match=cause):
        call()
    assert not list(tmp_path.iterdir())


def test_a_prior_trained_with_numpy_s_integers_can_be_saved(tmp_path):
    nlb.train(PLANE, seed=np.int64(3), steps=np.int32(1)).save(tmp_path / "p")
    assert nlb.load_prior(tmp_path / "p").provenance["seed"] == 3
