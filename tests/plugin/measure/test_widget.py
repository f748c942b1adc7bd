"""Measure, with layers from napari's own buttons."""

import numpy as np
import pandas as pd
import pytest
from phantoms import phantom
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QPushButton

import napari_nlbayes as nlb
from napari_nlbayes.plugin.measure.options import REGION

PLUGIN = "napari-nlbayes"
MASK = np.zeros((48, 64), np.uint8)
MASK[10:20, 30:40] = 1
CORNERS = np.array([[9.5, 29.5], [9.5, 39.5], [19.5, 39.5], [19.5, 29.5]])
VALUES = ["raw_mean", "raw_standard_error", "mean", "standard_error", "area_um2"]


@pytest.fixture
def new_layer(viewer):
    def press(kind):
        buttons = viewer.window.main_menu.window().findChildren(QPushButton)
        next(own for own in buttons if own.property("mode") == f"new_{kind}").click()
        return viewer.layers[-1]

    return press


@pytest.fixture
def denoised(viewer, dock, run, tmp_path):
    def open_and_denoise(axes, shape, uncertainty=False):
        sizes, names = {"Z": 0.3, "Y": 0.1, "X": 0.1}, ("DAPI", "<b>GFP") if "C" in axes else ()
        noisy = phantom((*shape, 48, 64))[1].astype(np.float32)
        stack = nlb.Stack(noisy, axes, {a: sizes[a] for a in axes if a in sizes}, names, "", 0.5)
        nlb.write(tmp_path / "cells.tif", stack)
        viewer.open(tmp_path / "cells.tif", plugin=PLUGIN)
        widget = dock("Denoise")
        widget.uncertainty.value = uncertainty
        run(widget)
        return noisy

    return open_and_denoise


def click_row(qtbot, widget, row):
    view = widget.results.view
    view.scrollTo(index := view.model().index(row, 0))
    qtbot.mouseClick(
        view.viewport(), Qt.MouseButton.LeftButton, pos=view.visualRect(index).center()
    )


def draw(layer, *place):
    if hasattr(layer, "paint"):
        layer.data[(*place, slice(None), slice(None))] = MASK
    else:
        layer.add_rectangles(np.column_stack([np.tile(place, (4, 1)), CORNERS]))


@pytest.mark.parametrize("kind", ["shapes", "labels"])
def test_a_region_drawn_on_one_frame_gives_a_trace_of_every_channel(
    viewer, denoised, dock, new_layer, run, qtbot, kind
):
    noisy = denoised("TCYX", (10, 2))
    widget = dock("Measure")
    assert widget.run_button.tooltip.startswith("Add a Points, Shapes or Labels layer")
    draw(layer := new_layer(kind), 4)
    assert run(widget).startswith("Publish the raw mean")
    table = widget.table
    assert table.channel.tolist() == ["DAPI"] * 10 + ["<b>GFP"] * 10
    assert (set(table.image), table.time_s.max()) == ({"cells.tif"}, 4.5)
    np.testing.assert_allclose(table.raw_mean, noisy[..., MASK > 0].mean(-1).T.ravel(), rtol=1e-6)
    plot = widget.results.plot.content
    assert [label.text for _, label in plot.legend.items] == ["DAPI", "&lt;b&gt;GFP"]

    viewer.dims.set_current_step(0, 8)
    click_row(qtbot, widget, 2)
    assert (viewer.dims.current_step[0], viewer.layers.selection.active) == (4, layer)
    assert kind == "labels" or layer.selected_data == {0}
    np.testing.assert_array_equal(plot.listDataItems()[-1].getData()[1], table.raw_mean[:10])

    widget.results.relative.value, widget.results.baseline.value = True, 3
    light = table.raw_mean[:10] - table.dark_level[:10]
    np.testing.assert_allclose(widget.table.raw_dff[:10], light / light[:3].mean() - 1, atol=1e-9)


