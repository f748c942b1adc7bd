"""Progress that carries more than a fraction. Nothing here needs torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.jobs import Progress

if TYPE_CHECKING:
    from napari_nlbayes.denoising.priors.prior import Prior


@dataclass(frozen=True, kw_only=True)
class Validated(Progress):
    """Progress after a validation. To stop early, keep `best` and close the job.

    Losses are negative log-likelihoods a pixel, less that of the noise alone.
    """

    step: int
    loss: float
    validation_loss: float
    best: "Prior"


@dataclass(frozen=True, kw_only=True)
class Picture(Progress):
    """The planes of one of the views, denoised so far and raw elsewhere, from `corner` on."""

    number: int
    corner: tuple[int, int]
    planes: NDArray[np.float32]
