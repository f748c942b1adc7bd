"""Totals over the regions of one plane, and over their backgrounds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from napari_nlbayes.denoising.noise.missing import fill_in, find_missing, with_nan
from napari_nlbayes.denoising.noise.plane_noise import PlaneNoise
from napari_nlbayes.denoising.noise.readout import Readout
from napari_nlbayes.denoising.regions.errors import denoised_variance, raw_variance
from napari_nlbayes.denoising.regions.image import MeasuredImage
from napari_nlbayes.denoising.regions.marks import Region
from napari_nlbayes.denoising.regions.settings import RING_GAP
from napari_nlbayes.denoising.series import placed_as_in_result, undone_shift
from napari_nlbayes.stack import PlaneIndex


class Sums(NamedTuple):
    """What is not known is NaN. `unsmoothed` is as `combined_variance` takes it."""

    raw: float = math.nan
    denoised: float = math.nan
    raw_variance: float = math.nan
    variance: float = math.nan
    unsmoothed: float = math.nan

    def scaled(self, factor: float) -> "Sums":
        return Sums(*np.multiply(self, [factor] * 2 + [factor**2] * 3).tolist())


class Part(NamedTuple):
    """A region in one plane. `background` is scaled to its number of pixels."""

    label: int
    pixels: int
    saturated: int
    clipped: int
    centroid: tuple[float, ...]
    offset: float
    sums: Sums
    background: Sums | None


class MeasuredPlane:
    def __init__(self, image: MeasuredImage, noise: PlaneNoise | None, index: PlaneIndex) -> None:
        self._noise = noise
        self._denoised = image.denoised.read_plane(index) if image.denoised else None
        self._raw = raw = image.raw.read_plane(index) if image.raw else None
        # Without the raw image, nothing tells how an enlargement has spread the noise.
        is_unknown = raw is None and any(image.stack.record.get("zoom", ()))
        self._std = None if image.std is None or is_unknown else np.asarray(image.std[index])
        known = self._denoised if raw is None else raw
        assert known is not None
        self._saturated = self._clipped = np.zeros(known.shape, bool)
        self._unevenness = noise.unevenness(known.shape) if noise else None
        shift = undone_shift(image.stack, index)
        if raw is None or noise is None:
            self._measured = ~find_missing(known)
        else:
            readout = Readout(raw, noise)
            self._measured = ~readout.missing
            self._saturated, self._clipped = readout.saturated(), readout.clipped()
            if noise.maps:
                self._raw = raw = noise.maps.levelled(raw, noise.model)
            # A defect's light is no part of a region, in the raw image either.
            if readout.defects.any():
                mended = self._denoised
                if mended is None or shift is not None or noise.undone_rows:
                    mended = fill_in(with_nan(raw, readout.defects | readout.missing))
                self._raw = np.where(readout.defects, mended, raw)
        if self._raw is not None and (shift is not None or (noise and noise.undone_rows)):
            # By whole pixels, so that each keeps its own photons.
            planes = np.array([self._raw, self._measured, self._saturated, self._clipped], float)
            for plane in planes:
                plane[:] = placed_as_in_result(plane, noise, shift, whole_pixels=True)
            self._raw, (self._measured, self._saturated, self._clipped) = planes[0], planes[1:] == 1

    def parts(
        self, regions: Sequence[Region], background: Sequence[Region] | None, ring: float | None
    ) -> list[Part]:
        """A background never holds a pixel of any of the regions."""
        is_free = self._measured & ~_union(regions, self._measured.shape)
        shared = None
        if background is not None:
            whole = tuple(slice(0, size) for size in is_free.shape)
            shared = self._per_pixel(Region(0, whole, is_free & _union(background, is_free.shape)))
        found = []
        for region in regions:
            own = replace(region, mask=region.mask & self._measured[region.box])
            if not (pixels := int(own.mask.sum())):
                continue
            around = self._per_pixel(_ring(region, ring, is_free)) if ring else shared
            places = zip(own.mask.nonzero(), own.box, strict=True)
            centroid = tuple(float(steps.mean() + span.start) for steps, span in places)
            offset = self._noise.model.offset if self._noise else math.nan
            saturated, clipped = (
                int(mask[own.box][own.mask].sum()) for mask in (self._saturated, self._clipped)
            )
            totals = self._sums(own), around and around.scaled(pixels)
            found.append(Part(own.label, pixels, saturated, clipped, centroid, offset, *totals))
        return found

    def _per_pixel(self, region: Region) -> Sums:
        return self._sums(region).scaled(1 / region.mask.sum()) if region.mask.any() else Sums()

    def _sums(self, region: Region) -> Sums:
        raw, denoised, std = (
            None if plane is None else plane[region.box][region.mask].astype(np.float64)
            for plane in (self._raw, self._denoised, self._std)
        )
        sums = Sums(*(math.nan if own is None else float(own.sum()) for own in (raw, denoised)))
        if (noise := self._noise) is None:
            return sums
        factor = 1.0
        if self._unevenness is not None:
            factor = float(self._unevenness[region.box][region.mask].mean())
        if raw is not None:
            sums = sums._replace(
                raw_variance=raw_variance(region, float(raw.mean()), noise, factor)
            )
        if denoised is not None and std is not None:
            posterior = float(np.square(std).mean())
            factor *= math.prod(noise.zoom.factors) if noise.zoom else 1.0
            power = max(noise.model.whitened().variance(denoised).mean() * factor, posterior)
            variance = power and denoised_variance(region.mask, posterior, power)
            sums = sums._replace(variance=variance, unsmoothed=power * len(denoised))
        return sums


def _union(regions: Sequence[Region], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    mask = np.zeros(shape, bool)
    for region in regions:
        mask[region.box] |= region.mask
    return mask


def _ring(region: Region, width: float, is_free: NDArray[np.bool_]) -> Region:
    reach = math.ceil(RING_GAP + width)
    margins = [
        (min(reach, span.start), min(reach, size - span.stop))
        for span, size in zip(region.box, is_free.shape, strict=True)
    ]
    box = tuple(
        slice(span.start - before, span.stop + after)
        for span, (before, after) in zip(region.box, margins, strict=True)
    )
    distance = distance_transform_edt(~np.pad(region.mask, margins))
    return Region(0, box, is_free[box] & (distance > RING_GAP) & (distance <= RING_GAP + width))