def test_slices_are_measured_as_chosen(denoised, dock, new_layer, run):
    denoised("ZYX", (5,))
    widget = dock("Measure")
    new_layer("points").add([[3, 20, 30]])
    widget.fields.radius.value = 2
    found = []
    for choice in widget.fields.slices.choices:
        widget.fields.slices.value = choice
        run(widget)
        found.append((widget.table.z.tolist(), set(widget.table.pixels)))
    assert found == [([0, 1, 2, 3, 4], {13}), ([2], {65}), ([3], {13})]


def test_a_mask_with_no_pixel_size_is_put_over_the_image(viewer, denoised, dock, run):
    noisy = denoised("ZYX", (2,))
    mask = viewer.add_labels(MASK)
    widget = dock("Measure")
    assert "was put over the image" in run(widget)
    np.testing.assert_allclose(widget.table.raw_mean, noisy[:, MASK > 0].mean(-1), rtol=1e-6)
    assert mask.scale == pytest.approx([0.1, 0.1])


def test_labels_of_another_scale_measure_what_they_are_drawn_over(viewer, dock, run):
    raw = viewer.add_image(phantom((2, 48, 48))[1], scale=(1, 0.5, 0.5), axis_labels=tuple("TYX"))
    (denoise := dock("Denoise")).uncertainty.value = True
    run(denoise)
    coarse = np.zeros((24, 24), np.uint8)
    coarse[3:9, 10:20] = 4
    viewer.add_labels(coarse, translate=(0.25, 0.25))
    run(widget := dock("Measure"))
    result = nlb.denoise(raw.data, "TYX", uncertainty=True)
    expected = nlb.measure_regions(result, np.kron(coarse, np.ones((2, 2), int)))
    pd.testing.assert_frame_equal(widget.table[VALUES], expected[VALUES])


def test_channels_that_were_denoised_one_by_one_share_a_table(viewer, dock, run):
    denoise = dock("Denoise")
    for layer in viewer.add_image(phantom((2, 48, 64))[1], channel_axis=0, name=["red", "green"]):
        denoise.layers.value = [layer]
        run(denoise)
    run(denoise)
    viewer.add_labels(MASK)
    run(widget := dock("Measure"))
    assert widget.table.channel.tolist() == ["red", "green"]


@pytest.mark.parametrize("opened", [["result"], ["result", "cells"]])
def test_saved_files_give_the_same_table(viewer, denoised, dock, run, tmp_path, opened, saves_to):
    denoised("TCYX", (3, 2), uncertainty=True)
    viewer.add_labels(MASK)
    run(widget := dock("Measure"))
    before = widget.table
    for suffix, name in (("denoised", "result.tif"), ("SD", "result_sd.tif")):
        viewer.layers.selection = {x for x in viewer.layers if x.name.endswith(suffix)}
        viewer.layers.save(str(tmp_path / name), selected=True, plugin=PLUGIN)
    viewer.layers.clear()
    assert widget.table is None

    for name in opened:
        viewer.open(tmp_path / f"{name}.tif", plugin=PLUGIN)
    viewer.add_labels(MASK)
    run(widget)
    pd.testing.assert_frame_equal(widget.table, before)
    widget.save_button.native.click()
    np.testing.assert_allclose(pd.read_csv(saves_to)[VALUES], before[VALUES], rtol=1e-6)


def test_a_table_goes_when_its_regions_change(viewer, dock, run, new_layer):
    noisy = phantom((48, 64))[1]
    viewer.add_image(noisy)
    widget, shapes = dock("Measure"), new_layer("shapes")
    assert "is empty" in run(widget)
    shapes.add([CORNERS, CORNERS + 5], shape_type="rectangle")
    widget.fields.background.value, widget.fields.number.value = REGION, 2
    run(widget)
    around = np.roll(MASK, (5, 5), (0, 1)) > MASK
    assert widget.table.raw_mean.tolist() == pytest.approx(
        [noisy[MASK > 0].mean() - noisy[around].mean()]
    )
    shapes.add_ellipses(CORNERS - 5)
    assert (widget.table, widget.results.isVisible()) == (None, False)
