"""OME-Zarr. Images, bioformats2raw collections, wells and plates up to 0.6 are read."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.chunks import SlabReader
from napari_nlbayes.io.layout import DESCRIPTION_KEY, Layout
from napari_nlbayes.io.scene import UNLABELLED, Scene
from napari_nlbayes.io.units import coordinates, micrometres, seconds
from napari_nlbayes.stack import PlaneIndex, Stack

_BY_TYPE = {"time": "T", "channel": "C"}
_TYPES = {letter: kind for kind, letter in _BY_TYPE.items()}
_CHUNK_SIDE = 1024


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    found = [_scene(group, path, resources) for group in _images(zarr.open(path, mode="r"))]
    if not found:
        raise InputError(
            "it is Zarr with no OME image in it, which is not supported, or unfinished"
        )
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
    members = sorted(group.group_keys()) if "scene" in metadata else numbered
    for name in [entry["path"] for entry in listed] or members:
        yield from _images(group[name])


def _scene(group: Any, root: Path, resources: ExitStack) -> Scene:
    metadata = _metadata(group)
    image = metadata["multiscales"][0]
    finest = image["datasets"][0]
    array = group[finest["path"]]
    axes = _axes(image)
    letters = "".join(_letter(axis) for axis in axes)
    if not {"Y", "X"} <= set(letters):
        # Space comes last, whatever its axes are called.
        spatial = sum(axis.get("type") == "space" for axis in axes) or 2
        letters = letters[:-spatial] + "ZYX"[-spatial:]
    # From version 0.6, the image's own transformations lead on to other coordinate systems.
    owners = [finest] if "coordinateSystems" in image else [finest, image]
    transforms = [own for owner in owners for own in owner.get("coordinateTransformations", [])]
    units = [axis.get("unit") for axis in axes]
    steps, starts = (
        dict(zip(letters, zip(values, units, strict=True), strict=True))
        for values in _composed(transforms, np.ones(len(axes)), np.zeros(len(axes)))
    )
    channels = metadata.get("omero", {}).get("channels", [])
    split = min(letters.index("Y"), letters.index("X"))
    block_bytes = math.prod(array.shape[split:]) * array.dtype.itemsize
    return Scene(
        letters,
        array.shape,
        array.dtype,
        split,
        SlabReader(lambda at: array[at or ...], array.chunks[:split], block_bytes, resources),
        read_all=lambda: np.asarray(array[...]),
        translation=coordinates({axis: starts[axis] for axis in "TZYX" if axis in starts}),
        sizes={axis: micrometres(*steps[axis]) for axis in "ZYX" if axis in steps},
        interval=seconds(*steps["T"]) if "T" in steps else None,
        names=[str(channel.get("label", "")) for channel in channels],
        colours=[each.get("color") and f"#{each['color'][-6:].lower()}" for each in channels],
        name=group.path,
        companions=(root.resolve() / group.path,) if group.path else (),
        description=group.attrs.get(DESCRIPTION_KEY, {}),
    )


def _axes(image: dict[str, Any]) -> list[dict[str, str]]:
    if systems := image.get("coordinateSystems"):
        output = image["datasets"][0]["coordinateTransformations"][0].get("output")
        name = output.get("name") if isinstance(output, dict) else output
        image = next((system for system in systems if system["name"] == name), systems[0])
    # Before version 0.4, axes were bare names, and before 0.3 they were always these five.
    return [a if isinstance(a, dict) else {"name": a} for a in image.get("axes", "tczyx")]


def _composed(
    transforms: list[dict[str, Any]], scale: NDArray[Any], start: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Apply transformations in order to a grid's step and to the place of its first pixel."""
    for transform in transforms:
        scale, start = _composed(transform.get("transformations", []), scale, start)
        factor = np.array(transform.get("scale", 1))
        scale, start = scale * factor, start * factor + transform.get("translation", 0)
    return scale, start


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
        # Without a unit, a position would be taken for pixels.
        starts = [float(layout.position.get(a, 0)) if steps.get(a) else 0 for a in layout.axes]
        shift = {"type": "translation", "translation": starts}
        transforms = [scale, shift] if any(starts) else [scale]
        ome: Any = {
            "version": "0.5",
            "multiscales": [
                {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}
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
