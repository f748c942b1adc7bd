"""Training a prior on noisy images alone."""

from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np

from napari_nlbayes import __version__
from napari_nlbayes.denoising.hardware import CPU, choose_device, takeover_note
from napari_nlbayes.denoising.noise.channels import NoisyStack
from napari_nlbayes.denoising.priors.prior import Prior, bundled_prior
from napari_nlbayes.denoising.settings import TrainingSettings
from napari_nlbayes.denoising.training.loop import (
    OnValidation,
    TrainingRecipe,
    optimise,
)
from napari_nlbayes.denoising.training.sampling import sample_windows
from napari_nlbayes.jobs import Job


def train_job(
    images: Iterable[NoisyStack],
    settings: TrainingSettings,
    on_validation: OnValidation = None,
    skip_bad: bool = False,
) -> Job[Prior]:
    device = choose_device(settings.device)
    # First, so that a network which cannot be built is refused before any image is read.
    prior = first_prior(settings)
    recipe: TrainingRecipe | None = settings.kind.training_recipe()
    if recipe is None:
        return prior
    rng = np.random.default_rng(settings.seed)
    windows, summaries = yield from sample_windows(
        images, prior.geometry, rng, recipe.quota, skip_bad
    )
    prior = prior.with_provenance(images=summaries)
    stages = yield from recipe.stages(windows, settings)
    try:
        return (yield from optimise(prior, stages, device, on_validation))
    except RuntimeError as error:
        if device == CPU:
            raise
        prior = prior.with_provenance(notes=[takeover_note(device, error)])
    return (yield from optimise(prior, stages, CPU, on_validation))


def first_prior(settings: TrainingSettings) -> Prior:
    """Return the bundled prior's networks if they fit the settings, and else an untrained one."""
    geometry, architecture = settings.geometry_to_train(), settings.architecture_to_train()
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
        return Prior.build(geometry, architecture, provenance, seed=settings.seed)
    provenance["licence"] = start.provenance["licence"]
    return Prior.build(geometry, architecture, provenance, start.model.weights())
