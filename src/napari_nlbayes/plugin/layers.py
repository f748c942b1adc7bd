"""From napari's layers to stacks, and results back over their layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image

from napari_nlbayes.io.units import hex_colour, micrometres, seconds
from napari_nlbayes.stack import AXES, Stack, check_axes, guess_axes

# In a layer's metadata: the record of the run that made it, and what its file said of it.
METADATA_KEY, ORIGIN_KEY = "nlbayes", "nlbayes_origin"

_AXIS_NAMES = {"time": "T", "frame": "T", "depth": "Z", "slice": "Z", "channel": "C", "ch": "C"}
_PLACEMENT = ("scale", "translate", "rotate", "shear", "units", "axis_labels")
_DISPLAY = ("contrast_limits", "gamma", "blending", "opacity", "interpolation2d", "rgb")


def raw_layers(viewer: ViewerModel) -> list[Image]:
    """List the image layers, except our own results."""
    images = (layer for layer in viewer.layers if isinstance(layer, Image))
    return [layer for layer in images if METADATA_KEY not in layer.metadata]


def guess_layer_axes(layer: Image, by_shape: Callable[..., str] = guess_axes) -> str:
    return _guess_axes(*_as_saved(layer), by_shape)


def stack_of(layer: Image, axes: str) -> Stack:
    stack = saved_stack(*_as_saved(layer), axes)
    return replace(stack, files=stack.files or source_files(layer))


def saved_stack(data: Any, state: Mapping[str, Any], axes: str | None = None) -> Stack:
    """Make a stack of a layer as napari hands it to a writer."""
    pixels, metadata = _full_resolution(data, state), state.get("metadata", {})
    origin, record = metadata.get(ORIGIN_KEY, {}), metadata.get(METADATA_KEY, {})
    if pixels.dtype == np.bool_:
        pixels = pixels.astype(np.uint8)
    axes = _guess_axes(data, state, guess_axes) if axes is None else axes
    stack = Stack(pixels, axes.strip().upper(), name=state.get("name", ""))
    steps = dict(zip(stack.axes, _steps(state), strict=False))
    # A layer that was renamed gives its new name to its channel.
    keeps_name = bool(origin) and stack.name.startswith(origin["layer"])
    names = origin["channel_names"] if keeps_name else [stack.name]
    is_one_channel = stack.length("C") == 1 and "S" not in stack.axes
    return replace(
        stack,
        pixel_size={a: size for a in "ZYX" if a in steps and (size := micrometres(*steps[a]))},
        frame_interval=seconds(*steps["T"]) if "T" in steps else None,
        channel_names=tuple(names) if len(names) == stack.length("C") else (),
        channel_colours=_colour(state.get("colormap", {})) if is_one_channel else (),
        record=record or origin.get("record", {}),
        files=tuple(map(Path, origin.get("files", ()))),
    )


def placement(layer: Image) -> dict[str, Any]:
    """Return the settings that put another layer exactly over this one."""
    settings = {name: getattr(layer, name) for name in _PLACEMENT}
    return settings | {"affine": layer.affine.affine_matrix}


def origin_of(stack: Stack, layer_name: str) -> dict[str, Any]:
    return {
        "layer": layer_name,
        "channel_names": list(stack.channel_names),
        "files": [str(file) for file in stack.files],
        "record": dict(stack.record),
    }


def add_result(
    viewer: ViewerModel,
    source: Image,
    pixels: Any,
    record: Mapping[str, Any],
    suffix: str,
    **look: Any,
) -> Image:
    """Add a layer that overlays its source and is displayed in the same way.

    It is hidden until `show_result`, as napari fetches a plane of a visible layer at once.
    """
    inherited = {name: getattr(source, name) for name in _DISPLAY} | placement(source)
    guessed = guess_layer_axes(source)
    origin = origin_of(stack_of(source, guessed), source.name)
    if record.get("axes", guessed) != guessed and source.rgb == ("S" in record["axes"]):
        inherited["axis_labels"] = tuple(record["axes"].removesuffix("S"))
    layer = Image(
        pixels,
        name=f"{source.name} {suffix}",
        metadata={METADATA_KEY: {**record, "source": source.name}, ORIGIN_KEY: origin},
        multiscale=False,
        visible=False,
        cache=False,
        **{"colormap": source.colormap, **inherited, **look},
    )
    viewer.add_layer(layer)
    return layer


def show_result(result: Image, source: Image | None, shown: bool) -> None:
    result.visible = shown
    # An additive result would be summed on screen with the noise that it replaces.
    if source and source.blending == "additive":
        source.visible = not shown


def _as_saved(layer: Image) -> tuple[Any, dict[str, Any]]:
    data, state, _ = layer.as_layer_data_tuple()
    return data, state


def _full_resolution(data: Any, state: Mapping[str, Any]) -> Any:
    return data[0] if state.get("multiscale") else data


def _guess_axes(data: Any, state: Mapping[str, Any], by_shape: Callable[..., str]) -> str:
    """Go by the layer's axis labels, then by its units and scale, and last by its shape."""
    shape, rgb = tuple(_full_resolution(data, state).shape), bool(state.get("rgb"))
    fallback = by_shape(shape, rgb=rgb)
    labels = [_AXIS_NAMES.get(text.lower(), text.upper()) for text in state.get("axis_labels", ())]
    known = [label if label in AXES else "" for label in labels] + ["S"] * rgb
    for number, (step, unit) in reversed(list(enumerate(_steps(state)))):
        hint = "T" if seconds(1, unit) else "Z" if step != 1 else ""
        if not known[number] and hint not in known and fallback[number] not in "YX":
            known[number] = hint
    axes = ""
    for letter, guess in zip(known, fallback, strict=False):
        spare = (guess, "T" if guess == "Z" else "N")
        axes += letter or next((a for a in spare if a not in [*known, *axes]), "N")
    try:
        check_axes(axes, shape)
    except ValueError:
        return fallback
    return axes


def _steps(state: Mapping[str, Any]) -> list[tuple[float, Any]]:
    return list(zip(state.get("scale", ()), state.get("units", ()), strict=False))


def source_files(layer: Image) -> tuple[Path, ...]:
    return (Path(layer.source.path),) if layer.source.path else ()


def _colour(colormap: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the colour of a map that runs from black to it; other maps have none."""
    colours = colormap.get("colors", ())
    is_ramp = len(colours) == 2 and not any(colours[0][:3])
    return (hex_colour(round(255 * level) for level in colours[1]),) if is_ramp else ()
