"""Training a prior on noisy images alone."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes import __version__
from napari_nlbayes.denoising import hardware as devices
from napari_nlbayes.denoising.hardware import CPU, takeover_note
from napari_nlbayes.denoising.noise.channels import KnownNoise
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors.compact.patch_set import TooFewPixelsError, TrainingSet
from napari_nlbayes.denoising.priors.kinds import DEFAULT, preset_named
from napari_nlbayes.denoising.priors.model import (
    AnyArchitecture,
    NoNetwork,
)
from napari_nlbayes.denoising.priors.prior import Prior, bundled_prior, new_network
from napari_nlbayes.denoising.settings import TrainingSettings
from napari_nlbayes.denoising.training import paper as schedule
from napari_nlbayes.denoising.training.compact import compact_course
from napari_nlbayes.denoising.training.loop import Course, optimise
from napari_nlbayes.denoising.training.sampling import Quota, sample_windows
from napari_nlbayes.jobs import Job, as_job, finish
from napari_nlbayes.stack import Stack


def train(
    images: Any,
    axes: str | None = None,
    *,
    preset: str = DEFAULT,
    seed: int = 0,
    steps: int | None = None,
    noise: KnownNoise = None,
    device: str = "auto",
    patch: int | None = None,
    neighbours: int | None = None,
    geometry: Geometry | None = None,
    architecture: AnyArchitecture | None = None,
    from_scratch: bool = False,
    checkpoints: str | os.PathLike[str] | None = None,
) -> Prior:
    """Train a prior on noisy images; no clean ones are needed.

    The default preset samples at most two million pixels, and takes about a minute on two cores.
    Stacks take twice that, as they also train the network that uses adjacent planes. The paper's
    networks take about a quarter of an hour for each 512×512 frame, up to 64 frames.

    Parameters
    ----------
    images
        An array or a `Stack`, or a list of them, which may differ in size and gain.
    axes
        The axes of the array, or of each one in the list. ``"NYX"`` also describes a list of
        2-D images.
    preset
        "compact"; the paper's "nlbnn-p", "nlbnn-s" or "nlbnn-local"; or "nl-bayes", which has no
        network and so does not look at the images.
    seed
        The same seed gives the same prior on the same computer.
    steps
        For each network. By default, as many as the amount of data supports, or the paper's
        100 epochs. Its schedule is stretched to any other number.
    noise
        The detector's noise, if known: one model, or one for each channel.
    device
        "auto", "cpu", "cuda" or "mps".
    patch, neighbours
        The side of a patch and the number k of similar ones, in place of the preset's.
    geometry, architecture
        The patch's whole context and the network, in place of the preset's, for experiments.
        A network that differs from the bundled prior's is trained from scratch.
    from_scratch
        Start from random weights instead of the bundled prior, and so inherit no licence.
    checkpoints
        The folder in which the paper's networks save their state; by default, the user's cache.
        The same call resumes from it, and removes it at the end.

    References
    ----------
    Izadi and Hamarneh, Patch-based non-local Bayesian networks for blind confocal microscopy
    denoising, arXiv:2003.11177.
    """
    chosen = preset_named(preset)
    settings = TrainingSettings(
        steps,
        seed,
        device,
        noise,
        (geometry or chosen.geometry).sized(patch, neighbours),
        architecture or chosen.architecture,
        from_scratch,
        Path(checkpoints) if checkpoints else None,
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
    """Train step by step, yielding `Validated` after each validation."""
    device = devices.choose_device(settings.device)
    # First, so that a network which cannot be built is refused before any image is read.
    prior = first_prior(settings)
    if isinstance(prior.architecture, NoNetwork):
        return prior
    rng = np.random.default_rng(settings.seed)
    quota = Quota() if prior.is_compact else schedule.QUOTA
    windows, sources = yield from sample_windows(
        stacks, settings.noise, prior.geometry, rng, quota, skip_bad
    )
    prior = prior.with_provenance(images=[source.summary() for source in sources])
    if prior.is_compact:
        courses = yield from _compact_courses(windows, settings)
    else:
        courses = [
            (yield from as_job(lambda: schedule.paper_course(windows, settings), "Preparing"))
        ]
    try:
        return (yield from optimise(prior, courses, device))
    except RuntimeError as error:
        if device == CPU:
            raise
        prior = prior.with_provenance(notes=[takeover_note(device, error)])
    return (yield from optimise(prior, courses, CPU))


def _compact_courses(windows: list[Window], settings: TrainingSettings) -> Job[list[Course]]:
    sets = [(yield from TrainingSet.job([w.alone() for w in windows], settings.geometry))]
    if lent := [window for window in windows if len(window.lenders)]:
        with suppress(TooFewPixelsError):
            sets.append((yield from TrainingSet.job(lent, settings.geometry)))
    return [compact_course(patches, settings.steps) for patches in sets]


def first_prior(settings: TrainingSettings) -> Prior:
    """Return the bundled prior's networks if they fit the settings, and else an untrained one."""
    geometry, architecture = settings.geometry, settings.architecture_to_train
    start = None if settings.from_scratch else bundled_prior()
    if start and (start.geometry.network_input(), start.architecture) != (
        geometry.network_input(),
        architecture,
    ):
        start = None
    provenance = {
        "version": __version__,
        "trained": datetime.now(UTC).isoformat(timespec="seconds"),
        "images": [],
        "seed": settings.seed,
        "started_from": start.checksum if start else None,
        "notes": [],
    }
    if start is None:
        network = new_network(geometry, architecture, settings.seed)
        return Prior(network, geometry, architecture, provenance)
    provenance["licence"] = start.provenance["licence"]
    stack_network = start.stack_network if geometry.adjacent_planes else None
    return Prior(start.network, geometry, architecture, provenance, stack_network)
