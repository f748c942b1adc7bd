"""The denoising widgets' runs, kept so that they can be copied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_nlbayes.core.jobs import Job, as_job
from napari_nlbayes.denoising.noise.detector import Detector, models_of
from napari_nlbayes.errors import InputError
from napari_nlbayes.plugin.common.runs import COPYING, FileFinder, Run, with_inputs
from napari_nlbayes.plugin.denoise.finished import FinishedRun
from napari_nlbayes.plugin.denoise.jobs import FolderRequest, TrainingRequest
from napari_nlbayes.plugin.layers.stacks import named_stack
from napari_nlbayes.runs.copy_as import calls, methods
from napari_nlbayes.runs.copy_as.sources import Source
from napari_nlbayes.runs.outcomes import Outcome

if TYPE_CHECKING:
    from napari_nlbayes.denoising.priors.prior import Prior


@dataclass(frozen=True)
class DenoiseRun(Run):
    run: FinishedRun
    prior_file: FileFinder

    def python(self) -> Job[str]:
        run = self.run
        is_lazy = bool(run.file) or any(result.lazy for result in run.results.values())
        options = self._options() | {
            "uncertainty": run.settings.uncertainty or None,
            "lazy": is_lazy or None,
        }
        return with_inputs(run.images, lambda inputs: calls.denoise_python(inputs, options))

    def command(self) -> Job[str]:
        run = self.run
        saving = {"keep_type": run.keep_type, "error_bars": run.settings.uncertainty}
        options = self._options() | saving
        return with_inputs(run.images, lambda inputs: calls.denoise_command(inputs, options))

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

    def _options(self) -> dict[str, Any]:
        settings, record = self.run.settings, next(iter(self.run.results.values())).denoised.record
        return {
            "prior": self.prior_file(),
            "noise": settings.noise,
            "keep_defects": settings.keep_defects or None,
            "adjacent_planes": None if settings.adjacent_planes else False,
            # After a device has failed there are two, and the first is the processor.
            **{name: record[name].split(",")[0] for name in ("device", "precision")},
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
        images = [
            methods.DenoisedImage(o.image, o.channels, o.record) for o in self.outcomes if o.record
        ]
        if not images:
            raise InputError("No image was denoised, so there is nothing to describe.")
        uncertainty = self.request.settings.uncertainty
        return as_job(lambda: methods.denoising_methods(images, uncertainty), COPYING)

    def _words(self) -> list[str]:
        request, settings = self.request, self.request.settings
        training = {"train": True, "steps": settings.training_steps, "seed": settings.seed}
        options = {
            "series": request.selection.is_series,
            "subfolders": request.selection.subfolders,
            "match": request.selection.match or None,
            "channels": request.channels or None,
            "error_bars": settings.uncertainty,
            "adjacent_planes": settings.adjacent_planes,
            "format": request.file_format,
            "keep_type": request.keep_type,
            "keep_defects": settings.keep_defects,
            "noise": settings.noise,
            "device": settings.device,
            **(training if settings.training else {"prior": self.prior_file()}),
        }
        folder = Source(request.images.absolute(), axes=request.axes)
        return calls.words("denoise", [folder], request.results.absolute(), options)
