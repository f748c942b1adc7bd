"""The widget's routes give the pixels and the record of the Python call."""

import dask.array
import numpy as np
import pytest
from phantoms import phantom
from qtpy.QtWidgets import QFileDialog

import napari_nlbayes as nlb
from napari_nlbayes.denoising.noise import channels
from napari_nlbayes.plugin.denoise.priors import TRAIN

NOISY = phantom((6, 40, 44))[1].astype(np.float32)
NOISY[5, 3, 4:6] = np.nan


def denoise_to_a_file(widget, path, qtbot, monkeypatch):
    monkeypatch.setattr(QFileDialog, "exec", lambda dialog: True)
    monkeypatch.setattr(QFileDialog, "selectedFiles", lambda dialog: [str(path)])
    widget.file_button.native.click()
    qtbot.waitUntil(lambda: not widget.panel.is_busy, timeout=120_000)


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize("route", ["in memory", "lazy", "to a file"])
def test_a_saved_layer_equals_the_call(viewer, dock, run, qtbot, tmp_path, monkeypatch, route):
    with pytest.warns(UserWarning, match="NaN|CPU took over"):
        expected = nlb.denoise(NOISY, "ZYX")
    data = dask.array.from_array(NOISY, (1, -1, -1)) if route == "lazy" else NOISY
    viewer.add_image(data, name="cells", contrast_limits=(0, 300))
    widget, direct = dock("Denoise"), tmp_path / "direct.tif"
    if route == "to a file":
        denoise_to_a_file(widget, direct, qtbot, monkeypatch)
        assert nlb.read(direct)[0].record == {**expected.record, "source": "cells"}
    else:
        run(widget)
    result = viewer.layers["cells denoised"]
    qtbot.waitUntil(lambda: result.visible, timeout=120_000)
    result.save(str(tmp_path / "saved.ome.tif"), plugin="napari-nlbayes")
    (saved,) = nlb.read(tmp_path / "saved.ome.tif")
    np.testing.assert_array_equal(saved.data, expected.image)
    assert saved.record == {**expected.record, "source": "cells"}


def test_training_on_channels_fits_each_once(viewer, dock, run, tmp_path, monkeypatch):
    nlb.write(tmp_path / "raw.tif", nlb.Stack(NOISY[:2], "CYX"))
    viewer.open(tmp_path / "raw.tif", plugin="napari-nlbayes")
    fits, fit = [], channels.examine
    monkeypatch.setattr(channels, "examine", lambda *sample: fits.append(1) or fit(*sample))
    widget = dock("Denoise")
    widget.prior.value, widget.controls["training_steps"].value = TRAIN, 1
    assert (run(widget), len(fits)) == (
        "Added 2 layers.\nraw.tif is fine: what was removed looks like noise.",
        2,
    )


def test_channels_have_the_same_records_by_way_of_a_file(
    viewer, dock, run, qtbot, tmp_path, monkeypatch
):
    nlb.write(tmp_path / "raw.tif", nlb.Stack(NOISY[4:], "CYX"))
    viewer.open(tmp_path / "raw.tif", plugin="napari-nlbayes")
    run(widget := dock("Denoise"))
    denoise_to_a_file(widget, tmp_path / "direct.tif", qtbot, monkeypatch)
    records = [layer.metadata["nlbayes"] for layer in viewer.layers[2:]]
    assert records[:2] == records[2:]
    assert [len(record["notes"]) for record in records] == [0, 1, 0, 1]


def test_the_widget_gives_the_verdict_and_offers_the_defects(viewer, dock, run):
    noisy = phantom((64, 64))[1]
    noisy[20, 30] = 9000
    viewer.add_image(noisy, name="cells", scale=(2, 2))
    widget = dock("Denoise")
    run(widget)
    assert "cells is fine: what was removed looks like noise." in widget.panel.message.text()
    assert "cosmic rays were filled in: 1 in all" in widget.panel.message.text()
    widget.check.defects_button.native.click()
    layer = viewer.layers["cells defects"]
    assert (np.argwhere(np.asarray(layer.data)).tolist(), list(layer.scale)) == ([[20, 30]], [2, 2])


def test_error_bars_go_to_a_file_beside_the_result(viewer, dock, qtbot, tmp_path, monkeypatch):
    viewer.add_image(NOISY[:5], name="cells")
    (widget := dock("Denoise")).uncertainty.value = True
    (tmp_path / "taken_sd.tif").write_text("mine")
    denoise_to_a_file(widget, tmp_path / "taken.tif", qtbot, monkeypatch)
    assert "taken_sd.tif already exists" in widget.panel.message.text()
    denoise_to_a_file(widget, tmp_path / "direct.tif", qtbot, monkeypatch)
    expected = nlb.denoise(NOISY[:5], "ZYX", uncertainty=True).std
    np.testing.assert_array_equal(nlb.read(tmp_path / "direct_sd.tif")[0].data, expected)
    np.testing.assert_array_equal(viewer.layers["cells SD"].data, expected)
