"""Training a prior on noisy images alone."""

import copy
import math
import warnings
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch

from napari_nlbayes import __version__
from napari_nlbayes.denoising import devices
from napari_nlbayes.denoising.channels import KnownNoise
from napari_nlbayes.denoising.devices import CPU, takeover_note
from napari_nlbayes.denoising.geometry import Geometry
from napari_nlbayes.denoising.learner import BATCH, Learner
from napari_nlbayes.denoising.network import Architecture, CompactNetwork
from napari_nlbayes.denoising.prior import Prior, bundled_prior
from napari_nlbayes.denoising.sampling import Source, sample_windows
from napari_nlbayes.denoising.training_set import TooFewPixelsError, TrainingSet
from napari_nlbayes.denoising.window import Window
from napari_nlbayes.progress import Job, Progress, as_job, finish
from napari_nlbayes.stack import Stack

_FEWEST_STEPS, _MOST_STEPS = 300, 3000
# Beyond this many visits to each patch, the network starts to learn the noise by heart.
_EPOCHS = 6
_VALIDATIONS = 30
_FINE_TUNING_PACE = 0.3


@dataclass(frozen=True)
class TrainingSettings:
    """How to train. `train` describes the fields."""

    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    noise: KnownNoise = None
    geometry: Geometry = field(default_factory=Geometry)
    architecture: Architecture = field(default_factory=Architecture)
    from_scratch: bool = False

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise ValueError("Training takes at least one step.")
        if not 0 <= self.seed < 2**63:
            raise ValueError("The seed must be a whole number from 0 to 2⁶³ − 1.")


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Progress):
    """Progress after a validation. To stop early, keep `best` and close the job.

    Losses are negative log-likelihoods a pixel, less that of the noise alone.
    """

    step: int
    loss: float
    validation_loss: float
    best: Prior


def train(
    images: Any,
    axes: str | None = None,
    *,
    seed: int = 0,
    steps: int | None = None,
    noise: KnownNoise = None,
    device: str = "auto",
    geometry: Geometry | None = None,
    architecture: Architecture | None = None,
    from_scratch: bool = False,
) -> Prior:
    """Train a prior on noisy images; no clean ones are needed.

    At most two million pixels are sampled, so the cost is bounded: about a minute on two cores.
    Stacks take twice that, as they also train the network that uses adjacent planes.

    Parameters
    ----------
    images
        An array or a `Stack`, or a list of them, which may differ in size and gain.
    axes
        The axes of the array, or of each one in the list. ``"NYX"`` also describes a list of
        2-D images.
    seed
        The same seed gives the same prior on the same computer.
    steps
        For each network. By default, as many as the amount of data supports.
    noise
        The detector's noise, if known: one model, or one for each channel.
    device
        "auto", "cpu", "cuda" or "mps".
    geometry, architecture
        The patch, its context and the network, for experiments. A network that differs from
        the bundled prior's is trained from scratch.
    from_scratch
        Start from random weights instead of the bundled prior, and so inherit no licence.

    References
    ----------
    Izadi and Hamarneh, Patch-based non-local Bayesian networks for blind confocal microscopy
    denoising, arXiv:2003.11177.
    """
    settings = TrainingSettings(
        steps,
        seed,
        device,
        noise,
        geometry or Geometry(),
        architecture or Architecture(),
        from_scratch,
    )
    prior = finish(train_job(_as_stacks(images, axes), settings))
    for note in prior.provenance["notes"]:
        warnings.warn(note, stacklevel=2)
    return prior


def _as_stacks(images: Any, axes: str | None) -> list[Stack]:
    if not isinstance(images, list | tuple):
        return [Stack.of(images, axes)]
    if axes and images and len(axes) == len(np.shape(images[0])) + 1:
        if axes[0].upper() != "N":
            return [Stack.of(images, axes)]
        axes = axes[1:]
    return [Stack.of(image, axes) for image in images]


