"""The result of a run on frames, and its pictures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from napari_nlbayes.fibres.images import Frames, Picture
from napari_nlbayes.fibres.mcmc.diagnostics import Convergence
from napari_nlbayes.fibres.outliers import OutlierResults


@dataclass(frozen=True, eq=False)
class Restored:
    """The result of `restore_frames`.

    Attributes
    ----------
    findings
        Each core's values, and the tables for another threshold or region.
    convergence, traces
        For each frame; see `Cores`.
    notes, record
        What the user should know, and how the result was made.
    """

    frames: Frames = field(repr=False)
    findings: OutlierResults = field(repr=False)
    convergence: list[Convergence | None] = field(repr=False)
    traces: list[dict[str, NDArray[np.float64]]] = field(repr=False)
    notes: tuple[str, ...]
    record: dict[str, Any] = field(repr=False)

    @property
    def image(self) -> NDArray[np.float32]:
        """The frames with no honeycomb, and with the outliers taken out.

        It is float32, in the frames' shape and units, and zero outside the bundle. It is drawn
        where the bundle's centres are, so a shift between frames is taken out.
        """
        image: NDArray[np.float32] = self.frames.stack.data
        return image

    @cached_property
    def scene(self) -> NDArray[np.float32]:
        """As `image`, but with the objects left in, and drawn where each frame's cores lie."""
        scene = self.frames.blank()
        for frame in range(len(self.frames)):
            self.frames.write(scene, frame, self.scene_picture(frame))
        return scene

    @property
    def objects(self) -> pd.DataFrame:
        """One row for each object of each frame."""
        return self.findings.objects()

    @property
    def outliers(self) -> pd.DataFrame:
        """One row for each flagged core and each dead core of each frame."""
        return self.findings.table()

    @property
    def counts(self) -> pd.DataFrame:
        """One row for each frame, with a credible interval for each count."""
        return self.findings.counts()

    @property
    def verdict(self) -> str:
        """Whether the sampler converged, in a sentence."""
        judged = [result for result in self.convergence if result]
        if len(judged) < 2:
            return judged[0].verdict if judged else "Nothing was sampled."
        if failed := sum(not result.converged for result in judged):
            where = f"{failed} of {len(judged)} frames"
            return f"The sampler has not converged in {where}; run more sweeps."
        return f"The sampler converged in all {len(judged)} frames."

    def probability_map(self, frame: int) -> NDArray[np.float32]:
        """Return a plane of the frame's pixels, in which each core's cell holds its probability."""
        bundle = self.findings.bundle
        plane = bundle.interpolator.nearest(self.findings.found[frame].per_core(len(bundle.graph)))
        return self._shifted(plane[..., None], frame, order=0)[..., 0]

    def scene_picture(self, frame: int) -> Picture:
        """Return one frame of `scene`, as (rows, columns, channels)."""
        return self._shifted(self._redrawn(frame, self.findings.scene_values), frame, order=1)

    def reviewed_picture(self, frame: int) -> Picture:
        """Return one frame of `image`, changed by what was accepted and rejected."""
        return self._redrawn(frame, self.findings.restored_values)

    def _redrawn(self, frame: int, values: Callable[[int], NDArray[np.float32]]) -> Picture:
        # Adding the change spares a second natural-neighbour interpolation, which takes seconds.
        change = values(frame) - self.findings.measured.intensities[frame]
        return self.frames.read(frame) + self.findings.bundle.interpolator.linear(change)

    def _shifted(self, picture: Picture, frame: int, order: int) -> Picture:
        if not (shift := self.findings.shifts[frame]).any():
            return picture
        planes = [ndimage.shift(plane, shift, order=order) for plane in np.moveaxis(picture, 2, 0)]
        return np.stack(planes, axis=2)
