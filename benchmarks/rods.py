"""Real fibre-bundle frames with simulated bacteria put into them, and two simple detectors."""

import numpy as np
from common import data_folder
from scipy import ndimage
from scipy.spatial import KDTree

import napari_nlbayes as nlb
from napari_nlbayes.fibres.bundle.graph import components

# Cores lie about 3.3 µm apart, and bacteria are 1 to 3 µm long.
LENGTHS, BLURS = (1 / 3.3, 3 / 3.3), (0.25, 0.55)
PHOTONS_PER_COUNT = 33


def read_plane(*parts):
    stack = nlb.read(data_folder("fibre", *parts))[0]
    return next(map(stack.read_plane, stack.planes())).astype(float)


class Specimen:
    """A frame with no bacteria. Objects are put and counted away from the rim and dead cores."""

    def __init__(self, flat, frame):
        self.flat, self.clean, self.bundle = flat, frame, nlb.calibrate_bundle(flat)
        self.centres, self.spacing = self.bundle.centres, self.bundle.graph.spacing
        self.tree = KDTree(self.centres)
        distances, self.near = self.tree.query(self.centres, 37)
        self.is_inner = distances[:, -1] < 3.7 * self.spacing
        self.is_inner &= ~self.bundle.is_dead[self.near].any(axis=1)
        self.cells = self.tree.query(np.moveaxis(np.indices(flat.shape), 0, -1))[1]
        self.unit = np.median(self.spots(flat))
        self.gains = np.maximum(self.spots(flat) / self.unit, 0.05)
        self.levels = self.ring_median(self.values(frame))

    @classmethod
    def real(cls, name):
        return cls(read_plane(name, "flat.tif"), read_plane(name, "image.tif"))

    @classmethod
    def painted(cls, picture):
        """Film a picture, blurred as by a core, through the real bundle of `usaf`."""
        flat = read_plane("usaf", "flat.tif")
        specimen = cls(flat, 0 * flat)
        places = specimen.centres - specimen.centres.min(axis=0)
        zoom = (min(picture.shape) - 1) / places.max()
        blurred = ndimage.gaussian_filter(picture.astype(float), 0.4 * specimen.spacing * zoom)
        light = ndimage.map_coordinates(blurred, zoom * places.T, order=1)
        light = 20 + 150 * (light - light.min()) / np.ptp(light)
        return cls(flat, specimen.with_light(light, np.random.default_rng(0)))

    def spots(self, picture):
        blurred = ndimage.gaussian_filter(picture, self.spacing / 5)
        return ndimage.map_coordinates(blurred, self.centres.T, order=1)

    def values(self, frame):
        return self.spots(frame) / self.gains

    def ring_median(self, values):
        return np.median(values[self.near[:, 1:7]], axis=1)

    def places(self, count, rng, gap=4, min_level=0.0):
        is_free = self.is_inner & (self.levels >= min_level * np.median(self.levels))
        chosen = []
        for core in rng.permutation(len(is_free)):
            if is_free[core] and len(chosen) < count:
                chosen.append(core)
                is_free[self.tree.query_ball_point(self.centres[core], gap * self.spacing)] = False
        return self.centres[chosen] + rng.uniform(-0.5, 0.5, (len(chosen), 2)) * self.spacing

    def heights(self, places, factor):
        return factor * self.levels[self.tree.query(places)[1]]

    def rods(self, places, heights, rng):
        """Return the light of blurred rods, whose brightest cores have these heights."""
        count, near = len(places), self.tree.query(places, 12)[1]
        directions = np.exp(1j * rng.uniform(0, np.pi, count)) * rng.uniform(*LENGTHS, count)
        points = np.linspace(-0.5, 0.5, 7)[:, None, None] * directions[:, None]
        offsets = (self.centres[near] - places[:, None]) @ (1, 1j) / self.spacing
        blurs = rng.uniform(*BLURS, (count, 1))
        shares = np.exp(-(np.abs(offsets - points) ** 2) / (2 * blurs**2)).sum(axis=0)
        light = np.reshape(heights, (-1, 1)) * shares / shares.max(axis=1, keepdims=True)
        return np.bincount(near.ravel(), light.ravel(), len(self.centres))

    def with_light(self, light, rng):
        photons = light[self.cells] * self.flat / self.unit * PHOTONS_PER_COUNT
        return np.rint(self.clean + rng.poisson(photons.clip(0)) / PHOTONS_PER_COUNT)

    def restore(self, frame, axes=None, **options):
        """Return a default run's findings, limited to where objects are put."""
        return nlb.restore_frames(frame, self.bundle, axes, **options).findings.within(
            self.is_inner[self.cells]
        )

    def found(self, detections, places):
        """Count the places that have a detection within 1.2 spacings."""
        return int((distances_to(detections, places) < 1.2 * self.spacing).sum())

    def median_score(self, frame):
        values = self.values(frame)
        return values - self.ring_median(values)

    def laplacian_score(self, frame):
        filtered = ndimage.gaussian_laplace(self.values(frame)[self.cells], 0.6 * self.spacing)
        return -ndimage.map_coordinates(filtered, self.centres.T, order=1)

    def detector(self, score, false):
        """Return a filter with the lowest threshold that gives this many false objects."""
        scores = np.where(self.is_inner, score(self.clean), -np.inf)
        order = np.argsort(-scores)
        for kept in range(1, len(order)):
            pairs = KDTree(self.centres[order[:kept]]).query_pairs(1.4 * self.spacing)
            if components(np.array(list(pairs), int).reshape(-1, 2), kept).max() + 1 > false:
                break
        threshold = scores[order[kept - 1]]
        return lambda frame: self.centres[(score(frame) > threshold) & self.is_inner]


def distances_to(targets, places):
    return KDTree(targets).query(places)[0] if len(targets) else np.full(len(places), np.inf)


def bright(table):
    return table[table["kind"] == "bright"]
