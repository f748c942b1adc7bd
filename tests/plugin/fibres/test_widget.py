"""The Fibre outliers widget, opened through the manifest in a real viewer."""

import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog
from videos import write_video

import napari_nlbayes as nlb
from napari_nlbayes import simulate
from napari_nlbayes.plugin.fibres.widget import IMPORT, SAVED

PLACEMENT = {"scale": (2, 0.5, 0.7), "translate": (0, 10, -4), "rotate": 20, "units": "µm"}


@pytest.fixture
def widget(viewer, dock, video):
    widget = dock("Fibre outliers")
    widget.options.expand(animate=False)
    viewer.add_image(video.flat, name="probe_flat", units="µm")
    viewer.add_image(video.frames, name="lung", **PLACEMENT)
    return widget


@pytest.fixture
def press(qtbot, click, widget):
    def press_and_wait(button):
        click(button)
        qtbot.waitUntil(lambda: not widget.panel.is_busy, timeout=120_000)
        return widget.panel.message.text()

    return press_and_wait


def test_run_review_and_export(viewer, widget, run, click, qtbot, video, bundle, saves_to):
    assert (widget.frames.value.name, widget.flat.value.name) == ("lung", "probe_flat")
    expected = nlb.restore_frames(video.frames, bundle, "TYX")
    assert run(widget) == expected.headline
    assert expected.headline.startswith(f"{expected.counts['bright_objects'].mean():.1f} bright")
    review = widget.review
    points, table = viewer.layers["lung outliers"], expected.objects
    np.testing.assert_array_equal(viewer.layers["lung restored"].data, expected.image)
    np.testing.assert_array_equal(viewer.layers["lung scene"].data, expected.scene)
    assert len(viewer.layers["lung flagged cores"].data) == len(expected.outliers)
    maps = viewer.layers["lung outlier probability"].data
    np.testing.assert_array_equal(maps[3], expected.probability_map(3))
    np.testing.assert_allclose(points.data, table[["frame", "y", "x"]])
    np.testing.assert_allclose(
        points.data_to_world((1, 2, 3)), widget.frames.value.data_to_world((1, 2, 3))
    )
    assert points.text.values.tolist() == [f"{row.kind} {row.track}" for row in table.itertuples()]
    assert len(np.unique(points.border_color, axis=0)) == table["kind"].nunique()

    review.threshold.value = 0.99
    assert len(points.data) == len(expected.findings.objects(0.99)) < len(table)
    review.threshold.value = 0.11
    assert len(points.data) == len(expected.findings.objects(0.11)) >= len(table)

    view = review.outliers
    view.sortByColumn(0, Qt.SortOrder.DescendingOrder)
    cell = view.visualRect(view.model().index(1, 1)).center()
    qtbot.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=cell)
    row = review.table.loc[view.label(1)]
    world = points.data_to_world((4, row["y"], row["x"]))
    assert viewer.dims.current_step[0] == row["frame"] == 4
    assert viewer.scene.camera.center[1:] == pytest.approx(world[1:])

    click(review.reject_button)
    assert review.counts.table.model().table["bright_objects"][4] == (
        expected.findings.counts(expected.findings.table(0.11))["bright_objects"][4] - 1
    )
    place = 4, round(row["y"]), round(row["x"])
    shown = float(viewer.layers["lung restored"].data[place])
    assert shown == pytest.approx(expected.scene[place], rel=0.1)
    assert shown > 1.5 * expected.image[place]
    review.threshold.value = 0.99
    click(review.export_button)
    exported = pd.read_csv(saves_to)
    assert exported[exported["review"] == "rejected"]["brightest_core"].tolist() == [
        row["brightest_core"]
    ]
    review.tabs.setCurrentIndex(3)
    assert len(review.traces.content.listDataItems()) >= 2


def test_decisions_follow_the_table_s_selection_and_outlive_a_rerun(widget, run, click, qtbot):
    run(widget)
    view = widget.review.outliers
    view.selectRow(0)
    qtbot.keyClick(view, Qt.Key.Key_Down)
    click(widget.review.reject_button)
    core = widget.review.table["brightest_core"][1]
    run(widget)
    table = widget.review.table
    assert table[table["review"] == "rejected"]["brightest_core"].tolist() == [core]


def test_a_rerun_replaces_its_layers_but_not_renamed_ones_nor_decisions(
    viewer, widget, dock, run, click, video
):
    run(widget)
    widget.review.outliers.selectRow(0)
    click(widget.review.reject_button)
    viewer.layers["lung scene"].name = "figure 2"
    widget.frames.value = viewer.add_image(video.frames[0], name="other", units="µm")
    run(widget)
    widget.frames.value = viewer.layers["lung"]
    run(widget)
    names = {layer.name for layer in viewer.layers}
    assert {"figure 2", "lung scene", "other scene"} < names
    assert len(names) == 3 + 6 + 5 + 1
    assert widget.review.table["review"][0] == "rejected"


