"""Opening what is dropped on napari: an image file, a folder, results, a prior or a calibration."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from napari.utils.notifications import show_warning

from napari_nlbayes.core.lazy import is_lazy
from napari_nlbayes.core.records import split_with_records
from napari_nlbayes.core.storage import DETECTOR_FORMAT, PRIOR_FORMAT
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.detection import images_in, is_plain_folder
from napari_nlbayes.io.read import read
from napari_nlbayes.plugin.layers.stacks import (
    MAX_CHANNELS_SHOWN,
    ORIGIN_KEY,
    calibration,
    origin_of,
)
from napari_nlbayes.runs.count import folders
from napari_nlbayes.stack import Stack

_LayerData = tuple[Any, dict[str, Any], str]

# Beyond this many layers, like scenes and then channels go on a slider.
_MAX_LAYERS = 40
_MAX_NOTES = 3
_COLOURS = ("magenta", "green", "blue", "yellow", "cyan", "red")


def get_reader(path: str | list[str]) -> Callable[[Any], list[Any]] | None:
    if isinstance(path, str) and is_plain_folder(Path(path)):
        if folders.holds_a_run(Path(path)):
            return _open_review
        try:
            images_in(Path(path))
        except InputError:
            # Opening it says why it cannot be reviewed.
            return _open_review if folders.holds_results(Path(path)) else None
    return read_layers


def get_prior_reader(path: str | list[str]) -> Callable[[str], list[tuple[None]]] | None:
    if not isinstance(path, str):
        return None
    return _select_detector if DETECTOR_FORMAT.is_format_of(path) else _select_prior


def read_layers(path: str | list[str]) -> list[_LayerData]:
    """Return one layer for each channel of each scene, with the first scene visible."""
    stacks = read(path)
    for note in list(dict.fromkeys(note for own in stacks for note in own.notes))[:_MAX_NOTES]:
        show_warning(note)
    if sum(stack.length("C") for stack in stacks) > _MAX_LAYERS:
        stacks = [_on_a_slider(list(alike)) for _, alike in groupby(stacks, _likeness)]
    layers = []
    for stack in stacks:
        channels = _channels(stack)
        for number, channel in enumerate(channels):
            is_chosen = len(channels) <= MAX_CHANNELS_SHOWN or number == len(channels) // 2
            settings = calibration(channel) | _look(channel, number, len(channels))
            if not (is_chosen and stack is stacks[0]):
                settings["visible"] = False
            elif is_lazy(channel.data):
                settings["contrast_limits"] = _middle_range(channel)
            layers.append((channel.data, settings, "image"))
    return layers


def _likeness(stack: Stack) -> tuple[Any, ...]:
    steps = stack.pixel_size, stack.frame_interval
    return stack.shape, stack.axes, stack.data.dtype, stack.channel_names, steps


def _on_a_slider(scenes: list[Stack]) -> Stack:
    first = scenes[0]
    if len(scenes) == 1:
        return first
    data = np.stack([scene.data for scene in scenes])
    name = f"{first.name} +{len(scenes) - 1}"
    files = tuple(dict.fromkeys(file for scene in scenes for file in scene.files))
    unplaced = replace(first, translation={}, stage_position={}, files=files)
    return replace(unplaced, data=data, axes="N" + first.axes, name=name)


def _channels(stack: Stack) -> list[Stack]:
    """Split a stack by channel, with each one's plane last, where napari shows it."""
    order = sorted(range(len(stack.axes)), key=lambda n: "YXS".find(stack.axes[n]))
    axes = "".join(stack.axes[n] for n in order)
    if axes != stack.axes:
        stack = replace(stack, data=stack.data.transpose(order), axes=axes)
    return [stack] if stack.length("C") > _MAX_LAYERS else split_with_records(stack)


def _look(stack: Stack, number: int, channels: int) -> dict[str, Any]:
    names, colours = (
        values if len(values) == 1 else ()
        for values in (stack.channel_names, stack.channel_colours)
    )
    label = names[0] if names else f"Channel {number + 1}" if channels > 1 else ""
    name = f"{label} · {stack.name}" if label else stack.name
    origin = origin_of(stack, name) | {"channel": label}
    settings: dict[str, Any] = {"name": name, "metadata": {ORIGIN_KEY: origin}}
    if channels > 1:
        settings["blending"] = "additive"
    if "S" not in stack.axes and (colours or channels > 1):
        settings["colormap"] = (
            _colormap(colours[0]) if colours else _COLOURS[number % len(_COLOURS)]
        )
    return settings


def _colormap(colour: str) -> str:
    return "gray" if len(set(bytes.fromhex(colour[1:]))) == 1 else colour


def _middle_range(stack: Stack) -> tuple[float, float] | None:
    """Judge the contrast by the middle plane, since a stack's first is often empty."""
    middle = tuple(
        slice(None) if axis in "YXS" else size // 2
        for axis, size in zip(stack.axes, stack.shape, strict=True)
    )
    values = np.ma.masked_invalid(stack.read_plane(middle)).compressed()
    return (float(values.min()), float(values.max())) if values.size and np.ptp(values) else None


def _open_review(path: str) -> list[tuple[None]]:
    import napari

    from napari_nlbayes.plugin.fibres.widget import open_review

    if (viewer := napari.current_viewer()) is None:
        raise InputError("A folder of results opens in a napari window, or with load_restored.")
    open_review(viewer, Path(path))
    return [(None,)]


def _select_detector(path: str) -> list[tuple[None]]:
    import napari

    from napari_nlbayes.denoising.noise.detector import load_detector

    load_detector(path)
    if viewer := napari.current_viewer():
        dock, widget = viewer.window.add_plugin_dock_widget("napari-nlbayes", "Denoise")
        widget.options.noise.use_file(Path(path).absolute())
        dock.raise_()
    return [(None,)]


def _select_prior(path: str) -> list[tuple[None]]:
    import napari

    from napari_nlbayes.plugin.denoise.priors import PRIORS

    PRIOR_FORMAT.read(path)
    PRIORS.choose_file(Path(path).absolute())
    if viewer := napari.current_viewer():
        viewer.window.add_plugin_dock_widget("napari-nlbayes", "Denoise")[0].raise_()
    # napari's sign that a file was read but holds no layer.
    return [(None,)]
