"""What Copy puts on the clipboard is run, and must give the widget's result."""

import shlex
import sys

import numpy as np
import pandas as pd
import pytest
from phantoms import phantom

import napari_nlbayes as nlb
from napari_nlbayes.cli import main
from napari_nlbayes.plugin.denoise.priors import TRAIN
from napari_nlbayes.plugin.denoise.train_widget import FOLDER

PLUGIN = "napari-nlbayes"
CELLS = nlb.Stack(phantom((2, 3, 40, 48))[1].astype(np.uint16), "ZCYX")


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "raw" / "it's a & b; µ.ome.tif"
    path.parent.mkdir()
    nlb.write(path, CELLS)
    return path


@pytest.fixture
def as_python(copy, viewer):
    def execute(widget):
        names = {"viewer": viewer}
        exec(copy(widget, "python"), names)
        return names

    return execute


@pytest.fixture
def as_command(copy):
    def execute(widget):
        program, *words = shlex.split(copy(widget, "command"), posix=sys.platform != "win32")
        assert (program, main([word.strip('"') for word in words])) == ("nlbayes", 0)

    return execute


def test_all_channels_with_a_prior_trained_on_them(
    viewer, dock, run, raw, copy, as_python, as_command, saves_to
):
    viewer.open(raw, plugin=PLUGIN)
    widget = dock("Denoise")
    widget.prior.value, widget.controls["training_steps"].value, widget.axes.value = (
        TRAIN,
        10,
        "TYX",
    )
    assert run(widget).startswith("Added 3 layers.")
    shown = np.stack([layer.data for layer in viewer.layers[3:]], axis=1)
    np.testing.assert_array_equal(as_python(widget)["result"].image, shown)
    as_command(widget)
    (saved,) = nlb.read("it's a & b; µ_denoised.ome.tif")
    np.testing.assert_array_equal(saved.data, shown)
    methods = copy(widget, "methods")
    assert nlb.load_prior(saves_to).checksum[:12] in methods
    assert "arXiv:2003.11177" in methods
    assert "Adjacent planes" in methods


@pytest.mark.filterwarnings("ignore:Faint structure was removed")
def test_one_channel_with_known_noise(viewer, dock, run, raw, copy, as_python, as_command):
    layers = viewer.open(raw, plugin=PLUGIN)
    widget = dock("Denoise")
    widget.layers.value, widget.uncertainty.value = [layers[1]], True
    widget.options.known_noise.value, widget.options.gain.value = True, 4.25
    widget.options.offset.value = -3
    run(widget)
    image, std = (layer.data for layer in viewer.layers[3:])
    result = as_python(widget)["result"]
    np.testing.assert_array_equal([result.image[:, 0], result.std[:, 0]], [image, std])
    as_command(widget)
    np.testing.assert_array_equal(nlb.read("it's a & b; µ_denoised.ome.tif")[0].data[:, 1], image)
    assert "built-in convolutional network" in copy(widget, "methods")
    assert "set to the detector's (Channel 2: gain 4.25" in copy(widget, "methods")


@pytest.mark.filterwarnings("ignore:Hot pixels")
def test_an_edited_layer_is_not_taken_for_its_file(viewer, dock, run, raw, copy, as_python):
    layers = viewer.open(raw, plugin=PLUGIN)
    layers[0].data[1, 5, 5], layers[0].name = 999, "'); import os #\n"
    widget = dock("Denoise")
    run(widget)
    shown = np.stack([layer.data for layer in viewer.layers[3:]], axis=1)
    np.testing.assert_array_equal(as_python(widget)["result"].image, shown)
    assert not copy(widget, "command")
    assert "A command needs a file" in widget.panel.message.text()


@pytest.mark.parametrize("source", ["layers", "folder"])
def test_training(viewer, dock, run, raw, copy, as_python, as_command, source, tmp_path):
    viewer.open(raw, plugin=PLUGIN)
    widget = dock("Train prior")
    widget.controls["steps"].value, widget.controls["seed"].value = 10, 7
    widget.controls["patch"].value = 3
    if source == "folder":
        widget.source.value, widget.folder.value = FOLDER, raw.parent
    run(widget)
    as_command(widget)
    assert nlb.load_prior("prior.safetensors").checksum == widget.prior.checksum
    (tmp_path / "prior.safetensors").unlink()
    repeated = as_python(widget).get("prior") or nlb.load_prior("prior.safetensors")
    assert repeated.checksum == widget.prior.checksum
    assert "seed 7. The weights of step 20 of 20" in copy(widget, "methods")


def test_a_command_would_train_on_unticked_channels_too(viewer, dock, run, raw, copy, as_python):
    layers = viewer.open(raw, plugin=PLUGIN)
    widget = dock("Train prior")
    widget.layers.value, widget.controls["steps"].value = layers[::2], 10
    widget.controls["patch"].value = 3
    run(widget)
    assert as_python(widget)["prior"].checksum == widget.prior.checksum
    assert not copy(widget, "command")
    assert "would differ" in widget.panel.message.text()


def test_training_with_a_calibration(viewer, dock, run, raw, copy, as_command, tmp_path):
    nlb.Detector([nlb.NoiseModel(4.12345, 100, n) for n in (1, 2, 3)]).save("camera")
    viewer.open(raw, plugin=PLUGIN)
    widget = dock("Train prior")
    widget.controls["steps"].value, widget.controls["patch"].value = 2, 3
    widget.options.noise.use_file(tmp_path / "camera")
    assert "Channel 3: gain 4.12345" in run(widget)
    assert "gain 4.12345, offset 100, read noise 3), from a calibration" in copy(widget, "methods")
    as_command(widget)
    assert nlb.load_prior("prior.safetensors").checksum == widget.prior.checksum


def test_a_batch(dock, run, raw, copy, as_python, as_command):
    widget = dock("Batch")
    widget.images.value, widget.denoising.controls["keep_type"].value = raw.parent, True
    widget.denoising.controls["keep_defects"].value = True
    run(widget)
    assert "--keep-defects" in copy(widget, "command")
    assert "estimated from each channel" in copy(widget, "methods")
    path = widget.outcomes[0].result
    expected = nlb.read(path)[0].data
    for repeat in (as_python, as_command):
        path.unlink()
        repeat(widget)
        np.testing.assert_array_equal(nlb.read(path)[0].data, expected, strict=True)


@pytest.mark.usefixtures("raw", "saves_to")
def test_fibres(viewer, dock, run, video, copy, as_python, as_command):
    nlb.write("lung.tif", nlb.Stack(video.frames[:2], "TYX"))
    viewer.add_image(video.flat, name="flat")
    viewer.open("lung.tif", plugin=PLUGIN)
    widget = dock("Fibre outliers")
    widget.controls["seed"].value, widget.controls["align"].value = 3, False
    run(widget)
    widget.review.threshold.value = 0.8
    names = as_python(widget)
    pd.testing.assert_frame_equal(names["objects"], widget.review.table)
    np.testing.assert_array_equal(names["restored"].image, viewer.layers[2].data)
    as_command(widget)
    table = pd.read_csv("lung_outliers/objects.csv")
    np.testing.assert_allclose(table["probability"], widget.review.table["probability"], rtol=1e-6)
    assert "flat-field correction" in copy(widget, "methods")
    assert "seed 3" in copy(widget, "methods")
