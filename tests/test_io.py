import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import napari_nlbayes as nlb
from napari_nlbayes import io
from napari_nlbayes.stack import guess_axes


def pixels(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(0, 250, shape).astype(dtype)


@given(
    axes=st.sampled_from(["YX", "ZYX", "TYX", "TZCYX", "CZYX", "NYX", "YXS", "TYXS", "YXC", "XZY"]),
    length=st.integers(2, 5),
)
def test_a_written_tiff_reads_back(tmp_path_factory, axes, length):
    shape = [{"Y": 9, "X": 11, "S": 3}.get(axis, length) for axis in axes]
    sizes = {axis: size for axis, size in {"Z": 0.3, "Y": 0.125, "X": 0.1}.items() if axis in axes}
    interval = 2.5 if "T" in axes else None
    stack = nlb.Stack(pixels(*shape, dtype=np.float32), axes, sizes, frame_interval=interval)
    path = tmp_path_factory.mktemp("tiff") / "Bild µ.TIF"
    io.write(path, stack, {"note": "a\nb=c"})
    (loaded,) = nlb.read(path)
    np.testing.assert_array_equal(loaded.data, stack.data)
    assert (loaded.axes, loaded.frame_interval) == (axes, interval)
    assert loaded.pixel_size == pytest.approx(sizes)


def test_ome_scenes_channels_and_units(tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}, "PhysicalSizeZ": 2}
    for axis in "YX":
        metadata |= {f"PhysicalSize{axis}": 80, f"PhysicalSize{axis}Unit": "nm"}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(pixels(2, 9, 9), metadata=metadata)
        writer.write(pixels(12, 12))
    first, second = nlb.read(tmp_path / "a.ome.tif")
    assert (first.axes, first.channel_names) == ("CYX", ("DAPI", "GFP"))
    assert first.pixel_size == pytest.approx({"Y": 0.08, "X": 0.08})
    assert (second.axes, second.pixel_size) == ("YX", {})


def test_a_fourth_plane_is_not_taken_for_alpha(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", pixels(4, 9, 9), photometric="rgb", planarconfig="separate"
    )
    assert nlb.read(tmp_path / "a.tif")[0].axes == "CYX"


def test_pages_written_one_by_one_are_one_stack(tmp_path):
    for plane in pixels(6, 9, 9):
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True, metadata=None)
    assert [(s.shape, s.axes) for s in nlb.read(tmp_path / "a.tif")] == [((6, 9, 9), "ZYX")]


@pytest.mark.parametrize(
    ("shape", "axes"), [((9, 7), "YX"), ((9, 7, 3), "YXS"), ((9, 7, 2), "YXC")]
)
def test_png_keeps_sixteen_bits(tmp_path, shape, axes):
    data = pixels(*shape) * 257
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(data))
    (stack,) = nlb.read(tmp_path / "a.png")
    np.testing.assert_array_equal(stack.data, data)
    assert stack.axes == axes


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("flavour", [{"imagej": True}, {"ome": True}, {"metadata": None}, {}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_truncated_tiff_is_refused(tmp_path, share, flavour, compression):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, pixels(6, 64, 64), compression=compression, **flavour)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"cut\.tif cannot be read"):
        nlb.read(path)


@pytest.mark.parametrize(
    ("name", "cause"), [("a.png", "cannot be read"), ("a.mp4", "no video"), ("a.jpg", "not a TIFF")]
)
def test_other_files_are_refused(tmp_path, name, cause):
    (tmp_path / name).write_text("not a picture")
    with pytest.raises(ValueError, match=cause):
        nlb.read(tmp_path / name)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((30, 64, 64), "ZYX"),
        ((3, 64, 64), "CYX"),
        ((64, 64, 2), "YXC"),
        ((9, 30, 2, 64, 64), "TZCYX"),
        ((2, 30, 64, 64), "CZYX"),
        ((2, 2, 2, 64, 64), "NNCYX"),
    ],
)
def test_guessed_axes(shape, axes):
    assert guess_axes(shape) == axes


@pytest.mark.parametrize(("name", "codec"), [("vidéo.AVI", "MJPG"), ("a.mp4", "mp4v")])
@pytest.mark.parametrize("tint", [(1, 1, 1), (1, 0.5, 0.25)])
def test_a_video_keeps_its_frames_and_colours(tmp_path, name, codec, tint):
    path = tmp_path / f"written{name[-4:].lower()}"
    rgb = (np.linspace(40, 220, 12)[:, None, None, None] * np.ones((32, 48, 3)) * tint).astype("u1")
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 20, (48, 32))
    for frame in rgb:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    path = path.rename(tmp_path / name)
    (video,) = nlb.read(path)
    assert video.frame_interval == pytest.approx(0.05)
    assert video.axes.startswith("TYX")
    assert np.abs(video.data.reshape(12, 32, 48, -1) - rgb.astype(int)).max() < 8
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 4])
    with pytest.raises(ValueError, match="cannot be read"):
        nlb.read(path)


def test_numbered_files_are_listed_in_order(tmp_path):
    for name in ("10.tif", "9.tif", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in io.images_in(tmp_path)] == ["9.tif", "10.tif"]


def test_real_stacks_open_calibrated(real_data):
    stacks = {path.stem: nlb.read(path)[0] for path in io.images_in(real_data / "stacks")}
    golgi = stacks["xyz_calibrated_16bit__golgi_bfa"]
    assert golgi.pixel_size == pytest.approx({"Z": 0.3876, "Y": 0.3514, "X": 0.3514}, abs=1e-4)
    assert stacks["xyzc_16bit__dna_conf_wf"].axes == "ZCYX"
    assert all(stack.pixel_size["X"] > 0 for stack in stacks.values())
