"""Random tissue with no bacteria. Lengths are in core spacings.

It shares no code with `napari_nlbayes.simulate`, whose videos are used for scoring.
"""

import numpy as np
import tifffile
from scipy import fft, ndimage
from scipy.spatial import KDTree
from scipy.special import expit

# A texture repeats after this many pixels, of which two make a core spacing.
SIDE = 320
# These show separate small spots, which nothing could tell from bacteria.
_SPOTTED = ("fly_002_d", "human_d0", "nuclear_protein", "scanR", "vitra", "jump_ch5", "mouselight")
# Scenes for scoring are made of these.
_HELD_OUT = ("maize", "nf1_d6")
_OTHER_SHARES = {
    "specimen": 0.22,
    "leaves": 0.2,
    "paper": 0.24,
    "clouds": 0.11,
    "tiles": 0.11,
    "strands": 0.07,
    "walls": 0.05,
}


def between(rng, low, high, size=None):
    """Draw evenly on a log scale."""
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def read_specimens(folder):
    paths = sorted(folder.glob("*/*.tif"))
    kept = [path for path in paths if not any(word in str(path) for word in _SPOTTED + _HELD_OUT)]
    planes = (tifffile.imread(path).astype(np.float32) for path in kept)
    return [(plane - np.quantile(plane, 0.02)).clip(0) for plane in planes if plane.ndim == 2]


