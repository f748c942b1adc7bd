"""The layers that show a bundle's centres and a run's outliers."""

import secrets
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Points
from napari.utils.colormaps.standardize_color import transform_color
from numpy.typing import NDArray

from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.kinds import BRIGHT, DARK, DEAD, REJECTED
from napari_nlbayes.plugin.coordinates import data_coordinates, plane_axes
from napari_nlbayes.plugin.layers import METADATA_KEY
from napari_nlbayes.plugin.results import placement

if TYPE_CHECKING:
    from napari_nlbayes.fibres.api import Restored

# These stay apart under the common kinds of colour blindness.
_COLOURS = {BRIGHT: "#ffb000", DARK: "#56b4e9", DEAD: "#dc267f", REJECTED: "#808080"}


def add_centres(
    viewer: ViewerModel, image: Image, axes: str, centres: NDArray[np.float64], is_dead: Any = False
) -> Points:
    """Add an editable 2-D layer over the image, so that it shows in every frame."""
    plane = plane_axes(axes)
    origin, *steps = (
        np.asarray(image.data_to_world(point))[plane]
        for point in data_coordinates(image, axes, None, 0, [(0, 0), (1, 0), (0, 1)])
    )
    affine = np.eye(3)
    affine[:2] = np.column_stack([*(step - origin for step in steps), origin])
    layer = Points(
        centres,
        name="Core centres",
        size=2,
        border_width=0,
        face_color=np.where(
            np.broadcast_to(is_dead, len(centres))[:, None], (1, 0, 0.5, 1), (0, 1, 1, 1)
        ),
        affine=affine,
        units=[image.units[axis] for axis in plane],
    )
    viewer.add_layer(layer)
    return layer


class OutlierLayers:
    """The probability map and the points of one run, for a viewer to add."""

    def __init__(self, source: Image, frames: Frames, run: "Restored") -> None:
        self.source, self._axes, self._time_axis = source, frames.stack.axes, frames.time_axis
        self.probability = Image(
            self._probability_maps(run, frames),
            name=f"{source.name} outlier probability",
            colormap="inferno",
            contrast_limits=(0, 1),
            blending="additive",
            visible=False,
            rgb=False,
            metadata={METADATA_KEY: run.record},
            **placement(source),
        )
        self.points = Points(
            ndim=source.ndim,
            name=f"{source.name} outliers",
            size=1.3 * run.findings.bundle.graph.spacing,
            face_color="transparent",
            border_width=0.15,
            canvas_size_limits=(7, 10_000),
            metadata={METADATA_KEY: run.record},
            **placement(source),
        )
        # Without this, thick slices would show the neighbouring frames' points too.
        self.points.projection_mode = "none"

    def show(self, table: Any) -> None:
        """Replace the points by the rows of a table."""
        points = self.points
        points.selected_data = set()
        points.data = data_coordinates(
            self.source, self._axes, self._time_axis, table["frame"], table[["y", "x"]]
        )
        points.features = table.drop(columns=["y", "x"])
        if len(table):
            shown = table["kind"].where(table["review"] != REJECTED, REJECTED)
            colours = list(_COLOURS.values())
            codes = shown.map({kind: code for code, kind in enumerate(_COLOURS)}).to_numpy(int)
            points.border_color = transform_color(colours)[codes]
            points.text = {"string": "{kind}", "size": 7, "color": "white", "anchor": "upper_left"}

    def place_of(self, point: NDArray[np.float64]) -> tuple[int, NDArray[np.float64]]:
        """Return a point's frame, and its row and column."""
        frame = 0 if self._time_axis is None else round(point[self._time_axis])
        return frame, point[plane_axes(self._axes)]

    def _probability_maps(self, run: "Restored", frames: Frames) -> Any:
        """Return a lazy array of the source's shape, as whole maps would double the memory."""
        import dask.array

        shape = frames.stack.shape[: self.source.ndim]
        block = tuple(n if axis in "YX" else 1 for n, axis in zip(shape, self._axes, strict=False))

        def one_map(block_id: tuple[int, ...]) -> NDArray[np.float32]:
            frame = 0 if self._time_axis is None else block_id[self._time_axis]
            return run.probability_map(frame).reshape(block)

        chunks = tuple((size,) * (n // size) for n, size in zip(shape, block, strict=True))
        meta = np.empty((0,) * len(shape), np.float32)
        return dask.array.map_blocks(
            one_map, chunks=chunks, meta=meta, name=f"p{secrets.token_hex()}"
        )
