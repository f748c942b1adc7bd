"""The denoising widgets' runs, kept so that they can be copied."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from napari_nlbayes.core.jobs import Job, as_job
from napari_nlbayes.denoising.noise.detector import Detector, models_of
from napari_nlbayes.denoising.settings import DenoiseSettings, TrainingSettings
from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.common.runs import COPYING, FileFinder, Run, with_inputs
from napari_nlbayes.plugin.denoise.finished import FinishedRun
from napari_nlbayes.plugin.denoise.jobs import TrainingRequest
from napari_nlbayes.plugin.layers.stacks import named_stack
from napari_nlbayes.runs.copy_as import calls, methods
from napari_nlbayes.runs.settings import DenoiseBatch, TrainingFiles

if TYPE_CHECKING:
    from napari_nlbayes.denoising.priors.prior import Prior


@dataclass(frozen=True)
class DenoiseRun(Run):
    run: FinishedRun
    prior_file: FileFinder

    def python(self) -> Job[str]:
        run = self.run
        is_lazy = bool(run.file) or any(result.lazy for result in run.results.values())
        options = self._settings().chosen() | ({"lazy": True} if is_lazy else {})
        return with_inputs(run.images, lambda inputs: calls.denoise_python(inputs, options))

    def command(self) -> Job[str]:
        settings = DenoiseBatch.of(**self._settings().values(), **self.run.saving.values())
        return with_inputs(self.run.images, lambda inputs: calls.denoise_command(inputs, settings))

    def methods(self) -> Job[str]:
        images = [
            methods.DenoisedImage.of(
                replace(
                    named_stack(source, result.denoised.stack.axes), record=result.denoised.record
                )
            )
            for source, result in self.run.results.items()
        ]
        uncertainty = self.run.settings.uncertainty
        return as_job(lambda: methods.denoising_methods(images, uncertainty), COPYING)

    def _settings(self) -> DenoiseSettings:
        """Name the prior that was used or trained, and what "automatic" came to."""
        record = next(iter(self.run.results.values())).denoised.record
        # After a device has failed there are two, and the first is the processor.
        used = {name: record[name].split(",")[0] for name in ("device", "precision")}
        return self.run.settings.but(
            prior=self.prior_file(), train=False, training_steps=None, **used
        )


@dataclass(frozen=True)
class TrainRun(Run):
    """`is_whole` is False if the user stopped it early, which no call would do at the same step."""

    request: TrainingRequest
    prior: "Prior"
    is_whole: bool

    def python(self) -> Job[str]:
        if isinstance(self.request.images, Path):
            return as_job(lambda: calls.command_in_python(self._folder_words()), COPYING)
        options = self._settings().chosen()
        return with_inputs(self.request.images, lambda inputs: calls.train_python(inputs, options))

    def command(self) -> Job[str]:
        if isinstance(self.request.images, Path):
            return as_job(lambda: calls.command_line(self._folder_words()), COPYING)
        files = TrainingFiles(training=self._settings())
        return with_inputs(self.request.images, lambda found: calls.train_command(found, files))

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
        files = TrainingFiles(axes=self.request.axes, training=self._settings())
        return calls.words("train", [self.request.images.absolute()], calls.PRIOR_NAME, files)

    def _settings(self) -> TrainingSettings:
        if not self.is_whole:
            raise InputError(
                "A training that was stopped early cannot be repeated; save its prior."
            )
        return self.request.settings
