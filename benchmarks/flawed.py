"""Seeded phantoms with the flaws of real detectors and of ordinary preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

import napari_nlbayes as nlb
from napari_nlbayes import simulate

SIDE = 128


@dataclass(frozen=True)
class Flawed:
    """`raw` is `flawless` with defects, then `resample`d plane by plane, and then with fills."""

    description: str
    raw: np.ndarray
    flawless: np.ndarray
    truth: np.ndarray
    is_measured: np.ndarray
    is_sound: np.ndarray
    noise: nlb.NoiseModel
    resample: Callable

    def error(self, image):
        return np.sqrt(np.mean((image - self.truth)[self.is_measured] ** 2))

    def error_elsewhere(self, image):
        """Leave the defects out, as removing them would hide any harm to the other pixels."""
        return np.sqrt(np.mean((image - self.truth)[self.is_measured & self.is_sound] ** 2))


def soft_bodies(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), 4)
    return 0.1 + (1 + np.tanh(1.5 * field / field.std() - 0.5)) / 2


def beads(seed):
    rng, points = np.random.default_rng(seed), np.zeros((SIDE, SIDE))
    points[*rng.integers(4, SIDE - 4, (2, 25))] = rng.uniform(0.5, 1, 25)
    light = ndimage.gaussian_filter(points, rng.uniform(0.8, 2.5))
    return light + 0.1 * light.mean()


def cells(seed):
    return simulate.confocal_specimen((SIDE, SIDE), seed=seed) + 0.5


def flawed_phantom(seed):
    rng = np.random.default_rng(seed)
    specimen = (cells, cells, soft_bodies, beads)[rng.integers(4)]
    mean, frames = 0.02 * 50_000 ** rng.random(), rng.choice([1, 1, 1, 4])
    light = specimen(seed)
    photons = np.stack([light * mean / light.mean()] * frames)
    noise = nlb.NoiseModel(1)
    if rng.random() < 0.7:
        gain = 2 * 10 ** rng.random()
        noise = nlb.NoiseModel(gain, 100 + 5 * gain, gain * 0.15 * 10 ** rng.random())
    detector = {name: getattr(noise, name) for name in ("gain", "offset", "read_noise")}
    flawless = simulate.detect(photons, seed=seed, **detector).round()
    words = [f"{frames} × {specimen.__name__}, {mean:.2g} photons, gain {noise.gain:.2g}"]
    raw, is_good = _with_defects(flawless, noise, rng, words)
    changes = _resampling(frames, rng, words)

    def resample(planes):
        return np.stack([change(own) for change, own in zip(changes, planes, strict=True)])

    raw, truth = resample(raw), resample(noise.gain * photons + noise.offset)
    is_sound = np.abs(resample(is_good.astype(float)) - 1) < 1e-3
    raw, is_measured = _with_fills(raw, rng, words)
    return Flawed(", ".join(words), raw, flawless, truth, is_measured, is_sound, noise, resample)


def _with_defects(flawless, noise, rng, words):
    raw, shape = flawless.copy(), flawless.shape[1:]

    def height(count):
        """From barely visible to overwhelming, in units of the noise in the brightest parts."""
        unit = max(noise.variance(np.quantile(flawless, 0.99)) ** 0.5, noise.gain)
        return unit * 10 * 100 ** rng.random(count)

    if rng.random() < 0.5:
        share = 0.0005 * 16 ** rng.random()
        is_hot = rng.random(shape) < share
        raw[:, is_hot] += height(is_hot.sum()).round()
        raw[:, rng.random(shape) < share / 4] = 0
        words.append(f"{share:.2%} hot pixels")
    if rng.random() < 0.3:
        for plane in raw:
            length, angle = rng.integers(1, 9), rng.uniform(0, 2 * np.pi)
            track = rng.uniform(10, SIDE - 10, (2, 1))
            track = track + np.outer([np.sin(angle), np.cos(angle)], np.arange(length))
            plane[*track.astype(int)] += (height(1) * rng.uniform(0.5, 1, length)).round()
        words.append("cosmic rays")
    return raw, raw == flawless


def _resampling(frames, rng, words):
    kind, order = rng.choice(["", "", "", "shifted", "rotated", "zoomed"]), rng.choice([1, 1, 3])
    if kind == "shifted":
        shifts = rng.uniform(-3, 3, (frames, 2))
        shifts[0] *= frames == 1
        changes = [partial(ndimage.shift, shift=own, order=order) for own in shifts]
    elif kind == "rotated":
        angle = 0.5 * 90 ** rng.random()
        changes = [partial(ndimage.rotate, angle=angle, order=order, reshape=False)] * frames
    elif kind == "zoomed":
        factor, order = rng.choice([1.5, 2, 3]), rng.choice([0, 1, 3])
        changes = [partial(ndimage.zoom, zoom=factor, order=order, mode="nearest")] * frames
    else:
        return [np.asarray] * frames
    words.append(f"{kind} with order {order}")
    return changes


def _with_fills(raw, rng, words):
    kind, side = rng.choice(["", "", "", "round field", "missing tile", "blank plane"]), len(raw[0])
    is_measured = np.ones(raw.shape, bool)
    if kind == "round field":
        is_measured[:, np.hypot(*np.indices((side, side)) - side / 2) > 0.45 * side] = False
    elif kind == "missing tile":
        is_measured[:, : side // 2, side // 2 :] = False
    elif kind == "blank plane" and len(raw) > 1:
        is_measured[2] = False
    else:
        return raw, is_measured
    fill = rng.choice([0, 0, np.nan, -9999])
    words.append(f"{kind} of {fill:g}")
    return np.where(is_measured, raw, fill), is_measured
