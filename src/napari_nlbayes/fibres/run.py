"""The job that takes a video from raw frames to its result."""

import secrets
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from napari_nlbayes import __version__
from napari_nlbayes.core.jobs import Job, as_job
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.exports import ASSUMED, export_note
from napari_nlbayes.fibres.bundle.frame_reader import reading_faults, shift_notes
from napari_nlbayes.fibres.control import Control, measure_control
from napari_nlbayes.fibres.results.notes import video_doubts, video_notes
from napari_nlbayes.fibres.results.restored import Restored
from napari_nlbayes.fibres.sampler import network
from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.fibres.stages import findings_of
from napari_nlbayes.fibres.video.frames import OnFrame, Video
from napari_nlbayes.fibres.video.store import FrameStore
from napari_nlbayes.stack import Stack

# With a higher threshold, even many of the clearest objects are not counted.
_MAX_USEFUL_THRESHOLD = 0.99


def restore_job(
    stack: Stack,
    bundle: Bundle,
    settings: FrameSettings,
    control: Stack | Control | None = None,
    store: FrameStore | None = None,
    on_frame: OnFrame = None,
) -> Job[Restored]:
    """Restore the frames, and set the threshold from a negative control if there is one.

    A frame is not sampled again if `store` holds it from a run with these settings and bundle.
    """
    settings.check_control(control)
    false_per_frame = 1.0 if settings.false_per_frame is None else settings.false_per_frame
    prepare = partial(Video, stack, bundle, settings, store or FrameStore(), "frame")
    video = yield from as_job(prepare, "Preparing")
    if isinstance(control, Stack):
        control = yield from measure_control(control, bundle, settings)
    if control and control.shape != bundle.shape:
        sizes = ("×".join(map(str, shape)) for shape in (control.shape, bundle.shape))
        raise InputError("The control has {} pixels, but the frames have {}.".format(*sizes))
    if control and control.channels != video.channels:
        raise InputError(
            f"The control has {control.channels} channels, but the frames have {video.channels}."
        )
    colour = control.colour if control else None
    yield from video.sample("Restoring frames", control is not None, colour, on_frame)
    findings = yield from findings_of(video)
    doubts = reading_faults(video.readings, bundle.is_export) + video_doubts(findings)
    remarks = [*stack.notes, *shift_notes(video.readings), *video_notes(findings)]
    if bundle.is_export:
        note = export_note(bundle.graph.spacing, bundle.export_spacing)
        (doubts if bundle.export_spacing == ASSUMED else remarks).append(note)
    if video.wrong_colour >= 0.5:
        # If colour rules out nearly everything, the dye may have that colour itself.
        counted = np.sum(
            findings.sightings["is_bright"] & (findings.sightings["probability"] > 0.5)
        )
        is_doubtful = counted / len(video.frames) < video.wrong_colour / 5
        (doubts if is_doubtful else remarks).append(
            _colour_note(video.wrong_colour, colour is not None)
        )
    if control:
        chances = control.by_tracks if len(video.frames) > 1 else control.by_frames
        findings = replace(findings, control=chances)
        findings = replace(findings, threshold=findings.threshold_for(false_per_frame))
        doubts, remarks = doubts + control.doubts, remarks + control.remarks
        if findings.threshold > _MAX_USEFUL_THRESHOLD:
            doubts.append(
                "The control holds objects so clear that few or none are counted; allow more "
                "false objects, or choose a cleaner control."
            )
    record = {
        "version": __version__,
        "id": secrets.token_hex(8),
        "source": stack.name,
        "axes": stack.axes,
        **asdict(settings),
        # A short control cannot promise as few as were asked for.
        "false_per_frame": max(false_per_frame, 1 / (len(findings.control) or np.inf)),
        "frames": len(video.frames),
        "fingerprint": video.fingerprint,
        "cores": len(bundle.graph),
        "flat_corrected": bundle.flat is not None,
        "dark_corrected": bundle.dark is not None,
        "control_frames": len(findings.control),
        "threshold": findings.threshold,
        "network": network.checksum(),
        "motion": "an affine map",
        "export_spacing": bundle.graph.spacing if bundle.is_export else None,
        "channels_used": video.channels,
        "notes": [*doubts, *remarks],
        "doubts": doubts,
        "convergence": [result and asdict(result) for result in video.convergence],
    }
    return Restored(findings, record)


def _colour_note(per_frame: float, has_control_colour: bool) -> str:
    whose = "the tissue or of the control's objects" if has_control_colour else "the tissue"
    return (
        f"{per_frame:.1f} clear dots per frame have the colour of {whose}, and are not counted. "
        "If your bacteria have that colour too, count in one channel alone."
    )
