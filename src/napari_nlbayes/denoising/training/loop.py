"""The training loop that every network shares: step, validate, keep the best, and resume."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from napari_nlbayes.denoising.priors.prior import Network, Prior
from napari_nlbayes.denoising.reports import Validated
from napari_nlbayes.denoising.training.checkpoints import Best, CheckpointFile
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress, as_job

_VALIDATIONS = 30
_FEWEST_STEPS_A_VALIDATION = 10


class Learner(Protocol):
    """One network being fitted, a batch at a time."""

    taken: int

    def step(self) -> float:
        """Learn from one batch and return its loss."""

    def validation_loss(self) -> float: ...

    def snapshot(self) -> Network:
        """Return a copy of the network that was validated, on the CPU."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Course:
    """How one of a prior's networks is trained.

    Attributes
    ----------
    make_learner
        Takes the prior so far, the device, and the steps of the courses before this one.
    """

    make_learner: Callable[[Prior, torch.device, int], Learner]
    patches: int
    steps: int
    is_for_stacks: bool = False
    checkpoint: CheckpointFile | None = None


def optimise(prior: Prior, courses: list[Course], device: torch.device) -> Job[Prior]:
    """Fit the network for single planes and then, given a second course, the one for stacks."""
    total, before = sum(course.steps for course in courses), 0
    prior = prior.with_provenance(
        patches=courses[0].patches, planned_steps=total, device=device.type
    )
    for course in courses:
        prior = yield from _follow(prior, course, device, before, total)
        before += course.steps
    return prior


def validations(steps: int) -> int:
    """Return how often a course of this length is validated."""
    return 1 + math.ceil(steps / _interval(steps))


def _interval(steps: int) -> int:
    return max(math.ceil(steps / _VALIDATIONS), _FEWEST_STEPS_A_VALIDATION)


def _follow(
    prior: Prior, course: Course, device: torch.device, before: int, total: int
) -> Job[Prior]:
    def with_network(best: Best) -> Prior:
        name = "stack_" * course.is_for_stacks
        outcome = {"step": before + best.step, f"{name}validation_loss": best.loss}
        changes: dict[str, Any] = {f"{name}network": best.network}
        return replace(prior, **changes).with_provenance(**outcome)

    # The first calls compile their kernels, which must not hold up a cancel.
    learner = yield from as_job(lambda: course.make_learner(prior, device, before), "Preparing")
    file = course.checkpoint
    with closing(learner):
        best, stage = file.resume(learner) if file else None, "Resuming the training"
        if best is None:
            loss = yield from as_job(learner.validation_loss, "Preparing")
            best, stage = Best(learner.snapshot(), 0, loss), "Training"
        losses = []
        for step in range(learner.taken + 1, course.steps + 1):
            losses.append(learner.step())
            if not math.isfinite(losses[-1]):
                raise InputError("Training diverged; check the images for extreme pixel values.")
            progress = Progress(stage, (before + step) / total)
            if step % _interval(course.steps) == 0 or step == course.steps:
                loss = learner.validation_loss()
                if loss < best.loss:
                    best = Best(learner.snapshot(), step, loss)
                progress = Validated(
                    stage,
                    progress.fraction,
                    step=before + step,
                    loss=float(np.mean(losses)),
                    validation_loss=loss,
                    best=with_network(best),
                )
                losses.clear()
            if file and file.is_due:
                file.save(learner, best)
            try:
                yield progress
            except GeneratorExit:
                if file:
                    file.save(learner, best)
                raise
    if file:
        file.remove()
    return with_network(best)
