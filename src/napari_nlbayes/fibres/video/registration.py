"""The affine map between two frames, and how well the tissue in them matches under it.

The cores are split into two halves, and each half gives a band-passed picture. One half
of a frame is only ever multiplied with the other half, of the same frame or of another. Neither
photon noise nor a core's own transmission is common to both halves, so neither can hold two frames
together or pass for tissue.

A map is a 3×3 matrix that acts on (row, column, 1). It is found by cross-correlation and then by
inverse compositional Gauss-Newton steps (Baker and Matthews, 2004).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from napari_nlbayes.core.jit import kernel
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.graph import local_median
from napari_nlbayes.fibres.quantiles import quantile
from napari_nlbayes.fibres.video.grid import bilinear

_Floats = NDArray[np.float64]
_Singles = NDArray[np.float32]

# A pixel of the pictures is one core spacing. These are the SDs of their band-pass, and the width
# of the rim in which that filter sees one side only.
_FINE_SD, _COARSE_SD, _RIM = 1.0, 3.0, 4
# A pixel of the coarse pictures, which give a start when the tissue has turned far.
_COARSE_PITCH = 3
# After the band-pass, this many pixels hold one independent value.
_PIXELS_PER_SAMPLE = 8
# The coarse pictures' variance over the squared grain, for pure noise in a raw frame and in an
# export, whose interpolation smooths the grain. Both were measured on simulated frames.
_NOISE_IN_RAW, _NOISE_IN_EXPORT = 0.005, 0.03
# An export's interpolation puts noise into both halves, at least this much of what it puts in one.
_SHARED_NOISE_IN_EXPORT = 0.7
_MIN_OVERLAP = 0.35
# Unrelated tissue matches somewhere by chance, but not by this many standard errors.
_MIN_MATCH_SDS = 7
# A turn or stretch is taken to be none unless its χ² is above the first, and a slight shift unless
# above the second. Otherwise their errors would add up along a sweep, and blur a mean of frames.
_MIN_DISTORTION, _MIN_SHIFT = 25, 10
_MAX_STEPS, _SMALL_STEP = 12, 0.01
# Once frames lie this many spacings apart, no core meets itself, and the last step uses all cores.
_FAR_APART = 4
# Above this match, a start from the coarse pictures is not tried.
_CLOSE_MATCH = 0.9
# The side of the squares in which what a map leaves over is measured.
_SQUARE = 10
_SHIFTS = [2, 5]


def mapped(maps: _Floats, places: _Floats) -> _Floats:
    """Apply one map, or one for each, to (places, 2)."""
    # A product of matrices would wake the threads of BLAS, which then spin on every core.
    if maps.ndim == 2 and places.ndim == 2:
        return _all_mapped(np.ascontiguousarray(maps), np.ascontiguousarray(places))
    rows, columns = places[..., 0], places[..., 1]
    axes = (maps[..., n, 0] * rows + maps[..., n, 1] * columns + maps[..., n, 2] for n in (0, 1))
    return np.stack(list(axes), axis=-1)


@kernel
def _all_mapped(matrix: _Floats, places: _Floats) -> _Floats:
    moved = np.empty((len(places), 2))
    for n in range(len(places)):
        for k in range(2):
            moved[n, k] = matrix[k, 0] * places[n, 0] + matrix[k, 1] * places[n, 1] + matrix[k, 2]
    return moved


def translation(shift: _Floats) -> _Floats:
    return np.array([[1, 0, shift[0]], [0, 1, shift[1]], [0, 0, 1.0]])


@dataclass(frozen=True, eq=False)
class View:
    """One frame, with its colours averaged.

    Attributes
    ----------
    values
        One for each core.
    fine
        (3, rows, columns): the detail in each half of the cores, and in all of them.
    coarse
        (2, rows, columns): the halves at a coarser scale.
    structure
        The variance at that scale, as a multiple of what noise with the frame's grain would give.
    """

    values: _Singles
    fine: _Singles
    coarse: _Singles
    structure: float

    @cached_property
    def clarity(self) -> float:
        """The share of the detail that is tissue and not noise: the halves' correlation."""
        return _correlation(*self.fine[:2])

    @property
    def shows_tissue(self) -> bool:
        """Whether its clarity is four standard errors above 0, and its structure above noise's."""
        samples = np.count_nonzero(self.fine[0]) / _PIXELS_PER_SAMPLE
        return self.clarity * math.sqrt(samples) > 4 and self.structure > 2


