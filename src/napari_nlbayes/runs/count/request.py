"""What to do with each video: the files that calibrate and count, and the pictures to save."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.images import Frames, as_picture, checked_mask
from napari_nlbayes.fibres.settings import FrameSettings, check_spacing, check_threshold
from napari_nlbayes.io.centres import CentreTable
from napari_nlbayes.runs.files import read_video
from napari_nlbayes.stack import Stack

if TYPE_CHECKING:
    from napari_nlbayes.fibres.bundle.calibration import Bundle


@dataclass(frozen=True)
class ProbeFiles:
    """What calibrates the bundle: a calibration or its file, or else any of the others."""

    flat: Path | None = None
    dark: Path | None = None
    centres: CentreTable | None = None
    field: Path | None = None
    bundle: "Path | Bundle | None" = None
    spacing: float | None = None

    def __post_init__(self) -> None:
        if self.spacing is not None:
            check_spacing(self.spacing, is_calibrated=bool(self.bundle or self.flat))
        if self.bundle and (self.flat or self.dark or self.field or self.centres is not None):
            raise InputError(
                "A saved bundle holds its own flat field, dark frame, field and centres."
            )

    def loaded(self) -> "Bundle | None":
        from napari_nlbayes.fibres.bundle.calibration import load_bundle

        return load_bundle(self.bundle) if isinstance(self.bundle, Path) else self.bundle

    def calibrate(self, frames: Stack) -> "Bundle":
        from napari_nlbayes.fibres.bundle.calibration import calibrate_bundle

        if bundle := self.loaded():
            return bundle
        flat, dark = (read_video([path]) if path else None for path in (self.flat, self.dark))
        field = read_mask(self.field, frames, "field")
        is_flat = flat is not None
        centres = self.centres(Frames(frames).pixel_size) if self.centres else None
        return calibrate_bundle(
            flat or frames, dark, centres, is_flat=is_flat, field=field, spacing=self.spacing
        )


@dataclass(frozen=True)
class CountingFiles:
    """Which objects are counted: those above a threshold or a control's, and within a region."""

    threshold: float | None = None
    control: Path | None = None
    region: Path | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None:
            check_threshold(self.threshold)
            if self.control:
                raise InputError("A control sets the threshold, so give only one of the two.")

    @property
    def given(self) -> list[str]:
        are_given = {"threshold": self.threshold is not None or self.control, "region": self.region}
        return [name for name, is_given in are_given.items() if is_given]


@dataclass(frozen=True)
class Pictures:
    """Whether to save three pictures of every frame, and which frame to draw more sharply."""

    of_each_frame: bool
    super_resolved: int | None = None


@dataclass(frozen=True)
class VideoRequest:
    """`pixel_size`, in µm at the tissue, takes the place of the files' own."""

    probe: ProbeFiles
    settings: FrameSettings
    counting: CountingFiles
    pictures: Pictures
    axes: str | None = None
    pixel_size: float | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.pixel_size is not None and not 0 < self.pixel_size < math.inf:
            raise InputError("The pixel size must be above zero.")

    @property
    def references(self) -> list[Path]:
        """The images that serve the videos, and are none themselves."""
        probe, counting = self.probe, self.counting
        paths = probe.flat, probe.dark, probe.field, counting.control, counting.region
        return list(filter(None, paths))

    def open(self, paths: list[Path]) -> Stack:
        frames = read_video(paths, self.axes)
        if self.pixel_size is None:
            return frames
        return replace(frames, pixel_size=dict.fromkeys("YX", self.pixel_size))


def read_mask(path: Path | None, frames: Stack, role: str) -> NDArray[np.bool_] | None:
    if path is None:
        return None
    return checked_mask(as_picture(read_video([path]), role).any(axis=2), frames.plane_shape, role)
