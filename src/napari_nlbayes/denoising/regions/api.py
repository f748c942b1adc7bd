"""The Python function that measures regions."""

from numbers import Integral
from typing import Any

import pandas as pd

from napari_nlbayes.core.jobs import finish
from napari_nlbayes.core.options import takes
from napari_nlbayes.denoising.regions.image import MeasuredImage
from napari_nlbayes.denoising.regions.marks import marks_of_labels
from napari_nlbayes.denoising.regions.settings import OWN_SLICE, MeasureSettings
from napari_nlbayes.denoising.regions.table import measure_job
from napari_nlbayes.denoising.run.result import Denoised, input_of
from napari_nlbayes.errors import InputError


@takes(MeasureSettings, without=("radius", "background_region"))
def measure_regions(
    result: Denoised,
    labels: Any,
    *,
    background: Any = None,
    ring: float | None = None,
    baseline: int | None = None,
    all_frames: bool = False,
    slices: str = OWN_SLICE,
    **options: Any,
) -> pd.DataFrame:
    """Return the intensity of each labelled region, with standard errors.

    Publish ``raw_mean`` and ``raw_standard_error``. The raw mean is unbiased, whereas denoising
    dims faint spots. The errors are those of the photon and detector noise, for regions that were
    not themselves drawn from that noise. They are not the variation between cells.

    Parameters
    ----------
    result
        From `denoise`. Without ``uncertainty=True``, the denoised mean has no standard error.
    labels
        Whole numbers, with 0 outside the regions. They have the image's shape, or that of its last
        axes without the channels, such as one plane that serves every time point.
    background
        A mask, or the label of one of the regions. Its mean in each plane is subtracted.
    ring
        In place of that, the width in pixels of a ring around each region.
    baseline
        Add ΔF/F, with F₀ as the mean of this many first frames. It needs a background or a ring,
        unless the result was made with known noise.
    all_frames
        Measure a label that lies in one time point only in all of them.
    slices
        For regions that each lie in one slice: "own", "each" for a row in every slice, or "sum"
        for one row through all slices.

    Returns
    -------
    pandas.DataFrame
        A row for each region, time point and channel, and for each slice unless the labels have
        slices too. The manual lists its columns.
    """
    if not isinstance(result, Denoised):
        raise InputError("measure_regions takes the result of denoise; for files, run the command.")
    is_label = isinstance(background, Integral)
    settings = MeasureSettings(
        all_frames=all_frames,
        slices=slices,
        background_region=background if is_label else None,
        ring=ring,
        baseline=baseline,
        **options,
    )
    stack, noise = result.stack, input_of(result)
    behind = None if is_label or background is None else marks_of_labels(background, stack)
    image = MeasuredImage(stack, noise.stack, stack, result.std)
    return finish(measure_job(image, marks_of_labels(labels, stack), settings, behind, noise)).table
