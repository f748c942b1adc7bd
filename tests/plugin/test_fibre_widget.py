"""The Fibre outliers widget, opened through the manifest in a real viewer."""

import cv2
import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog

import napari_nlbayes as nlb
from napari_nlbayes.plugin.fibres.widget import SAVED

PLACEMENT = {"scale": (2, 0.5, 0.7), "translate": (0, 10, -4), "rotate": 20, "units": "µm"}


@pytest.fixture
def widget(viewer, dock, video):
    widget = dock("Fibre outliers")
    widget.options.toggle.setChecked(True)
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
    assert run(widget) == "The chains agree in all 5 frames."
    review, expected = widget.review, nlb.restore_frames(video.frames, bundle, "TYX")
    points, table = viewer.layers["lung outliers"], expected.outliers
    np.testing.assert_array_equal(viewer.layers["lung restored"].data, expected.image)
    maps = viewer.layers["lung outlier probability"].data
    np.testing.assert_array_equal(maps[3], expected.probability_map(3))
    np.testing.assert_allclose(points.data, table[["frame", "y", "x"]])
    np.testing.assert_allclose(
        points.data_to_world((1, 2, 3)), widget.frames.value.data_to_world((1, 2, 3))
    )
    assert points.text.values.tolist() == table["kind"].tolist()
    assert len(np.unique(points.border_color, axis=0)) == table["kind"].nunique()

    review.threshold.value = 0.1
    assert len(points.data) == len(expected.findings.table(0.1)) > len(table)

    view = review.outliers
    view.sortByColumn(0, Qt.SortOrder.DescendingOrder)
    cell = view.visualRect(view.model().index(1, 1)).center()
    qtbot.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=cell)
    row = review.table.loc[view.label(1)]
    world = points.data_to_world((4, row["y"], row["x"]))
    assert viewer.dims.current_step[0] == row["frame"] == 4
    assert viewer.scene.camera.center[1:] == pytest.approx(world[1:])

    click(review.reject_button)
    review.threshold.value = 0.99
    click(review.export_button)
    exported = pd.read_csv(saves_to)
    assert exported[exported["review"] == "rejected"]["core"].tolist() == [row["core"]]
    review.tabs.setCurrentIndex(2)
    assert len(review.traces.content.listDataItems()) >= 2


def test_decisions_follow_the_table_s_selection_and_outlive_a_rerun(widget, run, click, qtbot):
    run(widget)
    view = widget.review.outliers
    view.selectRow(0)
    qtbot.keyClick(view, Qt.Key.Key_Down)
    click(widget.review.reject_button)
    core = widget.review.table["core"][1]
    run(widget)
    table = widget.review.table
    assert table[table["review"] == "rejected"]["core"].tolist() == [core]


def test_the_frames_are_never_their_own_correction(viewer, dock, run, video):
    widget = dock("Fibre outliers")
    layer = viewer.add_image(video.frames, name="lung dark field")
    assert widget.dark.value is None
    widget.flat.value = layer
    assert "cannot be their own" in run(widget)


def test_editing_the_outlier_points_counts_as_a_decision(widget, run, qtbot, bundle):
    run(widget)
    review = widget.review
    points, first = review.layers.points, review.table["core"][0]
    points.remove([0])
    qtbot.waitUntil(lambda: "rejected" in points.features["review"].tolist())
    points.add((2, *(bundle.centres[700] + 0.8)))
    qtbot.waitUntil(lambda: "accepted" in points.features["review"].tolist())
    decided = points.features[points.features["review"] != ""]
    assert decided[["frame", "core"]].to_numpy().tolist() == [[0, first], [2, 700]]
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
    assert "chains agree" in press(widget.run_button)


def test_any_points_layer_serves_as_centres(viewer, widget, press, video, saves_to):
    world = [widget.frames.value.data_to_world((0, *centre))[1:] for centre in video.centres]
    widget.centres.value = viewer.add_points(np.multiply(world, 250), scale=(4, 4), units="nm")
    press(widget.save_button)
    np.testing.assert_allclose(nlb.load_bundle(saves_to).centres, video.centres, atol=1e-6)


def test_importing_centres(widget, press, video, tmp_path, monkeypatch):
    np.savetxt(tmp_path / "c.csv", video.centres[:, ::-1] + 1, delimiter=",")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *a, **k: (tmp_path / "c.csv", ""))
    assert "choose the axis order" in press(widget.import_button)
    widget.options.csv_order.value, widget.options.csv_origin.value = "xy", 1.0
    assert press(widget.import_button).startswith("Imported")
    np.testing.assert_allclose(widget.centres.value.data, video.centres)


def test_cancel_then_run_twice_and_delete_the_result(viewer, widget, run, click, qtbot):
    widget.options.sweeps.value = 30_000
    click(widget.run_button)
    qtbot.waitUntil(lambda: "Sampling" in widget.panel.message.text(), timeout=120_000)
    click(widget.panel.cancel_button)
    qtbot.waitUntil(lambda: not widget.panel.is_busy, timeout=30_000)
    assert len(viewer.layers) == 2
    widget.options.sweeps.value = 0
    run(widget)
    run(widget)
    assert len(viewer.layers) == 8
    viewer.layers.pop()
    assert widget.review is None


def test_a_dropped_video_opens(viewer, video, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "a.avi"), cv2.VideoWriter_fourcc(*"FFV1"), 9, (256, 256)
    )
    frames = (video.frames // 8).clip(max=255).astype(np.uint8)
    for frame in frames:
        writer.write(np.dstack([frame] * 3))
    writer.release()
    (layer,) = viewer.open(tmp_path / "a.avi", plugin="napari-nlbayes")
    np.testing.assert_array_equal(layer.data, frames)
