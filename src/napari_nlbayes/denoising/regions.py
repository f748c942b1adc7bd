"""The mean of a denoised image over regions, with a standard error.

Neighbouring pixels' errors are correlated, because denoising trades a pixel's own noise for that
of the area around it. What it cannot remove is the noise in the total light of a large area. The
errors' covariance at a distance r is therefore ``σ² (G(r; s) + G(r; √6 s)) / 2``. Here σ² is the
raw noise's power at zero frequency, G is a 2-D Gaussian density, and its SD s is such that the
covariance at r = 0 is the posterior variance.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.ndimage import find_objects, gaussian_filter

from napari_nlbayes.denoising.noise.readout import Readout
from napari_nlbayes.denoising.run.result import Denoised, input_of
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress, as_job, finish
from napari_nlbayes.stack import PlaneIndex, Stack

# The broad Gaussian's weight, and its variance over the narrow one's.
_BROAD_SHARE, _BROAD_AREA = 0.5, 6.0
_MAX_KERNEL_SD = 12.0
_SHARED_WITH_A_SLICE, _SLICES_SHARING = 0.65, 3


@dataclass(frozen=True)
class Region:
    """A region's part in one plane: a box, and the pixels in it that belong."""

    label: int
    box: tuple[slice, ...]
    mask: NDArray[np.bool_]


@dataclass(frozen=True)
class Regions:
    """The regions in each plane. With `spans_depth`, their parts in all slices are one."""

    in_plane: Callable[[PlaneIndex], Iterable[Region]]
    spans_depth: bool

    @classmethod
    def of_labels(cls, labels: Any, stack: Stack) -> "Regions":
        labels = labels if hasattr(labels, "shape") else np.asarray(labels)
        spatial = [n for n, axis in enumerate(stack.axes) if axis not in "CS"]
        choices = [list(range(len(stack.axes))), *(spatial[n:] for n in range(len(spatial) - 1))]
        fitting = [axes for axes in choices if [stack.shape[n] for n in axes] == list(labels.shape)]
        if not fitting or labels.dtype.kind not in "bui":
            raise InputError(
                f"Labels must be whole numbers in the image's shape {stack.shape}, or in that of "
                f"its last axes without channels, not {labels.dtype} of shape {labels.shape}."
            )

        def in_plane(index: PlaneIndex) -> Iterator[Region]:
            return regions_of(np.asarray(labels[tuple(index[n] for n in fitting[0])]))

        return cls(in_plane, any(stack.axes[n] == "Z" for n in fitting[0]))


def regions_of(labels: NDArray[Any]) -> Iterator[Region]:
    # Renumbered, since labels may be huge.
    values, numbers = np.unique(labels, return_inverse=True)
    numbers = numbers.reshape(labels.shape) + 1
    for number, (value, box) in enumerate(zip(values, find_objects(numbers), strict=True), 1):
        if value:
            yield Region(int(value), box, numbers[box] == number)


def measure_regions(result: Denoised, labels: Any) -> pd.DataFrame:
    """Return the mean of each labelled region of a denoised image, and its standard error.

    The error is that of the photon and detector noise, for regions that were not themselves
    drawn from that noise. It is not the variation between cells.

    Parameters
    ----------
    result
        From `denoise` with ``uncertainty=True``.
    labels
        Whole numbers, with 0 for background. They have the image's shape, or that of its last
        axes without the channels, such as one plane that serves every time point.

    Returns
    -------
    pandas.DataFrame
        A row for each region, time point and channel, and for each slice unless the labels have
        slices too: ``region``, the place along those axes, ``pixels``, ``mean``,
        ``standard_error`` and, for comparison, the input's ``raw_mean``.
    """
    return finish(measure_job(result, Regions.of_labels(labels, result.stack)))


