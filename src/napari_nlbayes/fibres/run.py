"""The job that takes a video from raw frames to its result."""

import secrets
from dataclasses import asdict, replace
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes import __version__
from napari_nlbayes.core.jobs import Job, as_job
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.calibration import Bundle
from napari_nlbayes.fibres.bundle.exports import ASSUMED, export_note
from napari_nlbayes.fibres.bundle.frame_reader import reading_faults, shift_notes
from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.measurements import Measurements
from napari_nlbayes.fibres.outliers import OutlierResults
from napari_nlbayes.fibres.restored import Restored
from napari_nlbayes.fibres.sampler import network
from napari_nlbayes.fibres.settings import FrameSettings
from napari_nlbayes.fibres.video.defects import find_defects
from napari_nlbayes.fibres.video.frames import OnFrame, Video
from napari_nlbayes.fibres.video.store import FrameStore, StoredCores
from napari_nlbayes.fibres.video.tracks import STAGE, link
from napari_nlbayes.stack import Stack

# With a higher threshold, even many of the clearest objects are not counted.
_MAX_USEFUL_THRESHOLD = 0.99
_FEW_FLICKERS = 5
# Fewer clear objects than this in a control may be strays of the dye, whose colour must count.
_CONTROL_OBJECTS_PER_FRAME = 3


def restore_job(
    stack: Stack,
    bundle: Bundle,
    settings: FrameSettings,
    control: Stack | None = None,
    store: FrameStore | None = None,
    on_frame: OnFrame = None,
) -> Job[Restored]:
    """Restore the frames, and set the threshold from a negative control if there is one.

    A frame is not sampled again if `store` holds it from a run with these settings and bundle.
    """
    settings.check_control(control)
    false_per_frame = 1.0 if settings.false_per_frame is None else settings.false_per_frame
    prepare = partial(Video, stack, bundle, settings, store or FrameStore(), "frame")
    video, negative, colour = (yield from as_job(prepare, "Preparing")), None, None
    if control is not None:
        open_control = partial(_control, video, control, settings)
        negative = yield from as_job(open_control, "Preparing")
        if video.shape[2] > 1 and settings.sampler.model == "adaptive":
            colour = yield from _colour_of((yield from as_job(open_control, "Preparing")))
    yield from video.sample("Restoring frames", colour, on_frame=on_frame)
    findings = yield from _findings(video, settings)
    doubts = reading_faults(video.readings, bundle.is_export)
    remarks = [*stack.notes, *shift_notes(video.readings), *_video_notes(findings)]
    if bundle.is_export:
        note = export_note(bundle.graph.spacing, bundle.export_spacing)
        (doubts if bundle.export_spacing == ASSUMED else remarks).append(note)
    if video.wrong_colour >= 0.5:
        # If colour rules out nearly everything, the dye may have that colour itself.
        counted = np.mean([np.sum(x.is_bright & (x.chances > 0.5)) for x in findings.found])
        is_doubtful = counted < video.wrong_colour / 5
        (doubts if is_doubtful else remarks).append(_colour_note(video.wrong_colour, colour))
    if negative:
        # A feature is likelier an object among many, so the control is judged as the fullest frame.
        fullest = int(np.argmax([own.objects.draws.sum() for own in video.seen]))
        yield from negative.sample("Measuring the control", colour, video.store.get(fullest).loads)
        findings = replace(findings, control=(yield from _chances(negative, settings, findings)))
        findings = replace(findings, threshold=findings.threshold_for(false_per_frame))
        faults = reading_faults(negative.readings, bundle.is_export)
        doubts += [f"In the control: {note}" for note in faults]
        remarks += [f"In the control: {note}" for note in shift_notes(negative.readings)]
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
        "export_spacing": bundle.graph.spacing if bundle.is_export else None,
        "channels_used": video.shape[2],
        "notes": [*doubts, *remarks],
        "doubts": doubts,
        "convergence": [result and asdict(result) for result in video.convergence],
    }
    return Restored(Frames.like(stack), findings, video.store, record)


def _control(video: Video, stack: Stack, settings: FrameSettings) -> Video:
    try:
        control = Video(stack, video.bundle, settings, FrameStore(), "control frame")
    except InputError as error:
        raise InputError(f"The control cannot be used: {error}") from error
    if control.shape[2] != video.shape[2]:
        raise InputError(
            f"The control has {control.shape[2]} channels, but the frames have {video.shape[2]}."
        )
    return control


