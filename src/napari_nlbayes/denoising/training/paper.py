"""Planning a training on the paper's schedule, and timing it on this computer."""

import hashlib
import math
import time
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch

from napari_nlbayes import __version__
from napari_nlbayes.denoising import hardware as devices
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors.model import PaperArchitecture
from napari_nlbayes.denoising.priors.paper.network import CROP, PaperNetwork
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.denoising.settings import TrainingSettings
from napari_nlbayes.denoising.training.checkpoints import CheckpointFile
from napari_nlbayes.denoising.training.crops import Crops
from napari_nlbayes.denoising.training.loop import Course, validations
from napari_nlbayes.denoising.training.paper_trainer import PaperLearner, scheduled_steps
from napari_nlbayes.denoising.training.sampling import MOST_WINDOWS, Quota
from napari_nlbayes.jobs import Job, Progress
from napari_nlbayes.stack import Stack

# As many as 64 frames of 512×512, which take 0.3 GB.
QUOTA = Quota(pixels=2**24, tile_side=512)
_TIMED_STEPS, _TIMING = 4, "Timing this computer"
_TIMED: dict[tuple[Geometry, PaperArchitecture, torch.device], tuple[float, float]] = {}


def paper_course(windows: list[Window], settings: TrainingSettings) -> Course:
    crops = Crops(windows, settings.geometry)
    steps = settings.steps or scheduled_steps(crops.pixels)

    def make_learner(prior: Prior, device: torch.device, before: int) -> PaperLearner:
        assert isinstance(prior.network, PaperNetwork)
        return PaperLearner(deepcopy(prior.network).to(device), crops, steps, settings.seed)

    decisive = (settings.geometry, settings.architecture_to_train, settings.seed, steps)
    digest = hashlib.sha256(repr((__version__, decisive, crops.fingerprint())).encode())
    checkpoint = CheckpointFile(settings.checkpoints, digest.hexdigest())
    return Course(make_learner, crops.size, steps, checkpoint=checkpoint)


def forecast_job(stacks: Iterable[Stack], settings: TrainingSettings) -> Job[tuple[int, float]]:
    """Return the steps of a training on these stacks, and the seconds that they take here."""
    pixels = planes = 0
    for stack in stacks:
        yield Progress(_TIMING)
        plane = math.prod(stack.plane_shape)
        taken = min(math.prod(stack.shape) // plane, MOST_WINDOWS - planes)
        pixels, planes = pixels + taken * plane, planes + taken
        if pixels >= QUOTA.pixels or planes == MOST_WINDOWS:
            break
    steps = settings.steps or scheduled_steps(min(pixels, QUOTA.pixels))
    assert isinstance(settings.architecture_to_train, PaperArchitecture)
    subject = (
        settings.geometry,
        settings.architecture_to_train,
        devices.choose_device(settings.device),
    )
    if subject not in _TIMED:
        _TIMED[subject] = yield from _time_steps(*subject)
    step, validation = _TIMED[subject]
    return steps, steps * step + validations(steps) * validation


def _time_steps(
    geometry: Geometry, architecture: PaperArchitecture, device: torch.device
) -> Job[tuple[float, float]]:
    """Return the seconds for a step and for a validation, on random numbers."""
    pixels = np.random.default_rng(0).poisson(10, (2 * CROP, 2 * CROP))
    plane = NoisyPlane(pixels, NoiseModel(1), geometry)
    crops = Crops([plane.window(tile) for tile in plane.tiles(2 * CROP)], geometry)
    network = PaperNetwork(geometry, architecture).to(device)
    learner, seconds = PaperLearner(network, crops, _TIMED_STEPS, 0), []
    for work in [learner.step] * _TIMED_STEPS + [learner.validation_loss]:
        yield Progress(_TIMING)
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    # The first steps also set up the libraries and claim their memory.
    return float(np.median(seconds[1:-1])), seconds[-1]
