"""What each widget's run was, kept so that it can be copied."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from napari_nlbayes.batch.outcomes import FAILED, Outcome
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.io.read import read
from napari_nlbayes.jobs import Job, as_job
from napari_nlbayes.plugin.denoise.jobs import FolderRequest, TrainingRequest
from napari_nlbayes.plugin.denoise.options import Chosen
from napari_nlbayes.plugin.layers.stacks import Picked, source_files
from napari_nlbayes.recipes import calls, methods
from napari_nlbayes.recipes.sources import Source, locate

if TYPE_CHECKING:
    from napari_nlbayes.denoising.priors.prior import Prior
    from napari_nlbayes.fibres.restored import Restored
    from napari_nlbayes.plugin.fibres.review import Review

_STAGE = "Copying"
_MOST_RECORDS = 20

# Returns where something that the run used is stored, asking the user to save it if need be.
FileFinder = Callable[[], Path | None]


class Run(Protocol):
    """Each method may ask the user for a file, and then returns a job that gives the text."""

    def python(self) -> Job[str]: ...

    def command(self) -> Job[str]: ...

    def methods(self) -> Job[str]: ...

    def left_out(self, form: str) -> str:
        """Say what of the run a form does not repeat."""
        return ""


@dataclass(frozen=True)
class DenoiseRun(Run):
    images: Sequence[Picked]
    records: Sequence[Any]
    prior_file: FileFinder
    chosen: Chosen
    uncertainty: bool
    keep_type: bool
    is_lazy: bool

    def left_out(self, form: str) -> str:
        return "It writes no error bars." * (form == "command" and self.uncertainty)

    def python(self) -> Job[str]:
        options = self._options() | {
            "uncertainty": self.uncertainty or None,
            "lazy": self.is_lazy or None,
        }
        return _with_inputs(self.images, lambda inputs: calls.denoise_python(inputs, options))

    def command(self) -> Job[str]:
        options = self._options() | {"keep_type": self.keep_type}
        return _with_inputs(self.images, lambda inputs: calls.denoise_command(inputs, options))

    def methods(self) -> Job[str]:
        return as_job(lambda: _denoising_methods(self.records, self.uncertainty), _STAGE)

    def _options(self) -> dict[str, Any]:
        computed_on = {name: self.records[0][name] for name in ("device", "precision")}
        return {"prior": self.prior_file(), "noise": self.chosen.noise, **computed_on}


@dataclass(frozen=True)
class TrainRun(Run):
    """`is_whole` is False if the user stopped it early, which no call would do at the same step."""

    request: TrainingRequest
    prior: "Prior"
    is_whole: bool

    def python(self) -> Job[str]:
        if isinstance(self.request.images, Path):
            return as_job(lambda: calls.command_in_python(self._folder_words()), _STAGE)
        options = self._options()
        return _with_inputs(self.request.images, lambda inputs: calls.train_python(inputs, options))

    def command(self) -> Job[str]:
        if isinstance(self.request.images, Path):
            return as_job(lambda: calls.command_line(self._folder_words()), _STAGE)
        options = self._options()
        return _with_inputs(self.request.images, lambda found: calls.train_command(found, options))

    def methods(self) -> Job[str]:
        return as_job(lambda: methods.training_methods(self.prior.summary()), _STAGE)

    def _folder_words(self) -> list[str]:
        assert isinstance(self.request.images, Path)
        folder = Source(self.request.images.absolute(), axes=self.request.axes)
        return calls.words("train", [folder], calls.PRIOR_NAME, self._options() | {"series": False})

    def _options(self) -> dict[str, Any]:
        if not self.is_whole:
            raise InputError(
                "A training that was stopped early cannot be repeated; save its prior."
            )
        request = self.request
        sizes = {"patch": request.patch, "neighbours": request.neighbours}
        return {"preset": request.preset, **sizes, **vars(request.chosen)}


@dataclass(frozen=True)
class BatchRun(Run):
    request: FolderRequest
    outcomes: Sequence[Outcome]
    prior_file: FileFinder
    chosen: Chosen
    trains: bool

    def python(self) -> Job[str]:
        words = self._words()
        return as_job(lambda: calls.command_in_python(words), _STAGE)

    def command(self) -> Job[str]:
        words = self._words()
        return as_job(lambda: calls.command_line(words), _STAGE)

    def methods(self) -> Job[str]:
        results = [each.result for each in self.outcomes if each.result and each.status != FAILED]
        if not results:
            raise InputError("No image was denoised, so there is nothing to describe.")
        records = (read(path, lazy=True)[0].record for path in results[:_MOST_RECORDS])
        return as_job(lambda: _denoising_methods(list(records), False), _STAGE)

    def _words(self) -> list[str]:
        request, chosen = self.request, self.chosen
        training = {"train": True, "steps": chosen.steps, "seed": chosen.seed}
        options = {
            "series": request.is_series,
            "format": request.kind,
            "keep_type": request.keep_type,
            "noise": chosen.noise,
            "device": chosen.device,
            **(training if self.trains else {"prior": self.prior_file()}),
        }
        folder = Source(request.images.absolute(), axes=request.axes)
        return calls.words("denoise", [folder], request.results.absolute(), options)


@dataclass(frozen=True)
class FibreRun(Run):
    frames: Picked
    settings: FrameSettings
    restored: "Restored"
    review: "Review"
    bundle_file: FileFinder

    def left_out(self, form: str) -> str:
        missing = []
        if self.restored.findings.decisions:
            missing.append("what you accepted and rejected")
        if self.review.criteria.region.value is not None:
            missing.append("the region")
        if form == "command" and self._units():
            missing.append("any scale that you set in napari")
        return (
            f"It does not repeat {' or '.join(missing)}." if missing and form != "methods" else ""
        )

    def python(self) -> Job[str]:
        return self._call(partial(calls.fibres_python, units=self._units()))

    def command(self) -> Job[str]:
        return self._call(calls.fibres_command)

    def methods(self) -> Job[str]:
        criteria = self.review.criteria
        counting = methods.Counting(
            criteria.probability,
            criteria.false_per_frame,
            criteria.region.value is not None,
            len(self.restored.findings.decisions),
        )
        sweeps = self.settings.sampler.length
        return as_job(lambda: methods.fibre_methods(self.restored.record, sweeps, counting), _STAGE)

    def _units(self) -> dict[str, Any]:
        stack = self.frames.stack
        units = {"pixel_size": dict(stack.pixel_size), "frame_interval": stack.frame_interval}
        return {name: value for name, value in units.items() if value}

    def _call(self, write: Callable[..., str]) -> Job[str]:
        options = asdict(self.settings)
        options = options.pop("sampler") | options
        # The widget leaves the number of chains as it is, and the command has no such option.
        del options["chains"]
        # A control is repeated as the threshold that it gave.
        del options["false_per_frame"]
        rest = self.bundle_file(), options, self.review.criteria.probability
        return _with_inputs([self.frames], lambda inputs: write(*inputs, *rest))


def _with_inputs(images: Sequence[Picked], write: Callable[[list[calls.Input]], str]) -> Job[str]:
    def describe(image: Picked) -> calls.Input:
        first = image.layers[0]
        source = locate(image.stack, [*source_files(first), *image.stack.files[:1]])
        names = tuple(layer.name for layer in image.layers)
        return calls.Input(names, image.stack.axes, source, first.multiscale)

    return as_job(lambda: write(list(map(describe, images))), _STAGE)


def _denoising_methods(records: Sequence[Any], uncertainty: bool) -> str:
    from napari_nlbayes.denoising.priors.prior import bundled_prior

    is_bundled = records[0]["prior"]["checksum"] == bundled_prior().checksum
    return methods.denoising_methods(records, is_bundled, uncertainty)
