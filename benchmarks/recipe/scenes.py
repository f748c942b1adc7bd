"""Clean scenes of about unit brightness: cut from pictures, and set in motion."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch.nn import functional

# A plane's own comes first, and then its adjacent planes, in steps along Z or T.
LAYOUTS = [(0, -1, 1, -2, 2)] * 4 + [
    (0, 1, 2, 3, 4),
    (0, -1, 1, 2, 3),
    (0, -1, 1, 2),
    (0, 1, 2, 3),
    (0, -1, 1),
    (0, 1),
]


def between(rng, low, high):
    """Draw evenly on a logarithmic scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def unit_brightness(light):
    return (light / (np.quantile(light, 0.998) + 0.05 * light.max() + 1e-12)).astype(np.float32)


def crop(rng, planes, side):
    """Cut a square from the last two axes, in any of its eight orientations."""
    top, left = (rng.integers(size - side + 1) for size in planes.shape[-2:])
    square = planes[..., top : top + side, left : left + side]
    square = square[..., :: rng.choice((1, -1)), :: rng.choice((1, -1))]
    return square.swapaxes(-1, -2) if rng.random() < 0.5 else square


def smooth_field(rng, count, side, size):
    """Return random planes of about unit variance, with features of this size in pixels."""
    knots = torch.from_numpy(rng.standard_normal((1, count, *[int(side / size) + 2] * 2), "f4"))
    return functional.interpolate(knots, (side, side), mode="bicubic")[0].numpy()


def smooth_scene(rng, side):
    """Return one plane of light that varies smoothly everywhere, with no edge and no flat area."""
    field = gaussian_filter(rng.normal(size=(side, side)), between(rng, 1.2, 8), mode="wrap")
    field *= between(rng, 0.25, 1) / field.std()
    return unit_brightness(np.exp(field) if rng.random() < 0.6 else 1.1 + np.tanh(field))[None]


class Picture:
    """A clean real image at several magnifications. Bright places are cut out more often."""

    def __init__(self, image, scales):
        light = unit_brightness((image - np.quantile(image, 0.005)).clip(0))
        self.levels = [
            functional.interpolate(
                torch.from_numpy(light)[None, None], scale_factor=s, mode="bicubic", antialias=True
            )[0, 0].numpy()
            for s in scales
        ]
        odds = gaussian_filter(light[::8, ::8], 1) ** 0.7 + 0.02
        self.odds, self.grid = np.cumsum(odds / odds.sum()), odds.shape

    def place(self, rng):
        """Return one magnification, and a place in it."""
        level = self.levels[rng.integers(len(self.levels))]
        cell = np.unravel_index(np.searchsorted(self.odds[:-1], rng.random()), self.grid)
        return level, (cell + rng.random(2)) / self.grid * level.shape


class Scenes:
    """`planes` and `volumes` are simulated, and `pictures` are real."""

    def __init__(self, planes, volumes, pictures, picture_share):
        self.planes, self.volumes = planes, volumes
        self.pictures, self.picture_share = pictures, picture_share

    def plane(self, rng, side):
        return self._layer(rng, np.zeros((1, 2, side, side), np.float32))

    def stack(self, rng, side, steps):
        """Return slices of a volume, or frames that are still, move, or are unrelated."""
        kind, times = rng.random(), np.array(steps)
        if kind < 0.25:
            volume = self.volumes[rng.integers(len(self.volumes))][:: rng.choice((1, -1))]
            first = rng.integers(-times.min(), len(volume) - times.max())
            return crop(rng, volume[first + times], side)
        if kind < 0.29:
            return np.concatenate([self.plane(rng, side) for _ in steps])
        if kind < 0.68:
            film = self.plane(rng, side).repeat(len(steps), 0)
        else:
            film = self._moving(rng, side, times)
            if rng.random() < 0.4:
                second = self._moving(rng, side, times * (rng.random() < 0.5))
                film = (film + between(rng, 0.3, 3) * second) / 2
        if rng.random() < 0.25:
            flicker = smooth_field(rng, len(steps), side, between(rng, 4, 60))
            film = film * np.exp(between(rng, 0.01, 0.3) * flicker)
        return film

    def _moving(self, rng, side, times):
        flow = rng.random() * smooth_field(rng, 2, side, between(rng, 15, 80))
        flow = between(rng, 0.05, 3) * (flow + rng.normal(size=(2, 1, 1)))
        times = times + rng.normal(0, 0.2, len(times))
        return self._layer(rng, (times[:, None, None, None] * flow).astype(np.float32))

    def _layer(self, rng, shifts):
        """Return one view of a scene for each field of shifts, which is (2, side, side)."""
        side = shifts.shape[-1]
        if rng.random() < self.picture_share:
            source, centre = self.pictures[rng.integers(len(self.pictures))].place(rng)
            step = between(rng, 0.85, 1.1)
        else:
            source = self.planes[rng.integers(len(self.planes))]
            if len(shifts) == 1 and rng.random() < 0.6:
                return crop(rng, source[None], side)
            centre, step = rng.uniform(0.35, 0.65, 2) * source.shape, between(rng, 0.45, 1.1)
        angle = rng.uniform(0, 2 * np.pi)
        turn = step * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        turn[0] *= rng.choice((1, -1))
        places = (np.indices((side, side), np.float32) - side / 2 + shifts).transpose(0, 2, 3, 1)
        # In the range from −1 to 1, and with X first, as `grid_sample` takes them.
        grid = ((places @ turn + centre) / source.shape * 2 - 1)[..., ::-1].astype(np.float32)
        views = functional.grid_sample(
            torch.from_numpy(source)[None, None],
            torch.from_numpy(grid).reshape(1, -1, side, 2),
            "bicubic",
            "reflection",
            align_corners=False,
        )
        return views.view(-1, side, side).numpy().clip(0)