def train_job(
    stacks: Iterable[Stack], settings: TrainingSettings, skip_bad: bool = False
) -> Job[Prior]:
    """Train step by step, yielding a `Checkpoint` after each validation."""
    device = devices.choose_device(settings.device)
    rng = np.random.default_rng(settings.seed)
    geometry = settings.geometry
    windows, sources = yield from sample_windows(stacks, settings.noise, geometry, rng, skip_bad)
    courses = [(yield from plan_course([w.alone() for w in windows], geometry, settings.steps))]
    if lent := [window for window in windows if len(window.lenders)]:
        with suppress(TooFewPixelsError):
            courses.append((yield from plan_course(lent, geometry, settings.steps)))
    prior = first_prior(settings, sources)
    try:
        return (yield from optimise(prior, courses, device))
    except RuntimeError as error:
        if device == CPU:
            raise
        prior = replace(
            prior, provenance={**prior.provenance, "notes": [takeover_note(device, error)]}
        )
    return (yield from optimise(prior, courses, CPU))


@dataclass(frozen=True)
class Course:
    """What one of a prior's networks learns from, and for how many steps."""

    patches: TrainingSet
    steps: int


def plan_course(windows: list[Window], geometry: Geometry, steps: int | None) -> Job[Course]:
    patches = yield from TrainingSet.job(windows, geometry)
    supported = min(max(_EPOCHS * patches.size // BATCH, _FEWEST_STEPS), _MOST_STEPS)
    return Course(patches, steps or supported)


def first_prior(settings: TrainingSettings, sources: list[Source]) -> Prior:
    """Return the bundled prior's networks if they fit the settings, and else an untrained one."""
    geometry, architecture = settings.geometry, settings.architecture
    start = None if settings.from_scratch else bundled_prior()
    if start and (start.geometry.network_input(), start.architecture) != (
        geometry.network_input(),
        architecture,
    ):
        start = None
    provenance = {
        "version": __version__,
        "trained": datetime.now(UTC).isoformat(timespec="seconds"),
        "images": [{**asdict(source), "shape": list(source.shape)} for source in sources],
        "seed": settings.seed,
        "started_from": start.checksum if start else None,
        "notes": [],
    }
    if start is None:
        network = CompactNetwork(geometry, architecture, settings.seed)
        return Prior(network, geometry, architecture, provenance)
    provenance["licence"] = start.provenance["licence"]
    stack_network = start.stack_network if geometry.adjacent_planes else None
    return Prior(start.network, geometry, architecture, provenance, stack_network)


def optimise(prior: Prior, courses: list[Course], device: torch.device) -> Job[Prior]:
    """Fit the network for single planes and then, given a second course, the one for stacks."""
    total, before = sum(course.steps for course in courses), 0
    planned = {"patches": courses[0].patches.size, "planned_steps": total, "device": device.type}
    prior = replace(prior, provenance={**prior.provenance, **planned})
    for course in courses:
        prior = yield from _follow(prior, course, device, before, total)
        before += course.steps
    return prior


def _follow(
    prior: Prior, course: Course, device: torch.device, before: int, total: int
) -> Job[Prior]:
    is_for_stacks, steps = course.patches.has_lenders, course.steps
    pace = _FINE_TUNING_PACE if prior.provenance["started_from"] else 1.0

    def make_learner() -> Learner:
        network = prior.network
        if is_for_stacks:
            network = prior.stack_network or network.widened(prior.geometry)
        rng = np.random.default_rng([prior.provenance["seed"], 1 + before])
        return Learner(copy.deepcopy(network).to(device), course.patches, steps, pace, rng)

    def snapshot(step: int, loss: float) -> Prior:
        network = copy.deepcopy(learner.average).cpu()
        name = "stack_" * is_for_stacks
        outcome = {"step": before + step, f"{name}validation_loss": loss}
        changes: dict[str, Any] = {f"{name}network": network}
        return replace(prior, provenance={**prior.provenance, **outcome}, **changes)

    # The first calls compile their kernels, which must not hold up a cancel.
    with closing((yield from as_job(make_learner, "Preparing"))) as learner:
        least = yield from as_job(learner.validation_loss, "Preparing")
        best, losses = snapshot(0, least), []
        for step in range(1, steps + 1):
            losses.append(learner.step())
            fraction = (before + step) / total
            if step % math.ceil(steps / _VALIDATIONS) and step < steps:
                yield Progress("Training", fraction)
                continue
            validation_loss = learner.validation_loss()
            if validation_loss < least:
                least, best = validation_loss, snapshot(step, validation_loss)
            yield Checkpoint(
                "Training",
                fraction,
                step=before + step,
                loss=float(np.mean(losses)),
                validation_loss=validation_loss,
                best=best,
            )
            losses.clear()
    return best
