"""The objects of a run that is still under way."""

import time
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Points

from napari_nlbayes.fibres.images import Frames
from napari_nlbayes.fibres.kinds import BRIGHT, DARK
from napari_nlbayes.plugin.fibres.layers import colours, rings
from napari_nlbayes.plugin.layers.canvas import remove_layers
from napari_nlbayes.plugin.layers.coordinates import data_coordinates
from napari_nlbayes.plugin.layers.results import placement

if TYPE_CHECKING:
    from napari_nlbayes.fibres.video.frames import FrameNews

_SECONDS_BETWEEN_UPDATES = 1.0


class LivePoints:
    """Shows each frame's own objects over the raw frames. A short run ends before they appear."""

    def __init__(self, viewer: ViewerModel, source: Image, frames: Frames) -> None:
        self._viewer, self._source, self._frames = viewer, source, frames
        self._news: list[FrameNews] = []
        self._layer: Points | None = None
        self._shown = 0.0

    def add(self, news: "FrameNews") -> None:
        self._news.append(news)
        if len(self._news) == 1:
            self._shown = time.monotonic()
        elif time.monotonic() - self._shown > _SECONDS_BETWEEN_UPDATES:
            self._show()
            self._shown = time.monotonic()

    def remove(self) -> None:
        layer, self._layer = self._layer, None
        remove_layers(self._viewer, [] if layer is None else [layer])

    def _show(self) -> None:
        source, news, stack = self._source, self._news, self._frames.stack
        if self._layer is None:
            name, size = f"{source.name} objects so far", 3 * news[0].spacing
            self._layer = rings(name, size, {}, source.ndim, placement(source))
            self._viewer.add_layer(self._layer)
        frames = np.repeat([own.frame for own in news], [len(own.places) for own in news])
        if len(frames):
            places = np.concatenate([own.places for own in news])
            is_bright = np.concatenate([own.is_bright for own in news])
            time_axis = self._frames.time_axis
            self._layer.data = data_coordinates(source, stack.axes, time_axis, frames, places)
            self._layer.border_color = colours(np.where(is_bright, BRIGHT, DARK))
            self._layer.editable = False
