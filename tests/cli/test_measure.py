import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from napari.layers import Points, Shapes
from phantoms import phantom

import napari_nlbayes as nlb
from napari_nlbayes.cli import main

LABELS = np.zeros((64, 64), np.uint8)
LABELS[5:15, 20:30], LABELS[40:44, 8:12] = 1, 2
VALUES = ["raw_mean", "raw_standard_error", "mean", "standard_error", "area_um2", "time_s"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "raw/day 2").mkdir(parents=True)
    for seed, name in enumerate(("=a.tif", "day 2/b.tif")):
        noisy = phantom((3, 2, 64, 64), seed=seed)[1].astype(np.float32)
        stack = nlb.Stack(noisy, "TCYX", {"Y": 0.5, "X": 0.5}, ("DAPI", "GFP"), frame_interval=2)
        nlb.write(folder / "raw" / name, stack)
    words = [
        str(folder / "raw"),
        "-o",
        str(folder / "raw/denoised"),
        "--subfolders",
        "--error-bars",
    ]
    assert main(["denoise", *words]) == 0
    tifffile.imwrite(folder / "mask.tif", LABELS)
    return folder


@pytest.fixture
def measure(study, tmp_path, monkeypatch):
    shutil.copytree(study, tmp_path / "study")
    monkeypatch.chdir(tmp_path / "study")

    def run(words, status=0):
        assert main(["measure", "-o", "t.csv", "--overwrite", *words.split()]) == status
        return pd.read_csv("t.csv") if Path("t.csv").exists() else None

    return run


def test_saved_results_give_the_table_of_the_call(measure):
    table = measure("raw/denoised --subfolders --regions mask.tif --ring 3")
    assert table.image.unique().tolist() == ["'=a.tif", "day 2/b.tif"]
    result = nlb.denoise(nlb.read("raw/day 2/b.tif")[0], uncertainty=True)
    expected = nlb.measure_regions(result, LABELS, ring=3).sort_values("C", kind="stable")
    assert table.channel[12:].tolist() == expected.channel.tolist()
    np.testing.assert_allclose(table[VALUES][12:], expected[VALUES], rtol=1e-4, atol=1e-4)
    # Beside their results, raw images are not measured twice.
    assert measure("raw --subfolders --regions mask.tif --ring 3")[VALUES].equals(table[VALUES])


def test_raw_images_need_no_result(measure):
    denoised, raw = (
        measure(f"{x} --regions mask.tif --channels gfp") for x in ("raw/denoised", "raw")
    )
    assert (raw["mean"].isna().all(), set(raw.channel)) == (True, {"GFP"})
    np.testing.assert_allclose(raw[VALUES[:2]], denoised[VALUES[:2]], rtol=1e-5)


def test_another_file_of_the_same_name_is_not_taken_for_the_raw_image(measure, capsys):
    Path("raw/=a.tif").rename("renamed.tif")
    Path("raw/day 2/b.tif").rename("raw/=a.tif")
    table = measure("raw/denoised --regions mask.tif")
    assert table.raw_mean.isna().all()
    assert table.standard_error.notna().all()
    assert "was not found" in capsys.readouterr().err
    assert measure("raw/denoised --regions mask.tif --raw renamed.tif").raw_mean.notna().all()


def test_each_image_takes_the_mask_of_its_name(measure, capsys):
    Path("masks/day 2").mkdir(parents=True)
    tifffile.imwrite("masks/day 2/B_mask.tif", (LABELS == 2).astype(np.float32))
    tifffile.imwrite("masks/=a_treated_mask.tif", LABELS)
    table = measure("raw/denoised --subfolders --regions masks", 1)
    assert (set(table.image), set(table.pixels)) == ({"day 2/b.tif"}, {16})
    assert "no file is named after =a" in capsys.readouterr().err


def test_shapes_and_points_as_napari_saves_them(measure):
    corners = [[1, 4.5, 19.5], [1, 4.5, 29.5], [1, 14.5, 29.5], [1, 14.5, 19.5]]
    Shapes([np.array(corners)], shape_type="rectangle").save("shapes.csv", plugin="napari")
    Points([[2, 10, 25]]).save("points.csv", plugin="napari")
    Path("typed.csv").write_text("Spots\n\nX;Y\n25,0;10\n")
    expected = measure("raw/denoised --regions mask.tif").query("region == 1")
    assert measure("raw/denoised --regions shapes.csv").equals(expected.reset_index(drop=True))
    points = measure("raw/denoised --regions points.csv --radius 2")
    assert points[["pixels", "y", "x"]].to_numpy().tolist() == [[13, 10, 25]] * 6
    assert measure("raw/denoised --regions typed.csv --radius 2").equals(points)
    assert measure("raw/denoised --regions points.csv --own-frames")["T"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("words", "text", "cause"),
    [
        ("--regions none.tif", "", "no file or folder at none.tif"),
        ("--regions raw/=a.tif", "", "Labels must be whole numbers"),
        ("--regions mask.tif --channels RFP", "", "it has DAPI, GFP"),
        ("--regions mask.tif --match *.czi", "", "has a name that matches"),
        ("--regions r.csv", "1,2\n3,4\n", "call them x and y"),
        ("--regions r.csv", "x (µm),y (µm)\n3,4\n", "must be in pixels"),
        ("--regions r.csv -o r.csv", "x,y\n3,4\n", "one of the inputs"),
        (
            "--regions r.csv",
            "index,shape-type,vertex-index,axis-0,axis-1\n0,line,0,3,4\n",
            "1 vertices",
        ),
    ],
)
def test_a_mistake_is_named_and_writes_no_table(measure, capsys, words, text, cause):
    Path("r.csv").write_text(text, encoding="utf-8")
    assert measure(f"raw/denoised {words}", 1) is None
    assert cause in capsys.readouterr().err
