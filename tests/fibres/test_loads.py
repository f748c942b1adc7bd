"""Counts from a few objects to too many to tell apart, and clumps."""

import numpy as np
import pytest

import napari_nlbayes as nlb


def counted(probe, light):
    return nlb.restore_frames(probe.frame(light), probe.bundle)


def test_more_objects_never_count_as_fewer(probe):
    counts = []
    for load in (5, 40, 150, len(probe.centres) // 10):
        places = probe.places(load, gap=1.9)
        heights = 900 * np.random.default_rng(0).lognormal(0, 0.3, load)
        counts.append(counted(probe, probe.spots(places, heights, 0.4)).counts.iloc[0])
        assert 0.75 * load <= counts[-1]["bright_objects"] <= 1.1 * load
    assert [row["crowded"] for row in counts[::3]] == [False, True]


def test_a_crowd_gives_a_lower_bound_beside_a_light_that_goes_on_rising(probe):
    rng, light, rows = np.random.default_rng(0), 0, []
    for share in (0.05, 0.05, 0.1):
        cores = rng.choice(len(probe.centres), int(share * len(probe.centres)))
        places = probe.centres[cores] + rng.uniform(-0.5, 0.5, (len(cores), 2)) * probe.spacing
        restored = counted(probe, light := light + probe.spots(places, 1500, 0.4))
        rows.append(row := restored.counts.iloc[0])
        assert restored.headline.startswith(f"At least {row['bright_objects']} bright objects")
        assert "too crowded" in restored.verdict
        assert f"{row['bright_light']:,.6g}" in restored.verdict
    for column in ("bright_objects", "bright_light"):
        assert (np.diff([row[column] for row in rows]) > 0).all()


@pytest.mark.parametrize("size", [19, 37, 61])
def test_a_clump_is_reported_as_one_with_its_light(probe, size, tmp_path):
    places = probe.centres.mean(axis=0) + 80 * np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)])
    light = np.zeros(len(probe.centres))
    cores = probe.tree.query(places, size)[1]
    light[cores] = 1500
    restored = counted(probe, light)
    clumps = restored.objects[restored.objects["kind"] == "clump"]
    assert probe.match(clumps.assign(kind="bright"), places) == (4, 0)
    assert clumps["cores"].to_numpy() == pytest.approx(size, rel=0.2)
    row = restored.counts.iloc[0]
    assert (row["clumps"], row["lower_bound"]) == (4, True)
    assert row["bright_light"] == pytest.approx(light.sum(), rel=0.15)
    assert "4 clumps or cells are too large to count" in restored.headline
    nlb.save_restored(tmp_path / "run", restored)
    assert nlb.load_restored(tmp_path / "run").objects.equals(restored.objects)


def test_clean_tissue_passes_every_check(probe):
    assert counted(probe, 0 * probe.levels).verdict == "It passed every check."


def test_more_sweeps_are_not_advised_for_the_published_model(video, bundle):
    restored = nlb.restore_frames(video.frames[0], bundle, model="published", sweeps=40)
    assert "has not converged" in restored.headline
    assert "sweeps" not in restored.headline
