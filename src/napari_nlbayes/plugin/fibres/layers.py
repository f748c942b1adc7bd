"""The layers that show a bundle's centres and a run's results."""

import itertools
import secrets
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer, Points
from napari.utils.colormaps.standardize_color import transform_color
from numpy.typing import NDArray

from napari_nlbayes.fibres.images import Picture
from napari_nlbayes.fibres.kinds import BRIGHT, DARK, DEAD, REJECTED
from napari_nlbayes.plugin.layers.canvas import remove_layers
from napari_nlbayes.plugin.layers.coordinates import data_coordinates, plane_axes
from napari_nlbayes.plugin.layers.pairs import link
from napari_nlbayes.plugin.layers.results import add_result, placement
from napari_nlbayes.plugin.layers.stacks import METADATA_KEY

if TYPE_CHECKING:
    from napari_nlbayes.fibres.outliers import OutlierResults
    from napari_nlbayes.fibres.restored import Restored

# These stay apart under the common kinds of colour blindness.
_COLOURS = {BRIGHT: "#ffb000", DARK: "#56b4e9", DEAD: "#dc267f", REJECTED: "#808080"}


@dataclass(frozen=True)
class _Origin:
    """Where a result layer came from, the name that it was given, and its run's number."""

    source_id: Hashable
    findings: "OutlierResults"
    name: str
    run: int


_RUN_NUMBERS = itertools.count()
# Outside the widget, so that a rerun finds the earlier one after the dock was closed.
_ORIGINS: "weakref.WeakKeyDictionary[Layer, _Origin]" = weakref.WeakKeyDictionary()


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
    """The two pictures, the probability map and the points of one run."""

    def __init__(self, source: Image, run: "Restored") -> None:
        self.source, self._run, self._number = source, run, next(_RUN_NUMBERS)
        self._axes, self._time_axis = run.frames.stack.axes, run.frames.time_axis
        self._spacing = run.findings.bundle.graph.spacing
        self.points, self.cores = self._points("outliers"), self._points("flagged cores")
        self.cores.visible = False
        self._pictures: list[Image] = []

    def add_to(self, viewer: ViewerModel) -> Iterator[None]:
        """Replace the layers of earlier runs on these frames, and take over their decisions.

        A layer that the user renamed is kept.
        """
        source, run = self.source, self._run
        origins = {layer: _ORIGINS[layer] for layer in viewer.layers if layer in _ORIGINS}
        earlier = {
            layer: own for layer, own in origins.items() if own.source_id == source.unique_id
        }
        if earlier:
            run.findings.inherit_decisions(max(earlier.values(), key=lambda own: own.run).findings)
        remove_layers(viewer, [x for x, origin in earlier.items() if x.name == origin.name])
        for suffix, draw in (("restored", run.reviewed_picture), ("scene", run.scene_picture)):
            yield
            picture = add_result(viewer, source, self._lazy_picture(draw), run.record, suffix)
            link(viewer, picture, source)
            self._pictures.append(picture)
            self._remember(picture)
        self._pictures[-1].visible = True
        for layer in (self._probability_layer(), self.cores, self.points):
            yield
            viewer.add_layer(layer)
            self._remember(layer)

    def show(self, objects: Any, cores: Any) -> None:
        """Replace the points by the rows of these tables."""
        self._fill(self.cores, cores, np.ones(len(cores)))
        self._fill(self.points, objects, 1.5 + np.sqrt(objects["cores"].to_numpy(float)))
        self.cores.editable = False
        if len(objects):
            label = {"string": "{kind} {object}", "anchor": "upper_left"}
            self.points.text = label | {"size": 7, "color": "white"}

    def redraw(self) -> None:
        for picture in self._pictures:
            picture.refresh()

    def place_of(self, point: NDArray[np.float64]) -> tuple[int, NDArray[np.float64]]:
        """Return a point's frame, and its row and column."""
        frame = 0 if self._time_axis is None else round(point[self._time_axis])
        return frame, point[plane_axes(self._axes)]

    def _remember(self, layer: Layer) -> None:
        _ORIGINS[layer] = _Origin(
            self.source.unique_id, self._run.findings, layer.name, self._number
        )

    def _points(self, suffix: str) -> Points:
        points = Points(
            ndim=self.source.ndim,
            name=f"{self.source.name} {suffix}",
            size=2 * self._spacing,
            face_color="transparent",
            border_width=0.1,
            canvas_size_limits=(7, 10_000),
            metadata={METADATA_KEY: self._run.record},
            **placement(self.source),
        )
        # Without this, thick slices would show the neighbouring frames' points too.
        points.projection_mode = "none"
        return points

    def _fill(self, points: Points, table: Any, spacings: NDArray[np.float64]) -> None:
        points.selected_data = set()
        points.data = data_coordinates(
            self.source, self._axes, self._time_axis, table["frame"], table[["y", "x"]]
        )
        points.features = table.drop(columns=["y", "x"])
        if len(table):
            shown = table["kind"].where(table["review"] != REJECTED, REJECTED)
            codes = shown.map({kind: code for code, kind in enumerate(_COLOURS)}).to_numpy(int)
            points.border_color = transform_color(list(_COLOURS.values()))[codes]
            points.size = self._spacing * spacings

    def _lazy_picture(self, draw: Callable[[int], Picture]) -> Any:
        frames = self._run.frames
        whole = [number != self._time_axis for number in range(len(self._axes))]
        return _lazy(
            frames.stack.shape, whole, self._time_axis, lambda n: frames.laid_out(n, draw(n))
        )

    def _probability_layer(self) -> Image:
        shape = self._run.frames.stack.shape[: self.source.ndim]
        whole = [axis in "YX" for axis in self._axes[: len(shape)]]
        return Image(
            _lazy(shape, whole, self._time_axis, self._run.probability_map),
            name=f"{self.source.name} outlier probability",
            colormap="inferno",
            contrast_limits=(0, 1),
            blending="additive",
            visible=False,
            rgb=False,
            metadata={METADATA_KEY: self._run.record},
            **placement(self.source),
        )


def _lazy(
    shape: tuple[int, ...],
    whole: list[bool],
    time_axis: int | None,
    draw: Callable[[int], NDArray[np.float32]],
) -> Any:
    """Return an array that draws a frame when it is shown, as copies would multiply the memory."""
    import dask.array

    block = tuple(size if is_whole else 1 for size, is_whole in zip(shape, whole, strict=True))

    def one_block(block_id: tuple[int, ...]) -> NDArray[np.float32]:
        return draw(0 if time_axis is None else block_id[time_axis]).reshape(block)

    chunks = tuple((size,) * (n // size) for n, size in zip(shape, block, strict=True))
    meta = np.empty((0,) * len(shape), np.float32)
    return dask.array.map_blocks(
        one_block, chunks=chunks, meta=meta, name=f"p{secrets.token_hex()}"
    )
