"""Opening a video by dropping it on napari."""

from collections.abc import Callable
from typing import Any

from napari_nlbayes import io

_LayerData = tuple[Any, dict[str, Any], str]


def get_reader(path: str | list[str]) -> Callable[[str], list[_LayerData]] | None:
    return _read if isinstance(path, str) else None


def _read(path: str) -> list[_LayerData]:
    (video,) = io.read(path)
    return [(video.data, {"rgb": "S" in video.axes, "axis_labels": ("T", "Y", "X")}, "image")]