def _colour_of(control: Video) -> Job[NDArray[np.float64] | None]:
    """Return the median colour of a control's clear bright objects, unless they are very few."""
    yield from control.sample("Measuring the control's colour")
    frames, colours = sorted(set(control.originals)), []
    for result in map(control.store.get, frames):
        objects = result.objects
        light = objects.summed(result.cores[2])[objects.is_bright & (objects.chances > 0.9)]
        colours.extend(light / np.linalg.norm(light, axis=1, keepdims=True))
    is_common = len(colours) >= _CONTROL_OBJECTS_PER_FRAME * len(frames)
    return np.median(colours, axis=0) if is_common else None


def _colour_note(per_frame: float, control_colour: NDArray[np.float64] | None) -> str:
    whose = "the tissue" if control_colour is None else "the tissue or of the control's objects"
    return (
        f"{per_frame:.1f} clear dots per frame have the colour of {whose}, and are not counted. "
        "If your bacteria have that colour too, count in one channel alone."
    )


def _chances(
    control: Video, settings: FrameSettings, sample: OutlierResults
) -> Job[list[NDArray[np.float32]]]:
    """Judge a control's objects as the sample's were: along tracks only if those were."""
    judged = yield from _findings(control, settings, sample)
    objects = judged.objects(0)
    chances = objects["probability" if len(sample.found) > 1 else "frame_probability"].to_numpy()
    by_frame = np.split(chances, objects["frame"].searchsorted(range(1, len(judged.found))))
    return list(compress(by_frame, ~(judged.measured.blank_frames | judged.measured.is_repeat)))


def _findings(
    video: Video, settings: FrameSettings, like: OutlierResults | None = None
) -> Job[OutlierResults]:
    bundle, seen, motion, frames = video.bundle, video.seen, video.motion, video.frames
    find = partial(find_defects, bundle.graph, [own.objects for own in seen], motion)
    is_defect = (yield from as_job(find, STAGE)) | (like.measured.is_defect if like else False)
    counts_lone = like.links.counts_lone if like and like.links else None
    is_patternless = np.array([reading.is_patternless for reading in video.readings])
    is_empty = np.array([not (own.objects.probability > 0.5).any() for own in seen])
    # A video with no pattern at all is not raw, and has its note.
    is_blank = is_patternless & is_empty & ~is_patternless.all()
    originals = np.array(video.originals)
    found, links = yield from link(
        bundle, seen, motion, is_defect, is_blank, originals, counts_lone
    )
    measured = Measurements.of(
        frames,
        bundle,
        StoredCores(video.store, video.shape),
        np.array([reading.shift for reading in video.readings]),
        is_defect,
        settings.sampler.outliers,
    )
    gapless = np.array([not reading.has_gaps for reading in video.readings])
    return OutlierResults(
        replace(measured, motion=motion, is_gapless=gapless, is_blank=is_blank, repeated=originals),
        found,
        links=links,
    )


def _video_notes(findings: OutlierResults) -> list[str]:
    is_new = ~findings.measured.is_repeat
    notes, lengths = [], np.bincount(findings.motion.stretches[is_new])
    if blank := np.count_nonzero(findings.measured.blank_frames):
        notes.append(f"The means per frame leave out the blank frames, {blank} in all.")
    if repeats := np.count_nonzero(findings.measured.is_repeat):
        notes.append(
            f"A frame that repeats the one before counts once with it; {repeats:,} in all."
        )
    # One frame by itself is a blurred one, unless all are.
    if breaks := (np.count_nonzero(lengths > 1) or len(lengths)) - 1:
        times = "once" if breaks == 1 else f"{breaks} times"
        notes.append(
            f"The probe's motion was lost {times}, so an object may be counted in several tracks."
        )
    assert findings.links is not None
    by_frame = zip(findings.found, findings.links.frame_probabilities, strict=True)
    flickers = sum(
        np.sum((alone > 0.9) & (own.chances <= 0.5) & ~own.is_clump) for own, alone in by_frame
    )
    if flickers > max(len(findings.found) / 2, _FEW_FLICKERS):
        notes.append(
            f"{flickers / len(findings.found):.1f} clear objects per frame were taken for "
            "flickers, and not counted. If they are bacteria that dart about, film faster."
        )
    return notes
