"""Writing OME-Zarr 0.5. The folder gets its OME metadata last, so only then is it an image."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from napari_nlbayes.io.layout import DESCRIPTION_KEY, Layout
from napari_nlbayes.stack import PlaneIndex, Stack

_CHUNK_SIDE = 1024
_KINDS = {"T": "time", "C": "channel"}


class ZarrWriter:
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

    def finish(self) -> None:
        layout = self._layout
        steps = {"T": layout.frame_interval, **layout.stack.pixel_size}
        axes = [
            {"name": axis.lower(), "type": _KINDS.get(axis, "space")}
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
