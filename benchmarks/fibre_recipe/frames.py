"""Random frames with known objects: raw bundles, vendors' exports and scattered points."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from napari_nlbayes.fibres.bundle.exports import hexagonal_grid
from napari_nlbayes.fibres.bundle.graph import CoreGraph
from napari_nlbayes.fibres.bundle.interpolation import Interpolator
from napari_nlbayes.fibres.bundle.readout import read_cores
from napari_nlbayes.fibres.quantiles import medians_at

from .tissue import Tissues, between

RADIUS = 40
_LIT = 24


@dataclass(frozen=True)
class Frame:
    """`added` is the objects' light in each value, and `owner` the object that gives most of it.

    `scene` is the tissue's light with no noise. It is None for an export, whose noise depends on
    the vendor's processing, and so is no better known than its tissue. `kind` names the scene,
    and `zero` is the value of no light, which is known for an export alone.
    """

    graph: CoreGraph
    values: np.ndarray
    step: float
    added: np.ndarray
    owner: np.ndarray
    scene: np.ndarray | None
    kind: str
    zero: float | None = None


class Probe:
    def __init__(self, centres):
        self.graph, self.tree = CoreGraph.of(centres), KDTree(centres)

    @classmethod
    def packed(cls, rng):
        """A hexagonal lattice that is bent, jittered and now and then of two grains."""
        grids = [hexagonal_grid((200, 200), 1) @ (1, 1j) - (100 + 100j) for _ in range(2)]
        first, second = (grid * np.exp(7j * rng.random()) for grid in grids)
        border = rng.uniform(-40, 60)
        points = np.append(first[first.real < border], second[second.real > border + 0.7])
        points = points[np.abs(points) < RADIUS]
        centres = np.column_stack([points.real, points.imag])
        centres += rng.uniform(0, 0.6) * np.sin(centres[:, ::-1] / 5 + rng.uniform(0, 7, 2))
        return cls(centres + rng.normal(0, rng.uniform(0.02, 0.14), centres.shape))

    @classmethod
    def scattered(cls, rng):
        """Random pixels of a picture, from a few of them to all."""
        side = round(72 * rng.choice([1, between(rng, 1.5, 8)], p=[0.1, 0.9]))
        pixels = np.column_stack(np.divmod(rng.choice(side**2, 72**2, replace=False), side))
        return cls((pixels / side - 0.5) * 67)


class Exporter:
    """Draws a probe's cores as a vendor does, and reads the picture as the plugin does."""

    def __init__(self, probe, rng):
        self.probe, self.spacing = probe, between(rng, 2.8, 4.5)
        middle = (RADIUS + 2) * self.spacing
        self.shape = (round(2 * middle),) * 2
        drawn = CoreGraph.of(probe.graph.centres * self.spacing + middle)
        self.interpolator = Interpolator(drawn, self.shape)
        # The plugin has to measure the spacing, and does so with an error.
        grid = hexagonal_grid(self.shape, self.spacing * np.exp(rng.normal(0, 0.1)))
        grid = grid[np.hypot(*(grid - middle).T) < (RADIUS - 1.8) * self.spacing]
        self.graph = CoreGraph.of(grid)
        self.nearest_core = probe.tree.query((grid - middle) / self.spacing)[1]

    def draw(self, values, blur):
        picture = self.interpolator.linear(values[:, None])
        return ndimage.gaussian_filter(picture, (blur * self.spacing,) * 2 + (0,))

    def read(self, picture):
        return read_cores(picture, self.graph.centres, self.graph.spacing, "spot")[:, 0]


