"""The result of a run, and its record."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.noise.channels import FittedStack
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.stack import Stack


@dataclass(frozen=True, eq=False)
class Denoised:
    """The result of `denoise`.

    Attributes
    ----------
    stack
        The image with the input's calibration and the record, ready for `write`.
    std
        The posterior standard deviation of each pixel, if it was asked for.
    """

    stack: Stack = field(repr=False)
    std: Any = field(repr=False)
    prior: Prior = field(repr=False)
    _input: FittedStack = field(repr=False)
    _record: dict[str, Any] = field(repr=False)

    @property
    def image(self) -> Any:
        """float32, in the input's shape and units."""
        return self.stack.data

    @property
    def noise(self) -> tuple[NoiseModel | None, ...]:
        """The model of each channel, in the array's order; None for a constant channel."""
        return self._input.models

    @property
    def record(self) -> dict[str, Any]:
        """A copy of the version, settings, prior and noise fit, as plain JSON types.

        That of a lazy result tells of the planes that this process has computed so far.
        """
        return copy.deepcopy(self._record)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about this run, in plain sentences."""
        return tuple(self._record["notes"])


def result_from(
    plan: Plan,
    image: Any,
    std: Any,
    report: Report,
    keep_current: Callable[[dict[str, Any]], None] | None = None,
) -> Denoised:
    """`keep_current` is given each copy of the record, if planes have yet to be computed."""
    own, to_save = record_of(plan, report), record_of(plan, report)
    if keep_current:
        keep_current(own)
        keep_current(to_save)
    stack = replace(plan.stack, data=image, record=to_save)
    return Denoised(stack, std, plan.prior, plan.image, own)


def input_of(result: Denoised) -> FittedStack:
    """Return the raw stack and its noise, which checking and measuring need."""
    return result._input


def record_of(plan: Plan, report: Report) -> dict[str, Any]:
    image = plan.image
    return {
        "version": __version__,
        "axes": image.stack.axes,
        "noise_source": "given" if image.is_noise_known else "fitted",
        "noise": [model and model.summary() for model in image.models],
        "noise_by_slice": [
            [model.summary() for model in channel.by_slice] if channel else []
            for channel in image.noise
        ],
        "prior": plan.prior.summary(),
        **reported_entries(plan, report),
    }


def reported_entries(plan: Plan, report: Report) -> dict[str, Any]:
    """Return the part of a record that changes as planes are denoised."""
    of_training = plan.prior.provenance["notes"] if plan.settings.training else []
    return {
        "device": ", ".join(report.devices),
        "precision": ", ".join(report.precisions),
        "notes": [*plan.image.notes(), *of_training, *report.notes()],
    }
