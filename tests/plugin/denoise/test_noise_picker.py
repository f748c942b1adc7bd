"""Known noise is seen, is used as entered, and ends with the images that it was for."""

import numpy as np
import pytest
import tifffile
from phantoms import phantom

import napari_nlbayes as nlb
from napari_nlbayes import simulate
from napari_nlbayes.core.jobs import finish

PLUGIN = "napari-nlbayes"


def enter(widget, *rows):
    noise = widget.options.noise
    noise.is_known.value, noise.table.channels.value = True, len(rows)
    for fields, texts in zip(noise.table.rows, rows, strict=True):
        for field, text in zip(fields, texts.split(), strict=True):
            field.value = text
    return noise


def test_each_channel_s_values_are_used_and_repeated_as_entered(viewer, dock, run, qtbot, tmp_path):
    nlb.write(tmp_path / "a.tif", nlb.Stack(phantom((2, 32, 32))[1].astype("u2"), "CYX"))
    viewer.open(tmp_path / "a.tif", plugin=PLUGIN)
    widget = dock("Denoise")
    noise = enter(widget, "4.1234567 100.125 3", "5,5 99 1.5e-7")
    widget.controls["keep_defects"].value = widget.previewing.value = True
    qtbot.waitUntil(lambda: len(viewer.layers) == 4, timeout=60_000)
    message, copied = run(widget), widget.copy_button._run
    assert noise.summary.isVisible()
    for text in (noise.summary.text(), message, finish(copied.methods())):
        assert "gain 4.1234567, offset 100.125, read noise 3" in text
        assert "gain 5.5, offset 99, read noise 1.5e-07" in text
    assert viewer.layers[-1].metadata["nlbayes"]["noise"][0]["gain"] == 5.5
    python, command = finish(copied.python()), finish(copied.command())
    assert (
        "noise=[nlb.NoiseModel(4.1234567, 100.125, 3), nlb.NoiseModel(5.5, 99, 1.5e-07)]" in python
    )
    assert "keep_defects=True" in python
    assert "--keep-defects" in command
    assert "--gain=4.1234567,5.5" in command


def test_entered_values_end_with_their_images(viewer, dock, tmp_path):
    viewer.add_image(np.ones((8, 8)))
    batch = dock("Batch")
    widgets = dock("Denoise"), dock("Train prior"), batch.denoising
    batch.images.value = tmp_path / "first"
    pickers = [enter(widget, "2 100 3") for widget in widgets]
    viewer.layers.clear()
    viewer.add_image(np.ones((8, 8)))
    batch.images.value = tmp_path / "second"
    for noise in pickers:
        assert noise.chosen() is None
        assert "for other images" in noise.summary.text()
        assert not noise.notice.isHidden()
        noise.reuse_button.native.click()
        assert noise.chosen() == nlb.NoiseModel(2, 100, 3)


def test_measure_save_use_and_drop(viewer, dock, run, click, saves_to, tmp_path):
    dark, movie = (
        simulate.detect(np.full((12, 48, 48), photons), gain=2, offset=100, read_noise=3)
        for photons in (0, 40)
    )
    tifffile.imwrite(tmp_path / "dark.tif", dark)
    viewer.add_image(movie)
    widget = dock("Denoise")
    noise = widget.options.noise
    noise.calibrate_button.native.click()
    assert run(noise.dialog) == "Choose the dark frames first."
    dark_field, movie_field = next(iter(noise.dialog.images.values()))
    dark_field.file.value, movie_field.value = tmp_path / "dark.tif", movie_field.choices[1]
    assert run(noise.dialog).startswith("Calibration: gain")
    click(noise.dialog.save_button)
    assert noise.chosen().models[0].gain == pytest.approx(2, rel=0.04)

    viewer.add_image(movie[0])
    assert "Calibration “saved”: gain" in run(widget)
    copied = widget.copy_button._run
    assert f"noise=nlb.load_detector({str(saves_to)!r})" in finish(copied.python())
    nlb.Detector([nlb.NoiseModel(7)]).save(saves_to)
    with pytest.raises(nlb.InputError, match="has changed"):
        finish(copied.python())

    viewer.open(saves_to.rename(tmp_path / "dropped.safetensors"), plugin=PLUGIN)
    assert noise.summary.text() == "Calibration “dropped”: gain 7, offset 0, read noise 0."
    assert widget.prior.chosen()["prior"] is None