def draw_rectangle(viewer, image, corners):
    """Draw in a layer from napari's New Shapes button, on the first frame."""
    viewer.window._qt_viewer.layerButtons.newShapesButton.click()
    shapes = viewer.layers[-1]
    (top, left), (bottom, right) = corners
    outline = (top, left), (top, right), (bottom, right), (bottom, left)
    shapes.add_polygons([[shapes.world_to_data(image.data_to_world((0, *c))) for c in outline]])
    return shapes


def test_shapes_set_the_field_and_the_region(viewer, widget, run):
    image = widget.frames.value
    widget.field.value = draw_rectangle(viewer, image, [(0, 0), (150, 255)])
    run(widget)
    review, everywhere = widget.review, widget.review.table
    assert 145 < review.run.findings.bundle.centres[:, 0].max() < 151
    region = draw_rectangle(viewer, image, [(0, 0), (255, 128)])
    review.criteria.region.value = region
    assert review.table["x"].tolist() == everywhere["x"][everywhere["x"] < 128].tolist()
    assert set(review.table["frame"]) == set(range(5))
    region.data = []
    assert "draw a shape" in review.summary.text()
    viewer.layers.remove(region)
    assert len(review.table) == len(everywhere)


def test_a_control_sets_the_threshold(viewer, widget, run, video):
    widget.control.value = viewer.add_image(video.frames[:2] // 8 + video.flat // 4, units="µm")
    run(widget)
    review = widget.review
    assert review.criteria.probability == review.run.findings.threshold_for(1) != 0.5
    assert "The control sets the threshold" in review.summary.text()
    review.criteria.false_objects.value = 500
    assert review.threshold.value == pytest.approx(0.1)
    review.threshold.value = 0.7
    assert "control" not in review.summary.text()


def test_a_reviewer_s_columns_and_buttons_fit_a_small_screen(viewer, dock, run, qtbot):
    viewer.window.resize(1366, 740)
    viewer.open_sample("napari-nlbayes", "fibres")
    widget = dock("Fibre outliers")
    run(widget)
    view, button = widget.review.outliers, widget.review.reject_button
    view.selectRow(0)
    button.click()
    qtbot.waitUntil(lambda: button.visibleRegion().boundingRect() == button.rect())
    needed = ["frame", "object", "kind", "probability", "review", "cores"]
    assert view.model().table.columns[:6].tolist() == needed
    assert view.columnViewportPosition(6) <= view.viewport().width()
    assert view.columnWidth(4) >= view.sizeHintForColumn(4)


def test_the_frames_are_never_their_own_correction(viewer, dock, run, video):
    widget = dock("Fibre outliers")
    layer = viewer.add_image(video.frames, name="lung dark field")
    assert widget.dark.value is None
    widget.flat.value = layer
    assert "cannot be their own" in run(widget)


def test_editing_the_outlier_points_counts_as_a_decision(widget, run, qtbot, bundle):
    run(widget)
    review = widget.review
    points, first = review.layers.points, review.table["brightest_core"][0]
    points.remove([0])
    qtbot.waitUntil(lambda: "rejected" in points.features["review"].tolist())
    points.add((2, *(bundle.centres[700] + 0.8)))
    qtbot.waitUntil(lambda: "accepted" in points.features["review"].tolist())
    decided = points.features[points.features["review"] != ""]
    assert decided[["frame", "brightest_core"]].to_numpy().tolist() == [[0, first], [2, 700]]
    assert decided["probability"].iloc[1] < 0.5


def test_find_edit_save_and_reuse_the_centres(viewer, widget, press, bundle, saves_to):
    assert press(widget.find_button).startswith(f"Found {len(bundle.centres):,} cores")
    centres = viewer.layers["Core centres"]
    centres.remove([0])
    assert press(widget.save_button) == "Saved saved."
    np.testing.assert_allclose(nlb.load_bundle(saves_to).centres, bundle.centres[1:], atol=1e-6)
    centres.add(centres.data[5])
    assert "at the same place" in press(widget.run_button)
    widget.centres.value, widget.bundle_file.value = SAVED, saves_to
    assert "bright objects per frame" in press(widget.run_button)


def test_any_points_layer_serves_as_centres(viewer, widget, press, video, saves_to):
    world = [widget.frames.value.data_to_world((0, *centre))[1:] for centre in video.centres]
    widget.centres.value = viewer.add_points(np.multiply(world, 250), scale=(4, 4), units="nm")
    press(widget.save_button)
    np.testing.assert_allclose(nlb.load_bundle(saves_to).centres, video.centres, atol=1e-6)


def test_importing_centres(widget, press, video, tmp_path, monkeypatch):
    np.savetxt(tmp_path / "c.csv", video.centres[:, ::-1] + 1, delimiter=",")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *a, **k: (tmp_path / "c.csv", ""))
    widget.centres.value = IMPORT
    assert "choose the axis order" in widget.panel.message.text()
    widget.probe["order"].value, widget.probe["origin"].value = "xy", 1.0
    widget.centres.value = IMPORT
    assert widget.panel.message.text().startswith("Imported")
    np.testing.assert_allclose(widget.centres.value.data, video.centres)


