"""Tracks against known paths."""

import numpy as np
import pytest

import napari_nlbayes as nlb
from napari_nlbayes import simulate
from napari_nlbayes.fibres.video.linking import linked


def film(probe, paths, heights):
    """`heights` broadcasts to (frames, objects)."""
    heights = np.broadcast_to(heights, paths.shape[:2])
    black = np.zeros(probe.flat.shape)
    lights = [probe.levels + probe.spots(*own) for own in zip(paths, heights, strict=True)]
    frames = [probe.frame(light, seed, on=black) for seed, light in enumerate(lights)]
    return nlb.restore_frames(np.stack(frames), probe.bundle, "TYX", outliers="bright")


def straight(probe, count, frames, speed):
    starts = probe.places(4 * count, gap=6)
    starts = starts[np.argsort(np.hypot(*(starts - probe.centres.mean(axis=0)).T))[:count]]
    return starts + speed * probe.spacing * np.arange(frames)[:, None, None] * np.array([0.6, 0.8])


def test_points_keep_their_tracks_through_a_crossing_and_a_gap():
    rows = [[(t, t), (t, 9 - t)] if t != 6 else [(t, t)] for t in range(10)]
    points = 2.0 * np.concatenate(rows)
    groups = np.split(np.arange(19), np.cumsum(list(map(len, rows)))[:-1])
    assert [first.tolist() for first, _ in linked(points, groups)] == [
        [0, 1][: len(own)] for own in rows
    ]


def test_a_long_gap_or_step_begins_a_new_track():
    points, none = np.array([(0.0, 0), (0, 0), (0, 5)]), np.zeros(0, int)
    groups = [np.array([0]), *[none] * 4, np.array([1]), np.array([2])]
    assert np.concatenate([first for first, _ in linked(points, groups)]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("speed", [0, 1.5])
def test_each_object_is_one_track_though_it_is_unseen_for_two_frames(probe, speed):
    paths = straight(probe, 10, 10, speed)
    restored = film(probe, paths, 1500 * ~np.isin(np.arange(10), (4, 5))[:, None])
    tracks = restored.tracks
    assert tracks[["first_frame", "last_frame"]].to_numpy().tolist() == [[0, 9]] * 10
    assert tracks["displacement"].to_numpy() / probe.spacing == pytest.approx(9 * speed, abs=0.5)
    assert restored.findings.summary(restored.counts).startswith("10 bright and 0 dark tracks")


def test_a_flicker_is_not_counted(probe):
    heights = np.full((8, 5), 1500)
    heights[np.arange(8) != 3, 0] = 0
    paths = straight(probe, 5, 8, 0)
    restored = film(probe, paths, heights)
    assert restored.counts["bright_objects"].tolist() == [4] * 8
    assert probe.match(restored.findings.objects(0.1).query("frame == 3"), paths[3, :1])[0] == 1


def test_faint_moving_objects_are_found_by_their_tracks(probe):
    paths = straight(probe, 10, 14, 1)
    objects = film(probe, paths, 90).objects
    together, alone = (
        np.sum([probe.match(own[own["frame"] == n], paths[n]) for n in range(14)], axis=0)
        for own in (objects, objects[objects["frame_probability"] > 0.5])
    )
    assert together[0] > max(110, 1.5 * alone[0])
    assert together[1] <= 7


def test_objects_too_fast_to_follow_are_still_counted(probe):
    restored = film(probe, np.array([probe.places(8, seed) for seed in range(6)]), 1500)
    assert restored.counts["bright_objects"].mean() == pytest.approx(8, abs=0.5)
    assert "could not be followed" in restored.findings.summary(restored.counts)


def test_a_decision_on_a_track_holds_in_all_its_frames(video, bundle):
    restored = nlb.restore_frames(video.frames, bundle, "TYX")
    before, counts = restored.tracks, restored.counts["bright_objects"]
    track = before["track"][before["frames"].idxmax()]
    chosen = restored.objects.query(f"track == {track} and frame == 2").iloc[0]
    restored.findings.decide_track(2, chosen["brightest_core"], "rejected")
    assert restored.tracks["track"].tolist() == [n for n in before["track"] if n != track]
    assert (counts - restored.counts["bright_objects"]).tolist() == [1] * 5


@pytest.mark.parametrize("seed", range(3))
def test_bacteria_under_a_moving_probe_are_counted_once(seed):
    video = simulate.bundle_video(seed=seed)
    drift = 1.5 * 5.5 * np.array([0.6, 0.8])
    places = np.concatenate([own + n * drift for n, own in enumerate(video.bacteria)])
    truth = np.unique(places.round(3), axis=0)
    tracks = nlb.restore_frames(video.frames, nlb.calibrate_bundle(video.flat), "TYX").tracks
    gaps = np.linalg.norm(tracks[["tissue_y", "tissue_x"]].to_numpy()[:, None] - truth, axis=2)
    assert len(tracks) == pytest.approx(len(truth), abs=2)
    assert (gaps.min(axis=0) < 6).sum() >= len(truth) - 2


def test_one_fast_object_is_followed(probe):
    start = probe.centres.mean(axis=0) - 28 * probe.spacing * np.array([0.6, 0.8])
    paths = start + 8 * probe.spacing * np.arange(8)[:, None, None] * np.array([0.6, 0.8])
    assert film(probe, paths, 1500).tracks["frames"].tolist() == [8]


def test_many_flickers_are_named(probe):
    with pytest.warns(match="1.0 clear objects per frame were taken for flickers"):
        restored = film(probe, np.array([probe.places(1, seed) for seed in range(8)]), 1500)
    assert restored.objects.empty


def test_blank_frames_change_no_count(video, bundle):
    dark = np.random.default_rng(0).normal(10, 2, (5, *bundle.shape)).round()
    frames = np.concatenate([dark, video.frames[:1], dark, video.frames[1:2], dark])
    with pytest.warns(match="blank frames, 15 in all|No core pattern"):
        restored = nlb.restore_frames(frames, bundle, "TYX")
    alone = nlb.restore_frames(video.frames[:2], bundle, "TYX")
    assert restored.findings.summary(restored.counts) == alone.findings.summary(alone.counts)


def test_an_object_has_one_decision(video, bundle):
    findings = nlb.restore_frames(video.frames[0], bundle).findings
    objects = findings.found[0]
    for core in objects.cores[objects.labels == np.bincount(objects.labels).argmax()]:
        findings.decide(0, core, "rejected")
    assert len(findings.decisions) == 1


def test_bacteria_that_the_probe_comes_back_to_are_counted_once():
    video = simulate.bundle_video(256, 16)
    bundle, there_and_back = nlb.calibrate_bundle(video.flat), [*range(16), *range(14, -1, -1)]
    once, twice = (
        nlb.restore_frames(frames, bundle, "TYX").tracks
        for frames in (video.frames, video.frames[there_and_back])
    )
    assert len(twice) == pytest.approx(len(once), abs=1)
    assert (twice["last_frame"] - twice["first_frame"] - twice["frames"]).max() > 10
