"""Fitting the model of a block of frames: the mean, then the tiles' components, then the events.

Where a specimen moves fast, it takes nearly as many components as there are frames, and adjacent
planes do better. Each tile therefore has a weight, which falls to zero as its components and events
use up the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from torch import Tensor

from napari_nlbayes.core.jobs import Job, part_of
from napari_nlbayes.denoising.filters import cell_sums
from napari_nlbayes.denoising.inference.light import removable_share
from napari_nlbayes.denoising.inference.movie import components, events, tiles
from napari_nlbayes.denoising.inference.movie.prior import Block, Canvas, MeanPicture
from napari_nlbayes.denoising.inference.movie.tiles import SIDE, STEP, WINDOW, Products
from napari_nlbayes.denoising.noise.missing import fill_in
from napari_nlbayes.denoising.noise.model import UnitNoise
from napari_nlbayes.denoising.patches.planes import Examination, NormalisedPlane
from napari_nlbayes.denoising.priors.convolutional.solver import ConvolutionalSolver, NetworkInput
from napari_nlbayes.denoising.priors.solver import STAGE, each_on_the_pool

S = TypeVar("S")
T = TypeVar("T")
_Floats = NDArray[np.float32]

# Weights of pixels are stored in a byte.
_FULL = 255
# A tile's weight falls from 1 to 0 between these shares of its data.
_QUIET, _BUSY = 0.04, 0.16
# A frame with an event in the tile counts as this much of a component.
_EVENT_COST = 0.15
# Frames that differ by less than this share of their noise are copies or interpolations.
_MIN_NOISE = 0.6
# Adjacent planes are denoised without half of the mean picture's detail where that has this many
# times the power of the changes. What is broader than the SD, in pixels, is no detail.
_HALF_STEADINESS, _DETAIL_SD = 1.0, 6.0
_AT_ONCE = 64
_FRAMES_AT_ONCE = 4


def fit_block(
    read: Callable[[int], NormalisedPlane], shifts: NDArray[np.float64], solver: ConvolutionalSolver
) -> Job[Block]:
    """`read` gives each frame, and `shifts` are their displacements in raw pixels."""
    first = read(0)
    shape, zoom = first.readout.values.shape, first.noise.zoom
    canvas = Canvas(shifts / (zoom.factors if zoom else 1), shape)
    return _Fit(canvas, len(shifts), solver).job(read)


@dataclass(frozen=True)
class _TileFit:
    """`weight` and `steadiness` are the tile's, and the rest is as in `Products`."""

    weight: float
    cost: float
    steadiness: float
    changes: tuple[Tensor, Tensor]
    errors: tuple[Tensor, Tensor]