def test_cancel_then_run_twice_and_delete_the_result(viewer, widget, run, click, qtbot):
    widget.controls["model"].value, widget.controls["sweeps"].value = "published", 30_000
    click(widget.run_button)
    qtbot.waitUntil(lambda: 0 < widget.panel.bar.value() < 200, timeout=120_000)
    click(widget.panel.cancel_button)
    qtbot.waitUntil(lambda: not widget.panel.is_busy, timeout=30_000)
    assert len(viewer.layers) == 2
    widget.controls["model"].value, widget.controls["sweeps"].value = "adaptive", 125
    run(widget)
    run(widget)
    assert len(viewer.layers) == 8
    viewer.layers.pop()
    assert widget.review is None


def test_a_dropped_video_opens(viewer, video, tmp_path):
    frames = (video.frames // 8).clip(max=255).astype(np.uint8)
    write_video(tmp_path / "a.avi", np.stack([frames] * 3, axis=-1), "ffv1", "bgr0")
    (layer,) = viewer.open(tmp_path / "a.avi", plugin="napari-nlbayes")
    np.testing.assert_array_equal(layer.data, frames)


def test_a_rerun_keeps_the_latest_decisions_the_threshold_and_the_region(
    viewer, widget, run, click
):
    run(widget)
    viewer.layers["lung scene"].name = "first"
    run(widget)
    region = draw_rectangle(viewer, widget.frames.value, [(0, 0), (255, 128)])
    widget.review.criteria.region.value, widget.review.threshold.value = region, 0.8
    widget.review.outliers.selectRow(0)
    widget.review.layers.points.selected_data = {2}
    click(widget.review.reject_button)
    assert widget.review.outliers.selected_labels() == {2}
    before = widget.review.table
    viewer.layers.move(viewer.layers.index("first"), len(viewer.layers))
    run(widget)
    pd.testing.assert_frame_equal(widget.review.table, before)
    assert widget.review.criteria.probability == pytest.approx(0.8)
    region.translate = (0, 0, 500)
    assert "draw a shape" in widget.review.summary.text()


def test_an_export_is_counted_with_one_click_and_the_first_line_follows_the_review(
    viewer, dock, run
):
    viewer.open_sample("napari-nlbayes", "export")
    widget = dock("Fibre outliers")
    first, note = run(widget).splitlines()
    truth = np.mean(list(map(len, simulate.exported_video().bacteria)))
    assert float(first.split()[0]) == pytest.approx(truth, rel=0.15)
    assert first.endswith("It passed every check.")
    assert "as measured from their grain" in note

    widget.probe["spacing"].value = 3.6
    assert "3.6 pixels apart, as you gave" in run(widget)
    before = widget.panel.message.text()
    widget.review.layers.points.selected_data = set(range(8))
    widget.review.reject_button.click()
    assert float(widget.panel.message.text().split()[0]) == pytest.approx(
        float(before.split()[0]) - 1, abs=0.11
    )


def test_all_channels_of_a_file_are_used_together(viewer, dock, run, video, tmp_path):
    tissue = video.flat // 10
    frames = np.stack([np.broadcast_to(tissue, video.frames.shape), video.frames], axis=1)
    frames = np.random.default_rng(0).poisson(frames).astype("u2")
    nlb.write(tmp_path / "lung.ome.tif", nlb.Stack(frames, "TCYX", channel_names=("glow", "dye")))
    layers = viewer.open(tmp_path / "lung.ome.tif", plugin="napari-nlbayes")
    viewer.add_image(video.flat, name="flat")
    widget = dock("Fibre outliers")
    widget.frames.value = layers[1]
    run(widget)
    expected = nlb.restore_frames(frames, widget.review.run.findings.bundle, "TCYX")
    table = widget.review.table
    np.testing.assert_allclose(table[["y", "x"]], expected.objects[["y", "x"]])
    assert table["amplitude_dye"].median() > 20 * table["amplitude_glow"].abs().median()
    for channel, layer in enumerate(layers):
        scene = viewer.layers[f"{layer.name} scene"].data
        np.testing.assert_array_equal(scene, expected.scene[:, channel])

    widget.all_channels.value = False
    run(widget)
    assert "amplitude_glow" not in widget.review.table
