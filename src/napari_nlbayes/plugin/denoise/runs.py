"""The denoising widgets' runs, kept so that they can be copied."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_nlbayes.batch.outcomes import FAILED, Outcome
from napari_nlbayes.denoising.noise.detector import Detector, models_of
from napari_nlbayes.denoising.settings import DenoiseSettings
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.read import read
from napari_nlbayes.jobs import Job, as_job
from napari_nlbayes.plugin.common.runs import COPYING, FileFinder, Run, with_inputs
from napari_nlbayes.plugin.denoise.jobs import FolderRequest, TrainingRequest
from napari_nlbayes.plugin.layers.stacks import SelectedImage
from napari_nlbayes.recipes import calls, methods
from napari_nlbayes.recipes.sources import Source

if TYPE_CHECKING:
    from napari_nlbayes.denoising.priors.prior import Prior

_MAX_RECORDS = 20


@dataclass(frozen=True)
class DenoiseRun(Run):
    images: Sequence[SelectedImage]
    records: Sequence[Any]
    prior_file: FileFinder
    settings: DenoiseSettings
    keep_type: bool
    is_lazy: bool

    def left_out(self, form: str) -> str:
        return "It writes no error bars." if form == "command" and self.settings.uncertainty else ""

    def python(self) -> Job[str]:
        options = self._options() | {
            "uncertainty": self.settings.uncertainty or None,
            "lazy": self.is_lazy or None,
        }
        return with_inputs(self.images, lambda inputs: calls.denoise_python(inputs, options))

    def command(self) -> Job[str]:
        options = self._options() | {"keep_type": self.keep_type}
        return with_inputs(self.images, lambda inputs: calls.denoise_command(inputs, options))

    def methods(self) -> Job[str]:
        return as_job(
            lambda: methods.denoising_methods(self.records, self.settings.uncertainty), COPYING
        )

    def _options(self) -> dict[str, Any]:
        # After a device has failed there are two, and the first is the processor.
        computed_on = {
            name: self.records[0][name].split(",")[0] for name in ("device", "precision")
        }
        return {
            "prior": self.prior_file(),
            "noise": self.settings.noise,
            "keep_defects": self.settings.keep_defects or None,
            **computed_on,
        }


@dataclass(frozen=True)
class TrainRun(Run):
    """`is_whole` is False if the user stopped it early, which no call would do at the same step."""

    request: TrainingRequest
    prior: "Prior"
    is_whole: bool

    def python(self) -> Job[str]:
        if isinstance(self.request.images, Path):
            return as_job(lambda: calls.command_in_python(self._folder_words()), COPYING)
        options = self._options()
        return with_inputs(self.request.images, lambda inputs: calls.train_python(inputs, options))

    def command(self) -> Job[str]:
        if isinstance(self.request.images, Path):
            return as_job(lambda: calls.command_line(self._folder_words()), COPYING)
        options = self._options()
        return with_inputs(self.request.images, lambda found: calls.train_command(found, options))

    def methods(self) -> Job[str]:
        noise = self.request.settings.noise
        known = {
            "noise_source": "given",
            "noise": [model.summary() for model in models_of(noise)],
            "detector": noise.summary() if isinstance(noise, Detector) else None,
        }
        prior = self.prior.summary()
        return as_job(lambda: methods.training_methods(prior, known if noise else None), COPYING)

    def _folder_words(self) -> list[str]:
        assert isinstance(self.request.images, Path)
        folder = Source(self.request.images.absolute(), axes=self.request.axes)
        return calls.words("train", [folder], calls.PRIOR_NAME, self._options() | {"series": False})

    def _options(self) -> dict[str, Any]:
        if not self.is_whole:
            raise InputError(
                "A training that was stopped early cannot be repeated; save its prior."
            )
        names = "preset", "patch", "neighbours", "noise", "steps", "seed", "device"
        return {name: getattr(self.request.settings, name) for name in names}


@dataclass(frozen=True)
class BatchRun(Run):
    request: FolderRequest
    outcomes: Sequence[Outcome]
    prior_file: FileFinder

    def python(self) -> Job[str]:
        words = self._words()
        return as_job(lambda: calls.command_in_python(words), COPYING)

    def command(self) -> Job[str]:
        words = self._words()
        return as_job(lambda: calls.command_line(words), COPYING)

    def methods(self) -> Job[str]:
        results = [each.result for each in self.outcomes if each.result and each.status != FAILED]
        if not results:
            raise InputError("No image was denoised, so there is nothing to describe.")
        records = (read(path, lazy=True)[0].record for path in results[:_MAX_RECORDS])
        return as_job(lambda: methods.denoising_methods(list(records), False), COPYING)

    def _words(self) -> list[str]:
        request, settings = self.request, self.request.settings
        training = {"train": True, "steps": settings.training_steps, "seed": settings.seed}
        options = {
            "series": request.is_series,
            "format": request.file_format,
            "keep_type": request.keep_type,
            "keep_defects": settings.keep_defects,
            "noise": settings.noise,
            "device": settings.device,
            **(training if settings.training else {"prior": self.prior_file()}),
        }
        folder = Source(request.images.absolute(), axes=request.axes)
        return calls.words("denoise", [folder], request.results.absolute(), options)