class _Fit:
    """Holds the one copy of the frames, which becomes their deviations and then their remainder."""

    def __init__(self, canvas: Canvas, frames: int, solver: ConvolutionalSolver) -> None:
        self._canvas, self._solver = canvas, solver
        self._movie = np.zeros((frames, *canvas.shape), np.float32)
        self._weights = np.zeros(self._movie.shape, np.uint8)

    def job(self, read: Callable[[int], NormalisedPlane]) -> Job[Block]:
        frames, (rows, columns) = range(len(self._movie)), tiles.tile_counts(self._movie.shape)
        examinations = yield from _each(
            self._place, ((n, read(n)) for n in frames), len(frames), 0, 0.4
        )
        noise = examinations[0].model.whitened().normalised()
        mean = yield from part_of(self._mean_job(noise), STAGE, 0.4, 0.45)
        yield from _each(partial(self._to_deviations, mean), frames, len(frames), 0.45, 0.45)
        by_row = yield from _each(partial(self._fit_row, mean), range(rows), rows, 0.45, 0.85)
        fits = [fit for row in by_row for fit in row]
        weights, costs, steadiness = np.array(
            [(fit.weight, fit.cost, fit.steadiness) for fit in fits]
        ).T.reshape(3, rows, columns)
        changes, errors = (
            _joined([getattr(fit, name) for fit in fits], weights) for name in ("changes", "errors")
        )
        del by_row, fits
        found, weight = yield from self._events_job(mean, changes, costs)
        share = tiles.blended(1 / (1 + (_HALF_STEADINESS / steadiness.clip(1e-3)) ** 2))
        detail = mean.denoised - gaussian_filter(mean.denoised, _DETAIL_SD)
        return Block(
            examinations, self._canvas, mean, changes, errors, found, weight, share * detail, share
        )

    def _place(self, numbered: tuple[int, NormalisedPlane]) -> Examination:
        frame, plane = numbered
        box, white = self._canvas.box(frame), plane.model.whitened()
        self._movie[frame][box] = self._canvas.steadied(frame, plane.pixels)
        self._weights[frame][box] = _FULL
        if (excess := plane.readout.excess_variance(plane.pixels, white)) is not None:
            variance = white.normalised().variance(gaussian_filter(plane.pixels, 1))
            weights = variance / (variance + excess) * np.isfinite(plane.readout.values)
            self._weights[frame][box] = np.rint(_FULL * weights)
        return plane.examination()

    def _mean_job(self, noise: UnitNoise) -> Job[MeanPicture]:
        def band_sums(top: int) -> NDArray[Any]:
            movie, weights = (x[:, top : top + STEP] for x in (self._movie, self._weights))
            return np.stack([(movie * weights).sum(0, np.float64), weights.sum(0)]) / _FULL

        tops = range(0, self._movie.shape[1], STEP)
        total, counts = np.concatenate((yield from _each(band_sums, tops, len(tops), 0, 0)), 1)
        most = max(float(counts.max()), 1)
        noisy = fill_in(np.divide(total, counts, where=counts > 0, out=total * np.nan).astype("f4"))
        of_mean = UnitNoise(noise.slope / most, noise.dark / most)
        variance = of_mean.variance(gaussian_filter(noisy, 1))
        excess = variance * (most / counts.clip(most / 1000) - 1).astype(np.float32)
        solved = yield from self._solver.estimate_from(NetworkInput(noisy, of_mean, excess))
        assert solved.variance is not None
        share = removable_share(noisy - solved.residual, variance + excess)
        denoised = noisy - share * solved.residual
        error = share * solved.variance + (1 - share) * (variance + excess)
        smooth = gaussian_filter(denoised, 0.7)
        sd = np.sqrt(noise.variance(smooth))
        in_frames = noise.variance(smooth) + noise.slope * (noisy - smooth)
        return MeanPicture(noisy, denoised, error, sd, in_frames / sd**2, noise.slope / sd)

    def _to_deviations(self, mean: MeanPicture, frame: int) -> None:
        plane = self._movie[frame]
        plane -= mean.noisy
        plane *= self._weights[frame] / (_FULL * mean.sd)

    def _tile(self, mean: MeanPicture, box: tuple[slice, slice]) -> components.NoisyTile:
        deviations, weights = (
            torch.from_numpy(x)[:, *box].flatten(1) for x in (self._movie, self._weights)
        )
        variance, slope = (torch.from_numpy(x)[box].flatten() for x in (mean.variance, mean.slope))
        return components.NoisyTile(deviations, weights.float().div_(_FULL), variance, slope)

    @torch.inference_mode()
    def _fit_row(self, mean: MeanPicture, row: int) -> list[_TileFit]:
        frames, columns = len(self._movie), tiles.tile_counts(self._movie.shape)[1]
        boxes = [tiles.tile_box(row, column) for column in range(columns)]
        found, costs, pictures = [], [], []
        for box in boxes:
            tile = self._tile(mean, box)
            changes = components.find_changes(
                tile, torch.from_numpy(mean.denoised[box] / mean.sd[box])
            )
            count = changes.courses.shape[1]
            cost = max(count - 1, 0) * (1 / frames + 1 / SIDE**2) / changes.coverage
            costs.append(_BUSY if changes.noise < _MIN_NOISE else cost)
            found.append(changes)
            used = changes.courses[:, : count * (costs[-1] < _BUSY)]
            pictures.append(components.noisy_pictures(tile, used))
        counts = [len(scale) for _, scale in pictures]
        noisy, scales = (torch.cat(parts) for parts in zip(*pictures, strict=True))
        solved = torch.cat(
            [self._denoise(part) for part in noisy.view(-1, 1, SIDE, SIDE).split(_AT_ONCE)]
        )
        clean = (solved[:, 0].flatten(1) * scales).split(counts)
        errors = (solved[:, 1].flatten(1) * scales**2).split(counts)
        fitted = [
            components.fit_courses(self._tile(mean, box), *both)
            if count
            else (torch.zeros(frames, 0),) * 2
            for box, count, *both in zip(boxes, counts, clean, errors, strict=True)
        ]
        courses, variances = components.smooth_courses(
            *(torch.cat(x, 1) for x in zip(*fitted, strict=True))
        )
        return [
            _TileFit(
                float(_weight_of(cost)),
                cost,
                changes.steadiness,
                (picture, course),
                (
                    torch.cat([error, picture**2, torch.ones(1, SIDE**2)]),
                    torch.cat(
                        [course**2, variance, torch.full((frames, 1), max(changes.missed, 0))], 1
                    ),
                ),
            )
            for changes, cost, picture, error, course, variance in zip(
                found,
                costs,
                clean,
                errors,
                courses.split(counts, 1),
                variances.split(counts, 1),
                strict=True,
            )
        ]

    def _denoise(self, windows: Tensor) -> Tensor:
        """Denoise the first plane of each window, whose noise has an SD of 1."""
        if not len(windows):
            return torch.zeros(0, 2, SIDE, SIDE)
        steps = [("T", -1), ("T", 1)][: windows.shape[1] - 1]
        solved = self._solver.solve_windows(windows, steps)
        return torch.stack([windows[:, 0] - solved[:, 0], solved[:, 1]], 1)

    def _events_job(
        self, mean: MeanPicture, changes: Products, costs: NDArray[Any]
    ) -> Job[tuple[events.Events, _Floats]]:
        """Return the events, and the weight of each pixel now that they are counted too."""
        frames = len(self._movie)
        none = events.Events(np.zeros((0, 3), np.int64), np.zeros((0, 2, STEP, STEP), np.float32))
        if costs.min() >= _BUSY:
            return none, np.zeros(self._canvas.shape, np.float32)
        remainder = torch.from_numpy(self._movie)

        def mark(first: int) -> Tensor:
            chosen, photons = range(first, min(first + _FRAMES_AT_ONCE, frames)), []
            for frame in chosen:
                change = changes.at(frame)
                sd = np.sqrt(mean.frame_variance(change))
                self._movie[frame] -= change * self._weights[frame] / np.float32(_FULL)
                self._movie[frame] /= sd
                photons.append(mean.slope / sd)
            return events.mark_events(
                remainder[first : chosen.stop], torch.from_numpy(np.stack(photons))
            )

        firsts = range(0, frames, _FRAMES_AT_ONCE)
        marks = torch.cat((yield from _each(mark, firsts, len(firsts), 0.85, 0.95)))
        in_tiles = torch.nn.functional.max_pool2d(
            marks.float(), SIDE // events.MARK, STEP // events.MARK
        )
        costs = costs + _EVENT_COST * (in_tiles.sum(0).numpy() - 1).clip(0) / frames
        weight = tiles.blended(_weight_of(costs))
        reach = events.reach_of(marks)
        is_wanted = torch.nn.functional.max_pool2d(reach, STEP // events.MARK) > 0
        places = (is_wanted & torch.from_numpy(cell_sums(weight, STEP) > 0)).nonzero()
        if not len(places):
            return none, weight
        estimate = partial(events.estimate_events, remainder, reach, denoise=self._denoise)
        parts = places.split(_AT_ONCE)
        squares = torch.cat((yield from _each(estimate, parts, len(parts), 0.95, 1)))
        return events.Events(places.numpy(), squares.numpy()), weight


def _weight_of(cost: Any) -> NDArray[Any]:
    return np.asarray(np.interp(cost, (_QUIET, _BUSY), (1, 0)))


def _joined(parts: Sequence[tuple[Tensor, Tensor]], weights: NDArray[Any]) -> Products:
    """Window each tile's pictures so that the tiles add up to their weighted mean."""
    windows = WINDOW * weights.astype(np.float32)[..., None, None]
    total = tiles.overlaid(windows).clip(1e-12)
    pictures = [
        picture.numpy() * (windows[place] / total[tiles.tile_box(*place)]).ravel()
        for place, (picture, _) in zip(np.ndindex(weights.shape), parts, strict=True)
    ]
    courses = torch.cat([course for _, course in parts], 1).numpy()
    counts = np.reshape([len(picture) for picture in pictures], weights.shape)
    return Products(np.concatenate(pictures), courses, counts)


def _each(work: Callable[[S], T], items: Any, count: int, start: float, end: float) -> Job[list[T]]:
    return part_of(each_on_the_pool(work, items, count), STAGE, start, end)
