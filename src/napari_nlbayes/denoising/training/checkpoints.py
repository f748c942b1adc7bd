"""The state of a long training on disk, so that the same training resumes where it stopped."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import platformdirs
import torch

from napari_nlbayes.core.files import check_writable
from napari_nlbayes.core.storage import ArrayFormat
from napari_nlbayes.denoising.priors.model import PriorModel
from napari_nlbayes.denoising.priors.prior import Prior
from napari_nlbayes.errors import InputError

_FORMAT = ArrayFormat("checkpoint", 2, checked_from=2)
_SECONDS_APART = 30
_BEST = "best."


@runtime_checkable
class Resumable(Protocol):
    """A trainer that a checkpoint can hold."""

    def state(self) -> dict[str, torch.Tensor]: ...

    def restore(self, state: Mapping[str, torch.Tensor]) -> None: ...


@dataclass(frozen=True)
class Best:
    """The model with the lowest validation loss so far."""

    model: PriorModel
    step: int
    loss: float


class CheckpointFile:
    """It is named by a digest of the data and the settings, so no other training can take it up."""

    def __init__(self, folder: Path | None, digest: str) -> None:
        folder = folder or platformdirs.user_cache_path("napari-nlbayes", appauthor=False)
        # Now, so that a folder which cannot be written does not end a run later.
        folder.expanduser().mkdir(parents=True, exist_ok=True)
        self.path = folder.expanduser() / f"{digest[:24]}.checkpoint"
        check_writable(self.path)
        self._saved = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved >= _SECONDS_APART

    def save(self, trainer: object, best: Best) -> None:
        assert isinstance(trainer, Resumable)
        weights = {_BEST + name: weight for name, weight in best.model.weights().items()}
        tensors = trainer.state() | weights
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        _FORMAT.write(self.path, arrays, {"step": str(best.step), "loss": repr(best.loss)})
        self._saved = time.monotonic()

    def resume(self, trainer: object, prior: Prior) -> Best | None:
        """Bring a trainer to the saved state, if there is one."""
        assert isinstance(trainer, Resumable)
        if not self.path.exists():
            return None
        try:
            arrays, metadata = _FORMAT.read(self.path)
        except InputError as error:
            raise InputError(
                f"{error} Delete it from {self.path.parent} to start afresh."
            ) from error
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        trainer.restore(tensors)
        weights = {name: tensors[_BEST + name] for name in prior.model.weights()}
        model = prior.model.build(prior.geometry, prior.architecture, weights)
        return Best(model, int(metadata["step"]), float(metadata["loss"]))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
