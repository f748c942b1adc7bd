import subprocess
import sys

import numpy as np
import pytest

from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.graph import CoreGraph

SQUARE = np.indices((20, 20)).reshape(2, -1).T.astype(float)


@pytest.mark.parametrize("turn", [[[1, 0], [0, 1]], [[0.8, 0.6], [-0.6, 0.8]]])
def test_a_square_lattice_is_cut_into_half_squares(turn):
    """Each square's corners lie on one circle, so its triangulation is not unique."""
    graph = CoreGraph.of(SQUARE @ turn)
    corners = graph.centres[graph.triangles]
    doubled_areas = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1]))
    np.testing.assert_allclose(doubled_areas, np.ones(2 * 19 * 19))
    assert np.isclose(graph.lengths, 1).sum() == 4 * 19 * 20


def test_a_centre_so_far_off_that_the_others_merge_is_refused():
    cores = np.random.default_rng(0).uniform(0, 170, (30_000, 2))
    with pytest.raises(InputError, match="Centre 30000 is too far"):
        CoreGraph.of([*cores, (1e9, 1e9)])


def test_only_natural_neighbours_need_startinpy():
    code = """
import sys
sys.modules["startinpy"] = None
import napari_nlbayes as nlb
from napari_nlbayes import simulate
video = simulate.bundle_video(160, 1)
bundle = nlb.calibrate_bundle(video.flat)
print(len(nlb.restore_frames(video.frames, bundle, "TYX").objects))
nlb.restore_frames(video.frames, bundle, "TYX", interpolation="natural")
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: Natural-neighbour interpolation needs the package startinpy" in run.stderr
    assert int(run.stdout) > 0


@pytest.mark.parametrize("share", [0.02, 0.7, 1])
def test_the_nearest_usable_cores(share):
    rng = np.random.default_rng(0)
    graph, usable = CoreGraph.of(rng.random((500, 2))), rng.random(500) < share
    distances = np.linalg.norm(graph.centres[:, None] - graph.centres, axis=2)
    expected = np.argsort(np.where(usable, distances, np.inf))[:, : min(37, usable.sum())]
    for cores in (np.arange(0, 500, 3), np.arange(500)):
        found = graph.neighbourhoods.nearest(cores, 37, usable)
        np.testing.assert_array_equal(found, expected[cores])
