"""The probe's motion, the mosaic and super-resolution, against the scene that was filmed."""

import numpy as np
import pytest
from scipy import ndimage

import napari_nlbayes as nlb
from napari_nlbayes.fibres.video.motion import Follower


def texture(sd, seed=0):
    scene = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(600, 1900)), sd)
    return 500 + 100 * scene / scene.std()


def light(probe, scene, position):
    return ndimage.map_coordinates(scene, (probe.centres + position).T, order=1)


def film(probe, scene, positions):
    black = np.zeros(probe.flat.shape)
    frames = [probe.frame(light(probe, scene, own), n, on=black) for n, own in enumerate(positions)]
    return nlb.restore_frames(np.stack(frames), probe.bundle, "TYX")


def error(picture, scene, corner):
    """As a share of the scene's SD, after fitting a gain and an offset."""
    is_seen = ndimage.binary_erosion(np.isfinite(picture) & (picture != 0), iterations=20)
    truth = ndimage.map_coordinates(scene, (np.argwhere(is_seen) + corner).T, order=1)
    return np.sqrt(1 - np.corrcoef(picture[is_seen], truth)[0, 1] ** 2)


def placed(probe, lights):
    follower = Follower(probe.bundle)
    return [follower.look(follower.view(own.astype(np.float32))).placement for own in lights]


def test_a_sweep_over_four_fields_gives_its_scene(probe):
    times, scene = np.linspace(0, 1, 30), texture(9)
    positions = np.column_stack([60 + 50 * np.sin(6 * times), 1260 * times])
    restored = film(probe, scene, positions)
    misses = restored.motion[["y", "x"]].to_numpy() - (positions - positions[0])
    assert np.hypot(*misses.T).max() < 0.25 * probe.spacing
    mosaic = restored.mosaic()
    assert mosaic.image.shape[1] == pytest.approx(1260 + np.ptp(probe.centres[:, 1]), abs=5)
    assert error(mosaic.image, scene, mosaic.origin + positions[0]) < 0.1


def test_uneven_cores_do_not_hold_the_frames_together(probe):
    gains = np.random.default_rng(0).lognormal(0, 0.15, len(probe.centres))
    positions = 50 + np.arange(6)[:, None] * np.array([1.0, 2.5])
    found = placed(probe, [gains * light(probe, texture(9), own) for own in positions])
    misses = np.array([own.position for own in found]) - (positions - 50)
    assert np.hypot(*misses.T).max() < 0.25 * probe.spacing


def test_a_blank_frame_is_bridged_and_a_jump_begins_a_stretch(probe):
    blank = np.random.default_rng(0).normal(20, 2, len(probe.centres))
    first, later, other = (
        light(probe, texture(9, seed), (0, x)) for seed, x in ((0, 0), (0, 30), (1, 0))
    )
    found = placed(probe, [first, blank, later, other, other])
    assert [own.is_measured for own in found] == [True, False, True, True, True]
    assert [own.stretch for own in found] == [0, 0, 0, 1, 1]
    assert found[2].position == pytest.approx((0, 30), abs=1)


def test_objects_lie_on_their_own_light_in_the_mosaic(video, bundle):
    mosaic = nlb.restore_frames(video.frames, bundle, "TYX").mosaic()
    rows, columns = np.rint(mosaic.objects[["y", "x"]].to_numpy()).astype(int).T
    assert len(rows) > 5
    assert np.median(mosaic.image[rows, columns]) > np.nanquantile(mosaic.image, 0.99)


def test_shifted_frames_resolve_what_one_cannot(probe):
    scene = texture(2.5) + texture(9, seed=1) - 400
    positions = 20 + np.random.default_rng(0).uniform(0, 15, (10, 2))
    restored = film(probe, scene, positions)
    sharper = restored.super_resolved(3)
    single = error(restored.scene_picture(3)[..., 0], scene, positions[3])
    assert error(sharper.image, scene, positions[3]) < 0.6 * single
    rows, columns = np.rint(probe.centres[probe.bundle.is_dead]).astype(int).T
    assert np.nanmedian(sharper.image[rows, columns]) > 0.8 * np.nanmedian(sharper.image)


@pytest.mark.parametrize(("frame", "cause"), [(0, "shifted against it"), (3, "no frame 3")])
def test_super_resolution_needs_shifts(probe, frame, cause):
    with pytest.raises(ValueError, match=cause):
        film(probe, texture(9), np.zeros((3, 2))).super_resolved(frame)


def test_a_small_bundle_sees_each_jump(bundle):
    follower, scenes = Follower(bundle), (texture(12, seed) for seed in range(20))
    lights = (ndimage.map_coordinates(own, bundle.centres.T, np.float32, 1) for own in scenes)
    assert [follower.look(follower.view(own)).placement.stretch for own in lights] == list(
        range(20)
    )


@pytest.mark.filterwarnings("ignore:.*were taken for flickers")
def test_the_specks_of_turning_tissue_are_not_moving_objects(tissue):
    frame, middle = tissue.clean / np.maximum(tissue.flat, 1), tissue.centres.mean(axis=0)
    values = tissue.flat.max() * ndimage.map_coordinates(frame, tissue.centres.T, order=1)
    values = np.where(tissue.bundle.is_dead, np.median(values), values).astype(np.float32)
    offsets, frames = (tissue.centres - middle) @ (1, 1j), []
    for n in range(16):
        turned = offsets * np.exp(1j * np.radians(2 * n))
        seen = tissue.bundle.interpolator.at(values, middle + np.c_[turned.real, turned.imag])
        seen = np.nan_to_num(seen, nan=np.median(values))
        frames.append(tissue.frame(seen, n, on=0 * frame, photons_per_count=33))
    restored = nlb.restore_frames(np.stack(frames), tissue.bundle, "TYX")
    assert (restored.objects["frame_probability"] < 0.1).sum() == 0