def measure_job(result: Denoised, regions: Regions) -> Job[pd.DataFrame]:
    if result.std is None:
        raise InputError("Standard errors need a result that was denoised with its uncertainty.")
    stack = result.stack
    apart = [
        n for n, a in enumerate(stack.axes) if a not in ("ZYX" if regions.spans_depth else "YX")
    ]
    parts: dict[tuple[Any, ...], list[_Sums]] = defaultdict(list)
    planes = [index for index in stack.planes() if not stack.is_alpha(index)]
    for done, index in enumerate(planes):
        progress = Progress("Measuring", done / len(planes))
        found = yield from as_job(partial(_measure_plane, result, regions, index), progress)
        for label, sums in found:
            parts[label, *(index[n] for n in apart)].append(sums)
    rows = [(*key, *_combine(parts[key])) for key in sorted(parts)]
    places = [stack.axes[n] + "'" * stack.axes[:n].count(stack.axes[n]) for n in apart]
    columns = ["region", *places, "pixels", "mean", "standard_error", "raw_mean"]
    return pd.DataFrame(rows, columns=columns)


@dataclass(frozen=True)
class _Sums:
    """Totals over a region's part in one plane, with the variances of the two totals."""

    pixels: int
    denoised: float
    raw: float
    variance: float
    raw_variance: float


def _measure_plane(
    result: Denoised, regions: Regions, index: PlaneIndex
) -> list[tuple[int, _Sums]]:
    if not (present := list(regions.in_plane(index))):
        return []
    image, std = np.asarray(result.image[index]), np.asarray(result.std[index])
    source = input_of(result)
    raw, detector = source.stack.read_plane(index), source.at(index)
    model, enlargement = None, 1.0
    if detector:
        # A defect's light is no part of the region, in the input either.
        raw = np.where(Readout(raw, detector).defects, image, raw)
        model = detector.model
        enlargement = math.prod(detector.zoom.factors) if detector.zoom else 1.0
    found = []
    for region in present:
        mask = region.mask & np.isfinite(image[region.box]) & np.isfinite(std[region.box])
        if not mask.any():
            continue
        values = image[region.box][mask].astype(np.float64)
        posterior = float(np.square(std[region.box][mask], dtype=np.float64).mean())
        noise = (
            max(float(model.whitened().variance(values).mean()) * enlargement, posterior)
            if model
            else 0.0
        )
        totals = float(values.sum()), float(raw[region.box][mask].sum(dtype=np.float64))
        variances = noise and _variance_of_sum(mask, posterior, noise), noise * len(values)
        found.append((region.label, _Sums(len(values), *totals, *variances)))
    return found


def _variance_of_sum(mask: NDArray[np.bool_], posterior: float, noise: float) -> float:
    height = 1 - _BROAD_SHARE + _BROAD_SHARE / _BROAD_AREA
    width = min(math.sqrt(height * noise / (posterior or noise) / (2 * math.pi)), _MAX_KERNEL_SD)
    narrow, broad = (
        gaussian_filter(mask.astype(np.float32), sd, mode="constant")[mask].sum(dtype=np.float64)
        for sd in (width, width * _BROAD_AREA**0.5)
    )
    return float(noise * ((1 - _BROAD_SHARE) * narrow + _BROAD_SHARE * broad))


def _combine(parts: list[_Sums]) -> tuple[int, float, float, float]:
    pixels, denoised, raw, variance, raw_variance = np.sum([astuple(p) for p in parts], axis=0)
    left = variance / raw_variance if raw_variance else 0.0
    # Adjacent slices share the error of what was smoothed.
    variance *= 1 + _SHARED_WITH_A_SLICE * (1 - left) * min(len(parts) - 1, _SLICES_SHARING)
    variance = min(variance, raw_variance)
    # Where little noise was averaged away, a change from the raw total is mostly lost light.
    unexplained = max((denoised - raw) ** 2 - (1 - left) ** 2 * raw_variance, 0)
    variance += min(3 * left**2, 1) * unexplained
    return int(pixels), denoised / pixels, math.sqrt(variance) / pixels, raw / pixels
