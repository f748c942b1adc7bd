"""What the widgets need of napari's OpenGL canvas."""

from collections.abc import Iterable

from napari import Viewer
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QOpenGLWidget


def remove_layers(viewer: ViewerModel, layers: Iterable[Layer]) -> None:
    """Remove those of the layers that are still there."""
    if not (present := [layer for layer in layers if layer in viewer.layers]):
        return
    # napari frees a layer's OpenGL objects in whichever context is current, and a canvas that has
    # not been drawn since its last change can then crash. Drawing it settles both.
    for canvas in _canvases(viewer):
        canvas.repaint()
        canvas.makeCurrent()
    # Otherwise napari collects garbage after each one, which takes a third of a second.
    with viewer.layers.batched_update():
        for layer in present:
            viewer.layers.remove(layer)


def _canvases(viewer: ViewerModel) -> list[QOpenGLWidget]:
    if not isinstance(viewer, Viewer):
        return []
    window = viewer.window.main_menu.window()
    return [canvas for canvas in window.findChildren(QOpenGLWidget) if canvas.isVisible()]