class Tissues:
    """Holds a stock of textures, and mixes a new scene from them for each frame."""

    def __init__(self, specimens, rng, stock):
        self.rng, self._specimens = rng, specimens
        makers = self._strands, self._cells, self._walls, self._leaves, self._clouds, self._tiles
        self._stock = {
            make.__name__[1:]: [make().astype(np.float32) for _ in range(stock)] for make in makers
        }
        self._white = [rng.normal(size=(SIDE, SIDE)) for _ in range(8)]
        self._fields = {
            width: [_standardised(_blurred(white, 2 * width)) for white in self._white]
            for width in (0.35, 0.6, 1, 2, 5, 15)
        }

    def field(self, places, *widths):
        """Return a Gaussian field of unit variance, with one of these correlation lengths."""
        return self._read(self._fields[self.rng.choice(widths)], places)

    def lung(self, places):
        """Strands of elastin, cells and haze, with a grain of their own."""
        rng = self.rng
        light = np.exp(rng.uniform(0.1, 0.7) * self.field(places, 5, 15))
        for kind, chance in (("strands", 0.8), ("strands", 0.3), ("cells", 0.5), ("walls", 0.2)):
            if rng.random() < chance:
                patchy = np.exp(rng.uniform(0, 0.7) * self.field(places, 5, 15))
                light += between(rng, 0.5, 10) * patchy * self._read(self._stock[kind], places)
        if rng.random() < 0.3:
            light += between(rng, 0.5, 4) * self._specimen(places, aperture=0.4)
        return light * self._grain(places, 0.02, 0.25)

    def other_kind(self):
        return self.rng.choice(list(_OTHER_SHARES), p=list(_OTHER_SHARES.values()))

    def other(self, kind, places, aperture):
        """Specimens, test targets and paper. `aperture` is the SD of a core's blur."""
        rng = self.rng
        if kind == "specimen":
            light = self._specimen(places, aperture) ** rng.uniform(0.5, 1)
        elif kind == "paper":
            # Fibres that absorb, as in paper, with the light coming through gaps between them.
            fibres = sum(self._read(self._stock["strands"], places, 0.9) for _ in range(2))
            light = np.exp(
                -between(rng, 1, 6)
                * (fibres - np.quantile(fibres, 0.15)).clip(0)
                / (fibres.mean() + 1e-9)
            )
        else:
            light = self._read(self._stock[kind], places, 1.3 if aperture else between(rng, 1, 4))
        light = light / (light.mean() + 1e-9) + between(rng, 0.01, 1)
        return light * self._grain(places, 0.01, 0.35) if rng.random() < 0.4 else light

    def _grain(self, places, least, most):
        """Return a factor with fine texture, which is rougher in some areas than in others."""
        rng = self.rng
        fine = self.field(places, 0.35, 0.6, 1) + rng.uniform(0, 1) * self.field(places, 1, 2)
        strength = np.exp(rng.uniform(0, 0.5) * self.field(places, 2, 5, 15))
        return np.exp((between(rng, least, most) * strength).clip(max=0.45) * fine)

    def _read(self, pictures, places, zoom=1.3, mode="grid-wrap"):
        rng = self.rng
        picture = pictures[rng.integers(len(pictures))]
        turn = 2 * zoom * between(rng, 0.6, 1) * np.exp(2j * np.pi * rng.random())
        points = places @ (1, 1j) * turn + rng.uniform(0, picture.shape) @ (1, 1j)
        return ndimage.map_coordinates(picture, [points.real, points.imag], order=1, mode=mode)

    def _specimen(self, places, aperture):
        picture = self._specimens[self.rng.integers(len(self._specimens))]
        zoom = between(self.rng, 0.6, 2.2)
        size = np.minimum(picture.shape, 400)
        top, left = self.rng.integers(np.subtract(picture.shape, size) + 1)
        picture = picture[top : top + size[0], left : left + size[1]]
        picture = ndimage.gaussian_filter(picture, 1.6 * zoom * aperture)
        light = self._read([picture], places, zoom, "mirror")
        return light / (np.quantile(light, 0.9) + 0.1 * picture.mean() + 1e-9)

    def _noise(self, low, high):
        white = self.rng.normal(size=(SIDE, SIDE))
        return _standardised(_blurred(white, 2 * between(self.rng, low, high)))

    def _strands(self):
        rng, light = self.rng, 0
        for _ in range(3):
            width, dye = between(rng, 0.7, 5), np.zeros((SIDE, SIDE))
            for _ in range(int(between(rng, 2, 120 / width))):
                steps = int(between(rng, 60, 900))
                turns = rng.normal(rng.normal(0, 0.004), between(rng, 0.005, 0.06), steps)
                path = np.cumsum(np.exp(1j * (rng.uniform(0, 7) + np.cumsum(turns)))) / 2
                pixels = (np.array([path.real, path.imag]) + rng.uniform(0, SIDE, (2, 1))) % SIDE
                np.add.at(dye, tuple(pixels.astype(int)), between(rng, 0.15, 1.5) * 1.25 * width)
            beads = np.exp(rng.uniform(0.03, 0.5) * self._noise(0.5, 4))
            light = light + _blurred(dye, width) * beads
        return light

    def _cells(self):
        """Granular cells, 5 to 20 cores wide."""
        rng, light = self.rng, np.zeros((SIDE, SIDE))
        rows, columns = np.indices(light.shape) + rng.uniform(1, 3) * np.array(
            [self._noise(0.8, 3) for _ in "yx"]
        )
        radius = between(rng, 6, 16)
        for y, x in rng.uniform(0, SIDE, (int(between(rng, 8, 9000 / radius**2)), 2)):
            distance = np.hypot(rows - y, columns - x)
            body = expit(1.5 * (radius * between(rng, 0.8, 1.3) - distance).clip(-20))
            light = np.maximum(light, between(rng, 0.3, 2) * body)
        return light * np.exp(rng.uniform(0.15, 0.6) * self._noise(0.4, 1))

    def _walls(self):
        walls = np.exp(-((self._noise(2, 8) / between(self.rng, 0.12, 0.5)) ** 2))
        return _blurred(walls * np.exp(self.rng.uniform(0, 0.5) * self._noise(1, 6)), 0.8)

    def _tiles(self):
        """Packed cells of uneven size and brightness, with bright or dark borders."""
        rng = self.rng
        seeds = rng.uniform(0, SIDE, (int(SIDE / between(rng, 6, 30)) ** 2, 2))
        pixels = np.dstack(np.indices((SIDE, SIDE)) + np.array([self._noise(1, 3) for _ in "yx"]))
        distances, cells = KDTree(seeds, boxsize=SIDE).query(pixels % SIDE, 2)
        border = np.exp(-((np.diff(distances)[..., 0] / between(rng, 1, 4)) ** 2))
        inside = np.exp(rng.normal(0, rng.uniform(0.1, 0.4), len(seeds)))[cells[..., 0]]
        strength = np.exp(0.4 * self._noise(1, 4))
        return _blurred(inside * np.exp(rng.uniform(-2, 1.5) * border * strength), 0.7)

    def _clouds(self):
        """Texture at every scale, as in paper or a photograph."""
        frequency = np.hypot(fft.fftfreq(SIDE)[:, None], fft.rfftfreq(SIDE)) + 0.005
        spectrum = fft.rfft2(self.rng.normal(size=(SIDE, SIDE)))
        clouds = fft.irfft2(spectrum / frequency ** self.rng.uniform(0.6, 1.8))
        clouds = _standardised(_blurred(clouds, self.rng.uniform(0.6, 1.5)))
        return expit(between(self.rng, 0.3, 3) * clouds + self.rng.normal(-0.5, 0.7))

    def _leaves(self):
        """Overlapping even shapes, which give sharp edges, corners and bars."""
        rng, light = self.rng, np.full((SIDE, SIDE), 0.3)
        points = np.indices(light.shape).transpose(1, 2, 0) @ (1, 1j)
        is_target = rng.random() < 0.4
        for size in np.sort(between(rng, 10, 120, int(between(rng, 8, 200))))[::-1]:
            offsets = (points - rng.uniform(0, SIDE, 2) @ (1, 1j)) * np.exp(7j * rng.random())
            along, across = np.abs(offsets.real), np.abs(offsets.imag)
            breadth = max(size * between(rng, 0.04, 1), 1)
            if rng.random() < 0.4:
                is_inside = np.hypot(along / size, across / breadth) < 1
            else:
                is_inside = (along < size) & (across < breadth)
                if rng.random() < 0.3:
                    is_inside &= offsets.imag % (period := between(rng, 3, 16)) < period / 2
            light[is_inside] = rng.choice([0.03, 1]) if is_target else rng.uniform(0.03, 1)
        return _blurred(light, between(rng, 0.25, 1.5))


def _blurred(picture, sd):
    return ndimage.gaussian_filter(picture, sd, mode="wrap")


def _standardised(picture):
    return (picture - picture.mean()) / picture.std()
