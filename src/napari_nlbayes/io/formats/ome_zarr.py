"""OME-Zarr. Images, bioformats2raw collections, wells and plates of 0.4 and 0.5 are read."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.layout import DESCRIPTION_KEY, Layout
from napari_nlbayes.io.scene import UNLABELLED, Scene
from napari_nlbayes.io.units import micrometres, seconds
from napari_nlbayes.stack import PlaneIndex, Stack

_BY_TYPE = {"time": "T", "channel": "C"}
_TYPES = {letter: kind for kind, letter in _BY_TYPE.items()}
_CHUNK_SIDE = 1024


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    found = [_scene(group) for group in _images(zarr.open(path, mode="r"))]
    if not found:
        raise InputError("it is a Zarr folder with no OME image in it, or one left unfinished")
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


class ZarrWriter:
    """Writes 0.5. The folder gets its OME metadata last, so only then is it an image."""

    def __init__(self, path: Path, stack: Stack, dtype: np.dtype[Any]) -> None:
        present = stack.axes.replace("N", "T").replace("S", "C")
        self._layout = layout = Layout(stack, "".join(a for a in "TCZYX" if a in present), dtype)
        self._group = zarr.open_group(path, mode="a", zarr_format=3)
        self._array = self._group.require_array(
            "0",
            shape=layout.shape,
            dtype=dtype,
            chunks=tuple(min(n, _CHUNK_SIDE) if a in "YX" else 1 for a, n in layout.sizes.items()),
            dimension_names=tuple(layout.axes.lower()),
        )

    def put(self, index: PlaneIndex, plane: NDArray[Any]) -> None:
        position, pixels = self._layout.place(index, plane)
        self._array[tuple(position.values()) or ...] = pixels

    def sync(self) -> None:
        """Do nothing: each chunk is a file, closed as it is written."""

    def finish(self, record: Mapping[str, Any]) -> None:
        layout = self._layout.with_record(record)
        steps = {"T": layout.frame_interval, **layout.stack.pixel_size}
        axes = [
            {"name": axis.lower(), "type": _TYPES.get(axis, "space")}
            | ({"unit": "second" if axis == "T" else "micrometer"} if steps.get(axis) else {})
            for axis in layout.axes
        ]
        scale = {"type": "scale", "scale": [float(steps.get(axis) or 1) for axis in layout.axes]}
        ome: Any = {
            "version": "0.5",
            "multiscales": [
                {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale]}]}
            ],
            "omero": {
                "channels": [self._channel(n, *shown) for n, shown in enumerate(layout.channels())]
            },
        }
        self._group.update_attributes({"ome": ome, DESCRIPTION_KEY: layout.description()})

    def close(self) -> None:
        self._group.store.close()

    def _channel(self, number: int, name: str | None, colour: str | None) -> dict[str, Any]:
        sizes = self._layout.sizes
        middle = tuple(number if a == "C" else n // 2 for a, n in sizes.items() if a not in "YX")
        plane = np.nan_to_num(self._array[middle or ...], posinf=0, neginf=0)
        low, high = float(plane.min()), float(plane.max())
        return {
            "color": (colour or "#ffffff")[1:].upper(),
            "window": {"min": low, "max": high, "start": low, "end": high},
        } | ({"label": name} if name else {})
