"""The compiled fits against plain linear algebra."""

import numpy as np
import pytest

from napari_nlbayes import simulate
from napari_nlbayes.fibres.bundle.graph import CoreGraph
from napari_nlbayes.fibres.sampler.fitting import fit_shapes
from napari_nlbayes.fibres.sampler.kriging import WINDOW, empty_batch, predict, solve, solve_batch
from napari_nlbayes.fibres.sampler.process import Process
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES

GRAPH = CoreGraph.of(simulate.bundle_video(100, 1).centres)
SCENE = 100 + 30 * np.sin(GRAPH.positions @ (0.3, 0.2))
PROCESS = Process.along(GRAPH, SCENE)._replace(noise_ratio=0.02)
MIDDLE = np.hypot(*GRAPH.positions.T).argmin(keepdims=True)
WINDOWS = GRAPH.neighbourhoods.nearest(MIDDLE, WINDOW, np.ones(len(GRAPH), bool))
CORES = WINDOWS[0]


def dense_precision(cores):
    dy, dx = (GRAPH.positions[cores, None] - GRAPH.positions[cores]).T
    distance = np.sqrt(np.dstack([dy * dy, dy * dx, dx * dx]) @ PROCESS.metrics[cores[0]]).clip(
        max=1
    )
    covariance = (1 - distance) ** 4 * (4 * distance + 1) + 0.02 * np.eye(len(cores))
    return np.linalg.inv(covariance + 1e7)


def fitted(light, covered=()):
    values = SCENE + np.random.default_rng(0).normal(0, 1, len(GRAPH))
    values[CORES] += light
    signs = np.zeros(len(GRAPH), np.int8)
    signs[CORES[list(covered)]] = 1
    fits = fit_shapes(PROCESS, GRAPH.links, values, signs, WINDOWS, np.ones(1, np.int8))
    return values[CORES], fits._make(column[0] for column in fits)


def test_a_window_s_precision_leaves_out_the_hidden_cores():
    visible = np.arange(WINDOW) % 5 != 3
    batch = empty_batch(WINDOW)
    batch.cores[:], batch.visible[:] = CORES, visible[:, None]
    solve_batch(PROCESS, batch)
    matrix = batch.precision[:WINDOW, :WINDOW, 0]
    np.testing.assert_allclose(
        matrix[visible][:, visible], dense_precision(CORES[visible]), atol=0.01
    )
    assert not matrix[~visible].any()


def test_windows_that_are_solved_side_by_side_keep_apart():
    windows = GRAPH.neighbourhoods.nearest(CORES, WINDOW, np.ones(len(GRAPH), bool))
    values = np.random.default_rng(0).normal(SCENE, 3)[windows]
    for cores, own, pulls, diagonal, energy, _ in zip(
        windows, values, *solve(PROCESS, windows, values), strict=True
    ):
        precision, centred = dense_precision(cores), own - own.mean()
        np.testing.assert_allclose(pulls, precision @ centred, atol=0.05)
        np.testing.assert_allclose(diagonal, precision.diagonal(), rtol=1e-3)
        assert energy == pytest.approx(centred @ precision @ centred, rel=1e-3)


def test_a_peak_s_fits_do_not_depend_on_the_others_in_its_batch():
    values, covered = np.random.default_rng(0).normal(SCENE, 1), np.zeros(len(GRAPH), np.int8)
    values[CORES[::3]] += 50
    covered[CORES[::6]], signs = 1, np.resize(np.int8([1, 1, -1, 1]), WINDOW)
    windows = GRAPH.neighbourhoods.nearest(CORES, WINDOW, np.ones(len(GRAPH), bool))
    together = fit_shapes(PROCESS, GRAPH.links, values, covered, windows, signs)
    assert (together.explained[:, 1:MAX_CORES] > 0).any()
    for n in range(WINDOW):
        alone = fit_shapes(PROCESS, GRAPH.links, values, covered, windows[[n]], signs[[n]])
        for column, own in zip(together, alone, strict=True):
            np.testing.assert_array_equal(column[n], own[0])


def test_missing_cores_are_predicted():
    usable = np.arange(len(GRAPH)) % 9 > 0
    predicted = predict(GRAPH, PROCESS, np.where(usable, SCENE, np.nan)[:, None], usable)[:, 0]
    assert np.median(np.abs(predicted - SCENE)[~usable]) < 0.5


def test_a_pair_is_the_generalised_least_squares_fit():
    values, fits = fitted(np.r_[90, 40, np.zeros(WINDOW - 2)])
    precision = dense_precision(CORES)
    amplitudes = np.linalg.solve(precision[:2, :2], (precision @ values)[:2])
    rest = values - np.r_[amplitudes, np.zeros(WINDOW - 2)]
    assert fits.cores[1, :3].tolist() == [*CORES[:2], -1]
    assert fits.height[1] == pytest.approx(amplitudes[0], rel=1e-3)
    assert fits.explained[1] == pytest.approx(amplitudes @ precision[:2, :2] @ amplitudes, rel=1e-3)
    assert fits.variance[1] == pytest.approx(rest @ precision @ rest / (WINDOW - 3), rel=0.01)


def test_the_best_spot_has_the_true_width_and_height():
    squares = np.sum((GRAPH.positions[CORES] - GRAPH.positions[MIDDLE]) ** 2, axis=1)
    _, fits = fitted(80 * np.exp(-squares / (2 * 0.6**2)))
    assert fits.explained[MAX_CORES:].argmax() == 2
    assert fits.height[MAX_CORES + 2] == pytest.approx(80, rel=0.05)


def test_another_object_is_not_roughness():
    light = np.zeros(WINDOW)
    light[[0, 30]] = 60, 500
    alone, left_out, left_in = (
        fitted(*case)[1] for case in ((light * (light < 99),), (light, [30]), (light,))
    )
    assert left_out.variance[0] == pytest.approx(alone.variance[0], rel=0.2)
    assert alone.explained[0] > 0 == left_in.explained[0]
