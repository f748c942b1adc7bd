"""Reading OME-Zarr 0.4 and 0.5: an image, a bioformats2raw collection, a well or a plate."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from napari_nlbayes.io.layout import DESCRIPTION_KEY
from napari_nlbayes.io.scene import UNLABELLED, Scene
from napari_nlbayes.io.units import micrometres, seconds

_BY_TYPE = {"time": "T", "channel": "C"}


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    found = [_scene(group) for group in _images(zarr.open(path, mode="r"))]
    if not found:
        raise ValueError("it is a Zarr folder with no OME image in it, or one left unfinished")
    return found


def _metadata(group: Any) -> dict[str, Any]:
    attributes = group.attrs.asdict()
    metadata: dict[str, Any] = attributes.get("ome", attributes)
    return metadata


def _images(group: Any) -> Iterator[Any]:
    metadata = _metadata(group)
    if "multiscales" in metadata:
        yield group
    if "multiscales" in metadata or isinstance(group, zarr.Array):
        return
    listed = metadata.get("plate", {}).get("wells") or metadata.get("well", {}).get("images", [])
    numbered = takewhile(lambda name: name in group, map(str, count()))
    for name in [entry["path"] for entry in listed] or numbered:
        yield from _images(group[name])


def _scene(group: Any) -> Scene:
    metadata = _metadata(group)
    image = metadata["multiscales"][0]
    finest = image["datasets"][0]
    array = group[finest["path"]]
    # Before version 0.4, axes were bare names, and before 0.3 they were always these five.
    axes = [a if isinstance(a, dict) else {"name": a} for a in image.get("axes", "tczyx")]
    letters = "".join(_letter(axis) for axis in axes)
    if not {"Y", "X"} <= set(letters):
        # Space comes last, whatever its axes are called.
        spatial = sum(axis.get("type") == "space" for axis in axes) or 2
        letters = letters[:-spatial] + "ZYX"[-spatial:]
    transforms = [
        transform
        for owner in (finest, image)
        for transform in owner.get("coordinateTransformations", [])
    ]
    scale = np.prod([np.ones(len(axes)), *(t["scale"] for t in transforms if "scale" in t)], axis=0)
    steps = {
        letter: (step, axis.get("unit"))
        for letter, step, axis in zip(letters, scale, axes, strict=True)
    }
    channels = metadata.get("omero", {}).get("channels", [])
    split = min(letters.index("Y"), letters.index("X"))
    return Scene(
        letters,
        array.shape,
        array.dtype,
        split,
        lambda index: np.asarray(array[index or ...]),
        sizes={axis: micrometres(*steps[axis]) for axis in "ZYX" if axis in steps},
        interval=seconds(*steps["T"]) if "T" in steps else None,
        names=[str(channel.get("label", "")) for channel in channels],
        colours=[each.get("color") and f"#{each['color'][-6:].lower()}" for each in channels],
        name=group.path,
        description=group.attrs.get(DESCRIPTION_KEY, {}),
    )


def _letter(axis: dict[str, str]) -> str:
    name = axis["name"].upper()
    return _BY_TYPE.get(axis.get("type", ""), name if name in tuple("TCZYX") else UNLABELLED)