class Registrar:
    """Makes views of one bundle's frames, and matches them. Any thread may use it."""

    def __init__(self, bundle: Bundle) -> None:
        self._graph = graph = bundle.graph
        self._noise = _NOISE_IN_EXPORT if bundle.is_export else _NOISE_IN_RAW
        self._shared_noise = _SHARED_NOISE_IN_EXPORT * bundle.is_export
        corner = graph.centres.min(axis=0)
        self._to_pixels = np.diag([*[1 / graph.spacing] * 2, 1]) @ translation(-corner)
        places = mapped(self._to_pixels, graph.centres)
        self._shape = tuple(np.ceil(places.max(axis=0)).astype(int) + 2)
        self._padded = tuple(fft.next_fast_len(round(1.7 * size), True) for size in self._shape)
        self._share_out = bilinear(places, self._shape).T.tocsr()
        # Neighbours go to different halves, so that each half covers the field evenly.
        self._in_half = np.argsort(graph.spatial_order)[:, None] % 2 == np.arange(2)
        self._weights = self._blurred(self._in_half.astype(np.float32))
        density = self._weights[0, 2]
        is_inside = density > 0.6 * np.median(density[density > 0.5 * density.max()])
        self._field = ndimage.binary_erosion(ndimage.binary_fill_holes(is_inside), iterations=_RIM)
        self._coarse_field = self._field[::_COARSE_PITCH, ::_COARSE_PITCH].copy()
        spectrum = fft.rfft2(self._field.astype(np.float32), self._padded)
        overlap = fft.irfft2(np.abs(spectrum) ** 2, self._padded) / max(self._field.sum(), 1)
        self._scale = np.where(overlap > _MIN_OVERLAP, overlap.clip(_MIN_OVERLAP) ** -0.5, 0)

    def view(self, values: _Singles) -> View:
        """`values` has one for each core, with NaN for the missing ones."""
        even = np.zeros((len(values), 1), np.float32)
        if not np.isnan(values).all():
            # Bright objects and defects are cut down, as they need not move with the tissue.
            column = values[:, None].astype(np.float64)
            around = local_median(column, self._graph.nearest)
            residual = np.nan_to_num(column - around)
            typical, high = quantile(np.abs(residual), [0.5, 0.95])
            limit = max(4 * typical, high)
            even[:] = around - around.mean() + residual.clip(-limit, limit)
        fine, smooth = self._blurred(even * self._in_half) / self._weights.clip(1e-6)
        field = self._coarse_field.astype(np.float32)
        small = smooth[:2, ::_COARSE_PITCH, ::_COARSE_PITCH] * field
        level = _gaussian(small, _COARSE_SD) / _gaussian(field, _COARSE_SD).clip(1e-6)
        coarse = (small - level) * field
        grain = np.abs(even[::4, 0] - even[self._graph.adjacent[::4].T, 0].mean(axis=0)).mean()
        structure = coarse.mean(axis=0, dtype=np.float64).var() / (
            self._noise * float(grain) ** 2 or 1
        )
        return View(values, (fine - smooth) * self._field, coarse, float(structure))

    def spectra(self, view: View) -> NDArray[np.complex64]:
        spectra: NDArray[np.complex64] = fft.rfft2(view.fine[:2], self._padded)
        return spectra

    def shift(self, reference: NDArray[np.complex64], view: NDArray[np.complex64]) -> _Floats:
        """Return the translation that best maps a view onto a reference, given their `spectra`."""
        matches = fft.irfft2((reference * view[::-1].conj()).sum(axis=0), self._padded)
        sizes = np.array(self._padded)
        peak = np.unravel_index((matches * self._scale).argmax(), self._padded)
        return translation(((peak + sizes // 2) % sizes - sizes // 2) * self._graph.spacing)

    def aligned(self, reference: View, view: View, start: _Floats) -> tuple[_Floats, float]:
        """Improve a map from a view onto a reference. Return it with its `match`."""
        start = self._in_pixels(start)
        best, match = _fitted(reference.fine, view.fine, self._field, start)
        if match < _CLOSE_MATCH * self._tissue_share(view):
            zoom = np.diag([_COARSE_PITCH, _COARSE_PITCH, 1.0])
            start = np.linalg.inv(zoom) @ start @ zoom
            start, _ = _fitted(reference.coarse, view.coarse, self._coarse_field, start)
            start = zoom @ start @ np.linalg.inv(zoom)
            other = _fitted(reference.fine, view.fine, self._field, start)
            best, match = other if other[1] > match else (best, match)
        return np.linalg.inv(self._to_pixels) @ best @ self._to_pixels, match / self._tissue_share(
            view
        )

    def match(self, reference: View, view: View, onto_reference: _Floats) -> float:
        """Return the correlation of two frames' tissue under a map, or 0 if it may be chance.

        Noise does not lower it, so it is near 1 if the map explains all the motion.
        """
        pictures = reference.fine[:2], view.fine[:2], self._field
        products = _sums(*pictures, self._in_pixels(onto_reference), False)[2]
        return _match(products) / self._tissue_share(view)

    def match_at_rest(self, reference: View, view: View) -> float:
        """As `match`, with no motion. Only one map is tried, so chance is not allowed for."""
        pictures = reference.fine[:2], view.fine[:2], self._field
        return _match(_sums(*pictures, np.eye(3), False)[2], 0) / self._tissue_share(view)

    def bend(self, reference: View, view: View, onto_reference: _Floats) -> float:
        """Return the RMS motion, in core spacings, that a map leaves unexplained.

        A shift is fitted in each small square, and what noise adds to their squares is taken off.
        """
        matrix, own = self._in_pixels(onto_reference)[:2], view.fine[:2].astype(np.float64)
        shared = ndimage.binary_erosion(
            self._field & ndimage.affine_transform(self._field, matrix, order=0)
        )
        theirs = np.array(
            [ndimage.affine_transform(x, matrix, order=1) for x in reference.fine[:2]]
        )
        own_power, their_power = (np.sum(x[0] * x[1], where=shared) for x in (own, theirs))
        if min(own_power, their_power) <= 0:
            return math.inf
        residuals = theirs * math.sqrt(own_power / their_power) - own
        slopes = np.array(np.gradient(own, axis=(1, 2)))[:, ::-1] * shared
        rows, columns = np.indices(shared.shape) // _SQUARE
        squares, explained, steepness = (rows * shared.shape[1] + columns).ravel(), 0.0, 0.0
        for along in slopes:
            pulls = np.bincount(squares, (along * residuals).sum(axis=0).ravel())
            curvatures = np.bincount(squares, (along**2).sum(axis=0).ravel())
            by_noise = (
                _PIXELS_PER_SAMPLE
                / 2
                * np.bincount(squares, ((along * residuals) ** 2).sum(axis=0).ravel())
            )
            explained += np.sum((pulls**2 - by_noise) / (curvatures + 1e-30))
            steepness += np.sum(2 * along[0] * along[1]) / 2
        return math.sqrt(max(explained, 0) / steepness) if steepness > 0 else math.inf

    def _tissue_share(self, view: View) -> float:
        """Return the share of tissue in what a view's halves have in common."""
        return max(1 - self._shared_noise * (1 - view.clarity) / max(view.clarity, 0.01), 0.5)

    def _in_pixels(self, on_bundle: _Floats) -> _Floats:
        return self._to_pixels @ on_bundle @ np.linalg.inv(self._to_pixels)

    def _blurred(self, by_half: _Singles) -> _Singles:
        """Return (both SDs, the halves and their sum, rows, columns)."""
        pictures = (self._share_out @ by_half).T.reshape(2, *self._shape)
        halves = np.array([_gaussian(pictures, sd) for sd in (_FINE_SD, _COARSE_SD)])
        return np.concatenate([halves, halves.sum(axis=1, keepdims=True)], axis=1)


def _gaussian(pictures: _Singles, sd: float) -> _Singles:
    blurred = ndimage.gaussian_filter(pictures, sd, mode="constant", truncate=3, axes=(-2, -1))
    return np.asarray(blurred)


def _correlation(first: _Singles, second: _Singles) -> float:
    shared, *powers = (
        float(np.einsum("ij,ij", *pair, dtype=np.float64))
        for pair in ((first, second), (first, first), (second, second))
    )
    return shared / (math.sqrt(powers[0] * powers[1]) or 1)


def _match(products: _Floats, pixels_per_sample: float = _PIXELS_PER_SAMPLE) -> float:
    across, in_reference, in_view, _, pixels = products
    if min(in_reference, in_view) <= 0:
        return 0.0
    match = across / 2 / math.sqrt(in_reference * in_view)
    by_chance = math.tanh(_MIN_MATCH_SDS * math.sqrt(pixels_per_sample / pixels))
    return float(match) if match > by_chance else 0.0


def _fitted(
    reference: _Singles, view: _Singles, field: NDArray[np.bool_], start: _Floats
) -> tuple[_Floats, float]:
    """Return the best map between two frames' pictures, and its match.

    A step's six numbers give the shift at each pixel, as a 2×3 matrix times (row, column, 1),
    where the row and the column count from the middle.
    """
    middle, current = np.array(field.shape) / 2, start
    reach, step = np.array([*middle, 1] * 2), np.zeros(6)
    for _ in range(_MAX_STEPS):
        current = _stepped(current, step, middle)
        curvature, pulls, products = _sums(reference[:2], view[:2], field, current, True)
        _, in_reference, in_view, noise, pixels = products
        if min(in_reference, in_view, np.trace(curvature)) <= 0:
            return start, 0.0
        # Along stripes there is no curvature, and the map stays as it was.
        scales = np.outer(reach, reach)
        inverse = np.linalg.pinv(curvature / scales, 1e-3, hermitian=True) / scales
        gains = np.array([math.sqrt(in_view / in_reference), -1])
        step = inverse @ (gains @ pulls)
        if np.abs(step * reach).max() < _SMALL_STEP:
            break
    shift = mapped(current, middle) - middle
    if len(view) > 2 and np.hypot(*shift) > _FAR_APART:
        # Linear interpolation displaces detail by up to 0.02 pixels, and a spline does not.
        whole = ndimage.affine_transform(reference[2], current[:2], order=3, prefilter=False)
        shared = field & ndimage.affine_transform(field, current[:2], order=0)
        pulls = _sums(np.array([whole] * 2), view[[2, 2]], shared, np.eye(3), True)[1]
        step = inverse @ (gains @ pulls)
    # The step that would undo the turn and the stretch, with the best shift for that.
    plain = np.column_stack([current[:2, :2] - np.eye(2), np.zeros(2)]).ravel()
    shift_curvature = curvature[np.ix_(_SHIFTS, _SHIFTS)]
    plain[_SHIFTS] = np.linalg.pinv(shift_curvature, 1e-3) @ (curvature @ (step - plain))[_SHIFTS]
    loss = (plain - step) @ curvature @ (plain - step)
    variance, shift = _PIXELS_PER_SAMPLE * noise / pixels, shift - plain[_SHIFTS]
    # Smooth tissue has fewer independent values than noise, whose slopes are about its height.
    smoothness = max(2 * in_view / np.trace(shift_curvature), 1)
    match = _match(products, _PIXELS_PER_SAMPLE * smoothness)
    if loss > _MIN_DISTORTION * variance:
        return _stepped(current, step, middle), match
    has_moved = shift @ shift_curvature @ shift > _MIN_SHIFT * variance or np.hypot(*shift) > 0.5
    return translation(shift * has_moved), match


def _stepped(current: _Floats, step: _Floats, middle: _Floats) -> _Floats:
    moved = np.eye(3) + np.vstack([step.reshape(2, 3), np.zeros(3)]) @ translation(-middle)
    return current @ np.linalg.pinv(moved)


@kernel
def _sums(
    reference: _Singles,
    view: _Singles,
    field: NDArray[np.bool_],
    onto_reference: _Floats,
    with_slopes: bool,
) -> tuple[_Floats, _Floats, _Floats]:
    """Sum over the pixels that both show, with the reference's halves a and the view's b.

    Jᵢ is the derivative of bᵢ by a step's six numbers. It returns the curvature Σ J₀ᵀJ₁ + J₁ᵀJ₀;
    the pulls Σ J₁a₀ + J₀a₁ and Σ J₁b₀ + J₀b₁; and the five products Σ a₀b₁ + a₁b₀, Σ a₀a₁, Σ b₀b₁,
    Σ (b₀ − b₁)² / 2 and Σ 1. Without slopes it gives only the last five, from about 45 rows.
    """
    (height, width), m = field.shape, onto_reference
    curvature, pulls, products = np.zeros((6, 6)), np.zeros((2, 6)), np.zeros(5)
    a, is_shared = np.empty((2, width), np.float32), np.empty(width, np.float32)
    moments, slopes = np.empty((2, 2, 3)), np.empty((2, 2, width), np.float32)
    offsets = (np.arange(width) - width / 2).astype(np.float32)
    slopes.fill(0)
    for y in range(1, height - 1, 1 if with_slopes else max(height // 45, 1)):
        a.fill(0)
        is_shared.fill(0)
        for x in range(1, width - 1):
            row, column = m[0, 0] * y + m[0, 1] * x + m[0, 2], m[1, 0] * y + m[1, 1] * x + m[1, 2]
            if not (0 <= row < height - 1 and 0 <= column < width - 1):
                continue
            i, j = int(row), int(column)
            is_inner = field[y - 1, x] & field[y + 1, x] & field[y, x - 1] & field[y, x + 1]
            if is_inner & field[i, j] & field[i + 1, j] & field[i, j + 1] & field[i + 1, j + 1]:
                down, right, is_shared[x] = np.float32(row - i), np.float32(column - j), 1
                for half in range(2):
                    top, bottom = reference[half, i, j], reference[half, i + 1, j]
                    top += right * (reference[half, i, j + 1] - top)
                    bottom += right * (reference[half, i + 1, j + 1] - bottom)
                    a[half, x] = top + down * (bottom - top)
        across = in_reference = in_view = noise = pixels = np.float32(0)
        for x in range(width):
            b0, b1 = is_shared[x] * view[0, y, x], is_shared[x] * view[1, y, x]
            across += a[0, x] * b1 + a[1, x] * b0
            in_reference, in_view = in_reference + a[0, x] * a[1, x], in_view + b0 * b1
            noise, pixels = noise + (b0 - b1) * (b0 - b1), pixels + is_shared[x]
        for n, total in enumerate((across, in_reference, in_view, noise / np.float32(2), pixels)):
            products[n] += total
        if not (with_slopes and pixels):
            continue
        for half in range(2):
            for x in range(1, width - 1):
                weight = is_shared[x] / 2
                slopes[half, 0, x] = weight * (view[half, y + 1, x] - view[half, y - 1, x])
                slopes[half, 1, x] = weight * (view[half, y, x + 1] - view[half, y, x - 1])
        # Within a row, the derivatives by a step are a slope times (y, x, 1), with y fixed.
        factors, powers = (y - height / 2, 1.0, 1.0), (0, 1, 0)
        for p in range(2):
            plain_a = by_x_a = plain_b = by_x_b = np.float32(0)
            for x in range(width):
                on_a = slopes[1, p, x] * a[0, x] + slopes[0, p, x] * a[1, x]
                on_b = slopes[1, p, x] * view[0, y, x] + slopes[0, p, x] * view[1, y, x]
                plain_a, by_x_a = plain_a + on_a, by_x_a + on_a * offsets[x]
                plain_b, by_x_b = plain_b + on_b, by_x_b + on_b * offsets[x]
            for k in range(3):
                pulls[0, 3 * p + k] += factors[k] * (by_x_a if powers[k] else plain_a)
                pulls[1, 3 * p + k] += factors[k] * (by_x_b if powers[k] else plain_b)
            for q in range(2):
                plain = by_x = by_square = np.float32(0)
                for x in range(width):
                    both = slopes[0, p, x] * slopes[1, q, x] + slopes[1, p, x] * slopes[0, q, x]
                    plain, by_x = plain + both, by_x + both * offsets[x]
                    by_square += both * offsets[x] * offsets[x]
                moments[p, q, 0], moments[p, q, 1], moments[p, q, 2] = plain, by_x, by_square
                for k in range(3):
                    for n in range(3):
                        moment = moments[p, q, powers[k] + powers[n]]
                        curvature[3 * p + k, 3 * q + n] += factors[k] * factors[n] * moment
    return curvature, pulls, products
