"""Taking one video from its files to its folder of results."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from napari_nlbayes.core.jobs import Job, as_job
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.restored import Restored
from napari_nlbayes.fibres.run import restore_job, run_id
from napari_nlbayes.fibres.saved_run import frames_in
from napari_nlbayes.fibres.video.frames import FrameNews
from napari_nlbayes.io.protection import real_path
from napari_nlbayes.runs.count.request import VideoRequest, read_mask
from napari_nlbayes.runs.count.results import ResultFolder, load_results
from napari_nlbayes.runs.files import read_video
from napari_nlbayes.runs.inputs import InputState

_READING = "Reading"


@dataclass(frozen=True)
class VideoTask:
    """A video's file, or its files of one frame each, and the folder for its results."""

    paths: list[Path]
    folder: Path
    request: VideoRequest

    def run(self) -> Job[Restored]:
        """Continue an interrupted run, and keep the review of a result that is replaced."""
        request, counting = self.request, self.request.counting
        if set(map(real_path, self.paths)) & set(map(real_path, request.references)):
            raise InputError("The frames cannot be their own flat field, dark frame or control.")
        inputs, with_bundle = [*self.paths, *request.references], not request.probe.bundle
        results = ResultFolder(self.folder, inputs, request.overwrite, with_bundle)
        state = InputState(self.paths)
        frames = yield from as_job(partial(request.open, self.paths), _READING)
        control = None
        if counting.control:
            control = yield from as_job(partial(read_video, [counting.control]), _READING)
        region = read_mask(counting.region, frames, "region")
        calibrate = partial(request.probe.calibrate, frames)
        bundle = yield from as_job(calibrate, "Calibrating the bundle")
        ids = yield from as_job(partial(self._ids, bundle, state), _READING)

        with results.unfinished(ids["sampling"]) as output:

            def keep_from_now(_: FrameNews) -> None:
                if not output.planes_done:
                    output.note_progress(1, None)

            store, earlier = frames_in(output.path), self._earlier()
            if earlier and earlier.record.get("sampling") == ids["sampling"]:
                with suppress(FileNotFoundError):
                    yield from earlier.store.copy_to(store, len(earlier.frames))
            job = restore_job(frames, bundle, request.settings, control, store, keep_from_now)
            restored = (yield from job).counted(counting.threshold, region)
            state.check_unchanged()
            # Read again, as the review may have gone on meanwhile.
            if (earlier := self._earlier()) and earlier.fingerprint == restored.fingerprint:
                restored = self._reviewed_like(earlier, restored)
            restored = replace(restored, record=restored.record | ids | {"given": counting.given})
            yield from results.fill(output, restored, request.pictures)
        return load_results(self.folder)

    def done_before(self) -> Restored | None:
        """Return the folder's result, if it is of the same files and choices."""
        if self.request.overwrite or (earlier := self._earlier()) is None:
            return None
        # A calibration needs no frames, and opening a long video takes a while.
        bundle = self.request.probe.bundle
        if not isinstance(bundle, Bundle):
            bundle = self.request.probe.calibrate(self.request.open(self.paths))
        if earlier.record.get("request") != self._ids(bundle, InputState(self.paths))["request"]:
            raise InputError(
                f"The result in {self.folder} is of another video or other settings; choose "
                "another folder, or ask to overwrite it."
            )
        return earlier

    def _reviewed_like(self, earlier: Restored, restored: Restored) -> Restored:
        """Keep a review's decisions, and its threshold and region unless a run set or sets them."""
        old, new = earlier.findings, restored.findings
        new.inherit_decisions(old)
        given = {*self.request.counting.given, *earlier.record.get("given", ())}
        threshold = new.threshold if "threshold" in given or old.control else old.threshold
        return restored.counted(threshold, new.region if "region" in given else old.region)

    def _ids(self, bundle: Bundle, state: InputState) -> dict[str, str]:
        """Identify what the frames' files depend on, and what the whole result does."""
        request, counting = self.request, self.request.counting
        sampling = run_id(bundle, request.settings, request.axes, state.digest)
        files = [path and InputState([path]).digest for path in (counting.control, counting.region)]
        rest = sampling, files, counting.threshold, request.pictures, request.pixel_size
        return {"sampling": sampling, "request": run_id(bundle, request.settings, *rest)}

    def _earlier(self) -> Restored | None:
        with suppress(InputError):
            return load_results(self.folder)
        return None
