"""A run and its review in a folder. docs/file-formats.md describes the files."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.core.storage import ArrayFormat
from napari_nlbayes.errors import InputError
from napari_nlbayes.fibres.bundle.calibration import load_bundle
from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.kinds import ACCEPTED, REJECTED
from napari_nlbayes.fibres.measurements import Measurements
from napari_nlbayes.fibres.outliers import Decisions, OutlierResults
from napari_nlbayes.fibres.restored import Restored
from napari_nlbayes.fibres.video.motion import Motion
from napari_nlbayes.fibres.video.store import FrameStore, StoredCores, packed, unpacked
from napari_nlbayes.fibres.video.tracks import Links
from napari_nlbayes.stack import Stack

_RUN = ArrayFormat("fibre run", 2, checked_from=1)
_REVIEW = ArrayFormat("fibre review", 1, checked_from=1)
_RUN_FILE, _REVIEW_FILE, _BUNDLE_FILE = (f"{n}.safetensors" for n in ("run", "review", "bundle"))
# Paths are left out, as results are passed on.
_STACK_FIELDS = [
    f.name for f in fields(Stack) if f.name not in ("data", "record", "files", "notes")
]
# The entries of the record that a review changes.
_REVIEWED = ("threshold", "false_per_frame", "in_region", "placement")


def frames_in(folder: Path) -> FrameStore:
    return FrameStore(folder / "frames")


def save_run(folder: Path, restored: Restored) -> Job[None]:
    """Store all but the review."""
    findings, stack, store = restored.findings, restored.frames.stack, frames_in(folder)
    measured, links = findings.measured, findings.links
    assert links is not None
    if restored.store.folder != store.folder:
        yield from restored.store.copy_to(store, len(findings.found))
    arrays = {"shifts": measured.shifts, "is_defect": measured.is_defect, **vars(findings.motion)}
    arrays |= {"is_gapless": np.asarray(measured.is_gapless), "is_blank": measured.blank_frames}
    arrays["originals"] = measured.originals
    arrays |= {f"control.{number}": chances for number, chances in enumerate(findings.control)}
    for frame, objects in enumerate(findings.found):
        linked = {"tracks": links.tracks[frame], "alone": links.frame_probabilities[frame]}
        arrays |= {f"{frame}.{name}": own for name, own in (packed(objects) | linked).items()}
    alpha = next(filter(stack.is_alpha, stack.planes()), None)
    description = {
        "stack": {name: getattr(stack, name) for name in _STACK_FIELDS},
        "shape": stack.shape,
        "channels": measured.values.shape[2],
        "alpha": 0 if alpha is None else stack.read_plane(alpha).max(),
        "record": restored.record,
    }
    findings.bundle.save(folder / _BUNDLE_FILE)
    _RUN.write(folder / _RUN_FILE, arrays | _as_text("description", description), {})


def save_review(folder: Path, restored: Restored) -> None:
    findings, record = restored.findings, restored.record
    rows = [(*place, own == ACCEPTED) for place, own in findings.decisions.items()]
    arrays: dict[str, Any] = {"decisions": np.array(rows, np.int64).reshape(-1, 3)}
    if findings.region is not None:
        arrays["region"] = np.packbits(findings.region)
    changes = {key: record[key] for key in ("id", "fingerprint", *_REVIEWED) if key in record}
    _REVIEW.write(folder / _REVIEW_FILE, arrays | _as_text("record", changes), {})


def reviewed_run_id(folder: Path) -> str:
    return str(_from_text(_REVIEW.read(folder / _REVIEW_FILE)[0]["record"])["id"])


def decisions_for(folder: Path, restored: Restored) -> tuple[Decisions, int]:
    """Return a folder's decisions on the cores of this run, and how many do not apply to it.

    It reads no more of the folder than it must, as that may be only partly there.
    """
    if not (folder / _REVIEW_FILE).exists():
        return {}, 0
    review, _ = _REVIEW.read(folder / _REVIEW_FILE)
    decisions, record = _decisions(review), _from_text(review["record"])
    if not decisions or record["id"] == restored.record["id"]:
        return decisions, 0
    carried = {}
    with suppress(InputError):
        # Reviews that were saved by 0.4.0 do not name their video.
        if "fingerprint" not in record:
            record = _from_text(_RUN.read(folder / _RUN_FILE)[0]["description"])["record"]
        if record["fingerprint"] == restored.fingerprint:
            carried = restored.findings.matched(decisions, load_bundle(folder / _BUNDLE_FILE))
    return carried, len(decisions) - len(carried)


def load_run(folder: Path) -> Restored:
    """Read all but the frames' files, which are read when they are needed."""
    (arrays, _), (review, _) = _RUN.read(folder / _RUN_FILE), _REVIEW.read(folder / _REVIEW_FILE)
    bundle, store = load_bundle(folder / _BUNDLE_FILE), frames_in(folder)
    description, changes = _from_text(arrays["description"]), _from_text(review["record"])
    if changes["id"] != description["record"]["id"]:
        raise InputError(f"The review in {folder} belongs to another run.")
    record = description["record"] | changes
    stated: Any = {k: tuple(v) if type(v) is list else v for k, v in description["stack"].items()}
    blank = np.broadcast_to(np.float32(description["alpha"]), description["shape"])
    frames = Frames(Stack(blank, **stated))
    groups = defaultdict[str, dict[str, Any]](dict)
    for key, array in arrays.items():
        group, _, name = key.rpartition(".")
        groups[group][name] = array
    by_frame = [groups[str(frame)] for frame in range(len(frames))]
    stored = StoredCores(store, (len(frames), len(bundle.graph), description["channels"]))
    sought = record["sampler"]["outliers"]
    measured = Measurements.of(
        frames, bundle, stored, arrays["shifts"], arrays["is_defect"], sought
    )
    motion = Motion(*(arrays[own.name] for own in fields(Motion)))
    region = None
    if "region" in review:
        pixels = np.unpackbits(review["region"], count=bundle.shape[0] * bundle.shape[1])
        region = pixels.reshape(bundle.shape).astype(bool)
    findings = OutlierResults(
        replace(
            measured,
            motion=motion,
            is_gapless=arrays["is_gapless"],
            is_blank=arrays["is_blank"],
            repeated=arrays.get("originals"),
        ),
        list(map(unpacked, by_frame)),
        record["threshold"],
        [groups["control"][str(number)] for number in range(len(groups["control"]))],
        region,
        _decisions(review),
        Links([own["tracks"] for own in by_frame], [own["alone"] for own in by_frame]),
    )
    return Restored(frames, findings, store, record)


def _decisions(review: dict[str, Any]) -> Decisions:
    return {(f, c): ACCEPTED if is_in else REJECTED for f, c, is_in in review["decisions"].tolist()}


def _as_text(name: str, content: Any) -> dict[str, Any]:
    """JSON is stored as an array, so that the checksum covers it."""
    text = json.dumps(content, default=lambda own: own.tolist())
    return {name: np.frombuffer(text.encode(), np.uint8)}


def _from_text(array: Any) -> Any:
    return json.loads(array.tobytes())
