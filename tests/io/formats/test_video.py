import struct

import numpy as np
import pytest
from phantoms import pixels
from videos import write_video

import napari_nlbayes as nlb

NOISE = pixels(12, 32, 48, 3, dtype=np.uint8)


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("name", "codec"), [("vidéo.AVI", ("mjpeg", "yuvj420p")), ("a.mp4", ("mpeg4", "yuv420p"))]
)
@pytest.mark.parametrize("tint", [(1, 1, 1), (1, 0.5, 0.25)])
def test_a_video_keeps_its_frames_and_colours(tmp_path, name, codec, tint):
    path = tmp_path / name
    rgb = (np.linspace(40, 220, 12)[:, None, None, None] * np.ones((32, 48, 3)) * tint).astype("u1")
    write_video(path, rgb, *codec)
    (video,) = nlb.read(path)
    assert video.frame_interval == pytest.approx(0.05)
    assert video.axes.startswith("TYX")
    assert np.abs(video.data.reshape(12, 32, 48, -1) - rgb.astype(int)).max() < 8
    cut(path, path.stat().st_size // 4)
    with pytest.raises(ValueError, match="cannot be read"):
        nlb.read(path)


def test_a_video_is_grey_only_if_every_pixel_is(tmp_path):
    path, frames = tmp_path / "a.avi", NOISE[..., :1].repeat(3, axis=-1)
    write_video(path, frames, "ffv1", "bgr0")
    np.testing.assert_array_equal(nlb.read(path)[0].data, frames[..., 0], strict=True)
    frames[7, 3, 3, 2] ^= 1
    write_video(path, frames, "ffv1", "bgr0")
    np.testing.assert_array_equal(nlb.read(path)[0].data, frames, strict=True)


@pytest.mark.parametrize("codec", [("rawvideo", "bgr24"), ("mjpeg", "yuvj420p")])
def test_a_cut_frame_is_left_out_and_many_are_refused(tmp_path, codec):
    path = tmp_path / "a.avi"
    write_video(path, NOISE, *codec)
    whole = nlb.read(path)[0].data
    cut(path, 400)
    np.testing.assert_array_equal(nlb.read(path)[0].data, whole[:-1])
    cut(path, path.stat().st_size // 3)
    with pytest.raises(ValueError, match=r"cut short, with \d of its 12 frames"):
        nlb.read(path)


def test_a_video_is_turned_as_its_header_says(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, NOISE, "mpeg4", "yuv420p")
    stored = nlb.read(path)[0].data
    upright, clockwise = (
        struct.pack(">9i", *(n << 16 for n in (a, b, 0, -b, a, 0, 0, 0)), 1 << 30)
        for a, b in ((1, 0), (0, 1))
    )
    start, track = path.read_bytes().split(b"tkhd")
    path.write_bytes(start + b"tkhd" + track.replace(upright, clockwise))
    np.testing.assert_array_equal(nlb.read(path)[0].data, np.rot90(stored, -1, axes=(1, 2)))


def test_a_title_in_another_encoding_does_no_harm(tmp_path):
    path = tmp_path / "a.avi"
    write_video(path, NOISE, "rawvideo", "bgr24")
    path.write_bytes(path.read_bytes().replace(b"Lavf", "5 µm".encode("latin-1")))
    np.testing.assert_array_equal(nlb.read(path)[0].data, NOISE)