class Frames:
    def __init__(self, specimens, seed, stock=60):
        self.rng = rng = np.random.default_rng(seed)
        self.tissues = Tissues(specimens, rng, stock)
        self._packed = [Probe.packed(rng) for _ in range(stock // 2)]
        self._scattered = [Probe.scattered(rng) for _ in range(stock // 4)]
        self._exporters = [Exporter(probe, rng) for probe in self._packed]

    def frame(self):
        makers = self._export, self._raw, self._points, self._plain
        return self.rng.choice(makers, p=[0.35, 0.39, 0.17, 0.09])()

    def _raw(self):
        rng, probe = self.rng, self.rng.choice(self._packed)
        kind = "lung" if rng.random() < 0.22 else self.tissues.other_kind()
        values, added, owner, scene = self._filmed(probe, kind, faintest=0.6)
        if rng.random() < 0.12:
            values = values.clip(max=np.quantile(values, 1 - between(rng, 0.001, 0.1)))
        if rng.random() < 0.1:
            values = values.clip(np.quantile(values, rng.uniform(0, 0.6)))
        step = np.quantile(np.abs(values), 0.99) / between(rng, 5, 3000) + 1e-9
        if rng.random() < 0.25:
            values = np.rint(values / step) * step
        else:
            values, step = values + rng.normal(0, step / 9, len(values)), step / 3
        return Frame(probe.graph, values, step, added, owner, scene, kind)

    def _export(self):
        rng, exporter = self.rng, self.rng.choice(self._exporters)
        kind = "lung" if rng.random() < 0.85 else self.tissues.other_kind()
        values, added, owner, _ = self._filmed(exporter.probe, kind, faintest=2)
        if rng.random() < 0.4:
            # Vendors reduce noise, and video codecs do too.
            residual = values - medians_at(values, exporter.probe.graph.adjacent)
            limit = between(rng, 0.5, 3) * np.median(np.abs(residual))
            values = values - rng.uniform(0.3, 0.8) * residual.clip(-limit, limit)
        blur = rng.choice([0, rng.uniform(0.1, 0.35)])
        black = rng.choice(
            [0, rng.uniform(0.3, 1) * np.quantile(values, between(rng, 0.001, 0.03))]
        )
        white = np.quantile(values, 1 - between(rng, 0.001, 0.03)) * rng.choice([1, 1, 1.3, 2])
        white = max(white, np.quantile(values, 0.9), black + 1e-3)
        picture = (exporter.draw(values, blur) - np.float32(black)) / np.float32(white - black)
        picture = np.rint(picture.clip(0, 1) * np.float32(rng.choice([127, 255])))
        added = exporter.read(exporter.draw(added, blur)) * picture.max() / (white - black)
        owner = owner[exporter.nearest_core]
        return Frame(exporter.graph, exporter.read(picture), 1 / 3, added, owner, None, kind, 0)

    def _plain(self):
        """Next to nothing but noise: a dark field, or a channel whose tissue has been cancelled."""
        rng, probe = self.rng, self.rng.choice(self._packed + self._scattered[:6])
        tissue = self.tissues.lung(probe.graph.centres)
        tissue = tissue / np.median(tissue)
        noise = np.hypot(1, between(rng, 0.1, 5) * tissue**0.5)
        noise /= np.median(noise)
        scene = between(rng, 0.01, 1) * tissue
        scene += between(rng, 0.01, 30) * self.tissues.field(probe.graph.centres, 15)
        places = self._places(probe, self._load(), np.ones(len(tissue)))
        typical = between(rng, 4, rng.choice([15, 15, 1000])) * max(len(places) / 100, 1) ** 0.35
        signs = np.where(rng.random(len(places)) < rng.choice([0, 0, 0, 0.3]), -1, 1)
        heights = signs * typical * rng.lognormal(0, 0.3, len(places))
        added, owner = self._lit(probe, places, heights, 0.8, 0.1 * (len(places) < 80))
        values, step = scene + added + rng.normal(0, noise), between(rng, 0.003, 2)
        if step > 0.3 and rng.random() < 0.5:
            values = np.rint(values / step) * step
        if rng.random() < 0.15:
            # Single photons are counted.
            scene = np.full(len(scene), between(rng, 0.03, 5))
            added = added.clip(0) * max(scene[0], 1) ** 0.5
            values, step = rng.poisson(scene + added).astype(float), 1
        return Frame(probe.graph, values, step, added, owner, scene, "plain")

    def _points(self):
        """Single values that are off by any amount, as in the outlier paper."""
        rng, probe = self.rng, self.rng.choice(self._scattered)
        count = len(probe.graph)
        kind = "leaves" if rng.random() < 0.25 else self.tissues.other_kind()
        light = self.tissues.other(kind, probe.graph.centres, aperture=0)
        light = (light / np.quantile(light, 0.99)).clip(max=between(rng, 1, 3))
        values = light + rng.normal(0, between(rng, 0.002, 0.05), count)
        added, owner = np.zeros(count), np.full(count, -1)
        objects = rng.poisson(count * between(rng, 3e-4, 0.12)) * (rng.random() < 0.75)
        sizes = np.where(rng.random(objects) < rng.choice([0, 0, 0, 0.1]), 12, 1)
        mean = rng.choice([0, between(rng, 0.08, 3), -between(rng, 0.1, 1)], p=[0.25, 0.65, 0.1])
        spread = abs(mean) * rng.uniform(0, 0.5) or between(rng, 0.1, 0.6)
        near = probe.tree.query(probe.graph.centres[rng.choice(count, objects, False)], 12)[1]
        is_lit = np.arange(12) < rng.integers(1, sizes + 1)[:, None]
        owner[near[is_lit]] = np.nonzero(is_lit)[0]
        added[near[is_lit]] = rng.normal(mean, spread, objects)[owner[near[is_lit]]]
        return Frame(probe.graph, values + added, 0, added, owner, light, kind)

    def _filmed(self, probe, kind, faintest):
        """Return the cores' noisy values, and `added`, `owner` and `scene` as in `Frame`.

        A frame's typical object adds at least `faintest` times the light around it.
        """
        rng, graph = self.rng, probe.graph
        places, count = graph.centres, len(graph)
        is_lung = kind == "lung"
        light = self.tissues.lung(places) if is_lung else self.tissues.other(kind, places, 0.4)
        light /= np.median(light)
        level, width = medians_at(light, graph.adjacent), 1 if is_lung else 0.75
        photons = between(rng, 15, 1500) if is_lung else between(rng, 1, 100_000)
        error = between(rng, 0.01, 0.15) if is_lung else between(rng, 0.001, 0.15)
        if rng.random() < {"lung": 0.85, "leaves": 0.6, "paper": 0}.get(kind, 0.15):
            # Lung has specks of its own, which are the brighter the rougher it looks. Test targets
            # have faint glints of dust.
            roughness = np.hypot(1.5 * np.median(np.abs(light / level - 1)), photons**-0.5)
            contrast = rng.uniform(1, 3) * np.hypot(roughness, error)
            contrast = min(contrast, 0.4) if is_lung else between(rng, 0.03, 0.11)
            patchy = np.exp(rng.uniform(0, 1) * self.tissues.field(places, 2, 5, 15))
            specks = self._places(probe, between(rng, 0.002, 0.03), patchy * level ** rng.random())
            heights = rng.exponential(contrast, len(specks))
            # A dot of three times the light around it is a bacterium, so few specks come near that.
            heights %= rng.choice([1.3, 4], p=[0.85, 0.15])
            heights *= level[probe.tree.query(specks)[1]]
            light += self._lit(probe, specks, heights, width)[0]
        if rng.random() < 0.08:
            light += self._clumps(probe)
        read_noise = between(rng, 0.1, 1.5) / photons**0.5
        noise = np.median(np.abs(light - level)) * 1.5 + np.hypot(read_noise, photons**-0.5)
        added, owner = self._objects(probe, light, level, noise, width, is_lung, faintest)

        coupling = rng.choice([0, rng.uniform(0, 0.4)])
        light, added = (x + coupling * (x[graph.adjacent].mean(1) - x) for x in (light, added))
        gains = np.exp(
            (error * rng.standard_t(rng.choice([8, 30]) if is_lung else 100, count)).clip(-0.5, 0.5)
        )
        values = rng.poisson(photons * (light + added).clip(0, 1e6) * gains) / photons
        return values + rng.normal(0, read_noise, count), added, owner, light

    def _objects(self, probe, light, level, noise, width, is_lung, faintest):
        rng = self.rng
        load = self._load()
        places = self._places(probe, load, level if rng.random() < 0.3 else np.ones_like(level))
        cores = probe.tree.query(places)[1]
        if is_lung or rng.random() < 0.8:
            # From as bright as the tissue around them, to as bright as its brightest part.
            reference = np.maximum(level[cores], 0.5) ** rng.random()
            reference *= np.quantile(light, 0.99) ** rng.choice([0, rng.uniform(0, 0.6)])
            heights = between(rng, faintest, 8) * reference
        else:
            heights = np.full(len(places), between(rng, 4, rng.choice([30, 30, 1000])) * noise)
        # Very many faint objects would be a texture, which nothing tells from the tissue's own.
        heights = heights * max(load / 0.02, 1) ** 0.35
        heights = heights * np.exp(rng.normal(0, rng.uniform(0.1, 0.5), len(places)))
        if not is_lung and rng.random() < 0.2:
            is_dark = rng.random(len(places)) < min(1, between(rng, 0.001, 0.02) / (load + 1e-9))
            heights[is_dark] = -(rng.uniform(0.5, 1, len(places)) * light[cores])[is_dark]
        flat_share = rng.choice([0, 0.1, 1], p=[0.6, 0.25, 0.15]) * (load < 0.015)
        flat_share *= not is_lung or rng.random() < 0.3
        return self._lit(probe, places, heights, width, flat_share)

    def _load(self):
        return between(self.rng, 3e-4, 0.3) * (self.rng.random() < 0.75)

    def _places(self, probe, load, density):
        count = self.rng.poisson(load * len(density))
        cores = self.rng.choice(len(density), count, p=density / density.sum())
        return probe.graph.centres[cores] + self.rng.uniform(-0.5, 0.5, (count, 2))

    def _lit(self, probe, places, heights, width, flat_share=0):
        """Return the light of blurred rods, or of 1 to 12 evenly lit cores, and their owners.

        `width` scales the largest blur and length.
        """
        rng, count, cores = self.rng, len(places), len(probe.graph)
        near = probe.tree.query(places, _LIT)[1]
        offsets = (probe.graph.centres[near] - places[:, None]) @ (1, 1j)
        rods = rng.uniform(0.2, rng.choice([1, 1, 2 * width]), count) * np.exp(
            7j * rng.random(count)
        )
        along = np.linspace(-0.5, 0.5, 3)[:, None, None] * rods[:, None]
        blurs = between(rng, 0.25, 0.6 * width) * between(rng, 0.7, 1.4, (count, 1))
        shares = np.exp(-(np.abs(offsets - along) ** 2) / (2 * blurs**2)).sum(axis=0) + 1e-30
        is_flat = rng.random(count) < flat_share
        shares[is_flat] = np.arange(_LIT) < between(rng, 1, 13.5, (is_flat.sum(), 1)).astype(int)
        light = heights[:, None] * shares / shares.max(axis=1, keepdims=True)
        order, owner = np.argsort(np.abs(light), axis=None), np.full(cores, -1)
        owner[near.ravel()[order]] = order // _LIT
        return np.bincount(near.ravel(), light.ravel(), cores).astype(float), owner

    def _clumps(self, probe):
        """Bright areas that are too large to be one object."""
        light = np.zeros(len(probe.graph))
        for place in self._places(probe, 0.002, np.ones(len(light))):
            light[probe.tree.query(place, int(between(self.rng, 19, 120)))[1]] = 1
        return between(self.rng, 1, 6) * light * between(self.rng, 0.8, 1.2, len(light))
