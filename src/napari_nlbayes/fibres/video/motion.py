"""The probe's motion over the tissue, from frame to frame.

Each frame gives two pictures, from two halves of its cores. One half of a frame is matched with
the other half of an earlier one, so that no core's own transmission can hold the frames together.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.graph import local_mean, local_median
from napari_nlbayes.fibres.quantiles import quantile
from napari_nlbayes.fibres.video.grid import bilinear
from napari_nlbayes.fibres.video.matching import CORES_PER_SAMPLE, refined

_Floats = NDArray[np.float64]
_Picture = NDArray[np.float32]

# In core spacings: a pixel of the pictures, and the SDs of their band-pass.
_PITCH, _FINE, _COARSE = 1.0, 1.0, 4.0
_MIN_OVERLAP = 0.35
# Of the scene's detail, the share that two frames must have in common.
_MIN_MATCH, _GOOD_MATCH, _SAME_SCENE = 0.5, 0.8, 0.9
# A frame serves as the reference until the probe has moved by this share of the field.
_KEY_REACH = 0.2
# Below this correlation of its halves, a frame that matches no other is left unmeasured.
_MIN_CLARITY = 0.5
# In core spacings.
_MIN_APART = 4
# In standard errors of the correlation of a frame's halves.
_MIN_SIGNIFICANCE = 4


class Placement(NamedTuple):
    """Where a frame lies on the tissue.

    Attributes
    ----------
    position
        The rows and columns to add to the bundle's centres. The first frame's are 0.
    stretch
        Counts up where the scene is another than before. Positions compare only within one.
    is_measured
        False for a frame with too little detail, which is taken to lie where the last one did.
    """

    position: _Floats
    stretch: int
    is_measured: bool


@dataclass(frozen=True, eq=False)
class Motion:
    """The `Placement` of each frame, as arrays."""

    positions: _Floats
    stretches: NDArray[np.intp]
    is_measured: NDArray[np.bool_]

    @classmethod
    def of(cls, placements: list[Placement]) -> "Motion":
        return cls(*map(np.array, zip(*placements, strict=True)))

    @classmethod
    def still(cls, frames: int) -> "Motion":
        return cls(np.zeros((frames, 2)), np.zeros(frames, np.intp), np.zeros(frames, bool))


@dataclass(frozen=True, eq=False)
class View:
    """One frame, with colours averaged.

    Attributes
    ----------
    values, cores
        One for each core; and as (cores, 1), with objects and defects cut down.
    halves
        (2, rows, columns): the detail in each half of those.
    """

    values: NDArray[np.float32]
    cores: NDArray[np.float32]
    halves: _Picture
    padded: tuple[int, ...]

    @cached_property
    def spectra(self) -> NDArray[np.complex64]:
        spectra: NDArray[np.complex64] = fft.rfft2(self.halves, self.padded)
        return spectra

    @cached_property
    def clarity(self) -> float:
        first, second = self.halves
        return _dot(first, second) / (math.sqrt(_dot(first, first) * _dot(second, second)) or 1)


def _dot(first: _Picture, second: _Picture) -> float:
    # Not by BLAS, whose threads go on spinning and take the cores from the frames.
    return float(np.einsum("i,i", first.ravel(), second.ravel(), dtype=np.float64))


class Look(NamedTuple):
    """Where a frame lies, and what it shows."""

    placement: Placement
    view: View


class Follower:
    """Places the frames of one video, in their order."""

    def __init__(self, bundle: Bundle) -> None:
        graph, self._interpolator = bundle.graph, bundle.interpolator
        self._graph, self._pitch = graph, _PITCH * graph.spacing
        places = (graph.centres - graph.centres.min(axis=0)) / self._pitch
        self._shape = tuple(np.ceil(places.max(axis=0)).astype(int) + 2)
        self._padded = tuple(fft.next_fast_len(round(1.7 * size), True) for size in self._shape)
        self._share_out = bilinear(places, self._shape).T.tocsr()
        self._in_half = np.random.default_rng(0).integers(0, 2, (len(graph), 1)) == np.arange(2)
        self._weights = self._blurred(self._in_half.astype(np.float32))
        # Near the rim, the band-pass sees one side only.
        density = self._weights[0].sum(axis=0)
        is_inside = density > 0.6 * np.median(density[density > 0.5 * density.max()])
        self._field = ndimage.binary_erosion(ndimage.binary_fill_holes(is_inside), iterations=2)
        inner = ndimage.binary_erosion(self._field, iterations=2).ravel().astype(np.float32)
        self._is_inner = self._share_out.T @ inner > 0.99
        spectrum = fft.rfft2(self._field.astype(np.float32), self._padded)
        overlap = fft.irfft2(np.abs(spectrum) ** 2, self._padded) / max(self._field.sum(), 1)
        self._scale = np.where(overlap > _MIN_OVERLAP, overlap.clip(_MIN_OVERLAP) ** -0.5, 0)
        self._reach = _KEY_REACH * min(self._shape)
        self._key: tuple[View, Placement] | None = None
        self._last: tuple[View, Placement] | None = None
        self._stretches = 0

    def look(self, view: View) -> Look:
        """Place the next frame."""
        # Without its spectra, which only placing needs.
        return Look(self._place(view), replace(view))

    def are_alike(self, first: Look, second: Look) -> bool:
        """Tell whether a shift explains two frames, as it does not if the tissue turned or bent."""
        if not (first.placement.is_measured or second.placement.is_measured):
            return True
        shift = (second.placement.position - first.placement.position) / self._pitch
        whole = np.rint(shift).astype(int)
        return refined(first.view.halves, second.view.halves, self._field, whole)[1] > _SAME_SCENE

    def _place(self, view: View) -> Placement:
        last = self._last[1] if self._last else Placement(np.zeros(2), 0, False)
        if view.clarity * np.sqrt(len(self._graph) / CORES_PER_SAMPLE) < _MIN_SIGNIFICANCE:
            return last._replace(is_measured=False)
        if self._key is None or self._last is None:
            self._key = self._last = view, last._replace(is_measured=True)
            return self._key[1]
        for reference in (self._key,) if self._key is self._last else (self._key, self._last):
            shift, match = self._shift(reference[0], view)
            if match >= _MIN_MATCH:
                position, stretch, _ = reference[1]
                is_near = np.hypot(*shift) < self._reach and match >= _GOOD_MATCH
                shift = self._by_cores(reference[0], view, shift * self._pitch)
                self._last = view, Placement(position + shift, stretch, True)
                self._key = reference if is_near else self._last
                return self._last[1]
        if view.clarity < _MIN_CLARITY:
            return last._replace(is_measured=False)
        # The key frame stays, as this may be one blurred frame and not a jump.
        self._stretches += 1
        self._last = view, Placement(last.position, self._stretches, True)
        return self._last[1]

    def view(self, values: NDArray[np.float32]) -> View:
        """`values` has one for each core, with NaN for the missing ones. Any thread may call."""
        if np.isnan(values).all():
            return View(
                values, values[:, None], np.zeros((2, *self._shape), np.float32), self._padded
            )
        # Bright objects and defects are cut down, as they need not move with the tissue.
        column = values[:, None].astype(np.float64)
        around = local_median(column, self._graph.nearest)
        residual = np.nan_to_num(column - around)
        typical, high = quantile(np.abs(residual), [0.5, 0.95])
        limit = max(4 * typical, high)
        even = (around - around.mean() + residual.clip(-limit, limit)).astype(np.float32)
        fine, coarse = self._blurred(even * self._in_half) / self._weights.clip(1e-6)
        return View(values, even, (fine - coarse) * self._field, self._padded)

    def _by_cores(self, reference: View, view: View, shift: _Floats) -> _Floats:
        """Improve a shift by Gauss-Newton steps, as a key frame's error stays in all later ones.

        All cores can be used, once the frames lie too far apart for a core to meet itself.
        """
        at, centres, spacing = self._interpolator.at, self._graph.centres, self._graph.spacing
        if np.hypot(*shift) < _MIN_APART * spacing:
            return shift
        own, theirs = self._band_passed(view), self._band_passed(reference)
        steps, improved = spacing / 2 * np.eye(2), shift
        rises = [at(own, centres + step) - at(own, centres - step) for step in steps]
        slopes = np.array(rises) / spacing
        for _ in range(3):
            terms = np.array([*slopes, at(theirs, centres + improved), own], np.float64)
            terms = np.where(np.isfinite(terms).all(axis=0), terms, 0)
            products = np.einsum("in,jn->ij", terms[:3], terms)
            improved = improved + np.linalg.lstsq(products[:, :3], products[:, 3])[0][:2]
        return improved if np.hypot(*(improved - shift)) < 2 * spacing else shift

    def _band_passed(self, view: View) -> NDArray[np.float32]:
        """This filter is short, so it is the same at all cores but the rim's, which get NaN."""
        values, nearest = view.cores.astype(np.float64), self._graph.nearest
        fine = (values + 2 * local_mean(values, self._graph.adjacent)) / 3
        detail = (fine - local_mean(fine, nearest))[:, 0]
        return np.where(self._is_inner, detail, np.nan).astype(np.float32)

    def _blurred(self, by_half: NDArray[np.float32]) -> _Picture:
        """Return (fine and coarse, halves, rows, columns)."""
        pictures = (self._share_out @ by_half).T.reshape(2, *self._shape)
        sds = (_FINE / _PITCH, _COARSE / _PITCH)
        blur = (
            ndimage.gaussian_filter(pictures, sd, mode="constant", truncate=3, axes=(1, 2))
            for sd in sds
        )
        return np.array(list(blur))

    def _shift(self, reference: View, view: View) -> tuple[_Floats, float]:
        """Return the pixels by which a view lies beyond the reference, and how well they match."""
        cross = (reference.spectra * view.spectra[::-1].conj()).sum(axis=0)
        peak = np.unravel_index(
            (fft.irfft2(cross, self._padded) * self._scale).argmax(), self._padded
        )
        whole = (peak + np.array(self._padded) // 2) % self._padded - np.array(self._padded) // 2
        # The mean of both directions, which cancels what the rim adds to either.
        there, match = refined(reference.halves, view.halves, self._field, whole)
        back, _ = refined(view.halves, reference.halves, self._field, -whole)
        return (there - back) / 2, match
