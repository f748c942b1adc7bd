import numpy as np
import pytest
from phantoms import phantom

import napari_nlbayes as nlb


@pytest.fixture
def denoise(viewer, dock, run):
    viewer.add_image(phantom((2, 48, 48))[1], scale=(1, 0.5, 0.5), axis_labels=tuple("TYX"))
    widget = dock("Denoise")
    assert not widget.regions.isVisible()
    widget.uncertainty.value = True
    run(widget)
    return widget


@pytest.fixture
def measure(denoise, click, qtbot):
    def press_and_wait():
        click(denoise.regions.run_button)
        qtbot.waitUntil(lambda: not denoise.panel.is_busy, timeout=60_000)
        return denoise.regions.table

    return press_and_wait


def test_labels_of_another_scale_measure_what_they_are_drawn_over(viewer, denoise, measure):
    raw, _, std = viewer.layers
    expected = nlb.denoise(raw.data, "TYX", uncertainty=True)
    np.testing.assert_array_equal(std.data, expected.std)
    assert measure() is None
    assert "Add a Labels or Shapes layer" in denoise.panel.message.text()

    coarse = np.zeros((24, 24), np.uint8)
    coarse[3:9, 10:20] = 4
    viewer.add_labels(coarse, translate=(0.25, 0.25))
    assert measure().equals(nlb.measure_regions(expected, np.kron(coarse, np.ones((2, 2), int))))


def test_shapes_may_overlap_and_belong_to_their_own_frame(viewer, denoise, measure):
    square = np.array([[1, 2, 2], [1, 2, 12], [1, 12, 12], [1, 12, 2]])
    viewer.add_shapes([square, square + np.array([0, 3, 3])], shape_type=["rectangle", "ellipse"])
    table = measure()
    assert table[["region", "T"]].to_numpy().tolist() == [[1, 1], [2, 1]]
    assert table.pixels.tolist() == pytest.approx([400, 314], rel=0.12)
    assert table["mean"][0] == pytest.approx(viewer.layers[1].data[1, 4:25, 4:25].mean(), rel=0.01)
    viewer.layers.pop(1)
    assert not denoise.regions.isVisible()
    assert denoise.regions.table is None
