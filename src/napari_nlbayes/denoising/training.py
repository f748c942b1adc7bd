"""Training a prior on noisy images alone."""

import copy
import math
import warnings
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch

from napari_nlbayes import __version__
from napari_nlbayes.denoising.channels import KnownNoise
from napari_nlbayes.denoising.devices import CPU, choose_device, takeover_note
from napari_nlbayes.denoising.geometry import Geometry
from napari_nlbayes.denoising.learner import BATCH, Learner
from napari_nlbayes.denoising.network import Architecture, CompactNetwork
from napari_nlbayes.denoising.prior import Prior
from napari_nlbayes.denoising.training_set import TrainingSet, sample_patches
from napari_nlbayes.progress import Job, Progress, as_job, finish
from napari_nlbayes.stack import Stack

_FEWEST_STEPS, _MOST_STEPS = 300, 3000
# Beyond this many visits to each patch, the network starts to learn the noise by heart.
_EPOCHS = 6
_VALIDATIONS = 30


@dataclass(frozen=True)
class TrainingSettings:
    """How to train. `train` describes the fields."""

    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    noise: KnownNoise = None
    geometry: Geometry = field(default_factory=Geometry)
    architecture: Architecture = field(default_factory=Architecture)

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
) -> Prior:
    """Train a prior on noisy images; no clean ones are needed.

    At most two million pixels are sampled, so the cost is bounded: about a minute on two cores.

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
        By default, as many as the amount of data supports.
    noise
        The detector's noise, if known: one model, or one for each channel.
    device
        "auto", "cpu", "cuda" or "mps".
    geometry, architecture
        The patch, its context and the network, for experiments.

    References
    ----------
    Izadi and Hamarneh, Patch-based non-local Bayesian networks for blind confocal microscopy
    denoising, arXiv:2003.11177.
    """
    settings = TrainingSettings(
        steps, seed, device, noise, geometry or Geometry(), architecture or Architecture()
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
    device = choose_device(settings.device)
    rng = np.random.default_rng(settings.seed)
    patches, sources = yield from sample_patches(
        stacks, settings.noise, settings.geometry, rng, skip_bad
    )
    provenance = {
        "version": __version__,
        "trained": datetime.now(UTC).isoformat(timespec="seconds"),
        "images": [{**asdict(source), "shape": list(source.shape)} for source in sources],
        "patches": patches.size,
        "seed": settings.seed,
        "notes": [],
    }
    try:
        return (yield from _optimise(patches, settings, device, provenance))
    except RuntimeError as error:
        if device == CPU:
            raise
        provenance["notes"] = [takeover_note(device, error)]
    return (yield from _optimise(patches, settings, CPU, provenance))


def _optimise(
    patches: TrainingSet,
    settings: TrainingSettings,
    device: torch.device,
    provenance: dict[str, Any],
) -> Job[Prior]:
    steps = settings.steps or min(max(_EPOCHS * patches.size // BATCH, _FEWEST_STEPS), _MOST_STEPS)

    def make_learner() -> Learner:
        network = CompactNetwork(settings.geometry, settings.architecture, settings.seed)
        return Learner(
            network.to(device), patches, steps, np.random.default_rng([settings.seed, 1])
        )

    # The first calls compile their kernels, which must not hold up a cancel.
    with closing((yield from as_job(make_learner, "Preparing"))) as learner:
        yield from as_job(learner.validation_loss, "Preparing")
        best, least, losses = None, math.inf, []
        for step in range(1, steps + 1):
            losses.append(learner.step())
            if step % math.ceil(steps / _VALIDATIONS) and step < steps:
                yield Progress("Training", step / steps)
                continue
            validation_loss = learner.validation_loss()
            if best is None or validation_loss < least:
                least = validation_loss
                outcome = {"planned_steps": steps, "step": step, "validation_loss": least}
                best = Prior(
                    copy.deepcopy(learner.average).cpu(),
                    settings.geometry,
                    settings.architecture,
                    {**provenance, **outcome, "device": device.type},
                )
            yield Checkpoint(
                "Training",
                step / steps,
                step=step,
                loss=float(np.mean(losses)),
                validation_loss=validation_loss,
                best=best,
            )
            losses.clear()
    assert best is not None
    return best
