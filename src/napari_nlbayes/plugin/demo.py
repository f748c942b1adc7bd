"""`nlbayes demo`: a viewer in which both samples are restored, side by side."""

import napari
from qtpy.QtWidgets import QApplication

from napari_nlbayes.plugin.denoise.widget import DenoiseWidget
from napari_nlbayes.plugin.fibres.widget import FibreWidget

_PLUGIN = "napari-nlbayes"


def run_demo() -> None:
    start_demo(napari.Viewer())
    napari.run()


def start_demo(viewer: napari.Viewer) -> tuple[DenoiseWidget, FibreWidget]:
    for layer in viewer.open_sample(_PLUGIN, "fibres"):
        # The samples share the canvas, so they share its units and its slider.
        layer.units = ("µm",) * layer.ndim
        layer.scale = (0.3, 0.07, 0.07)[-layer.ndim :]
        layer.translate = (0, -0.6, 27)[-layer.ndim :]
    fibres: FibreWidget = viewer.window.add_plugin_dock_widget(_PLUGIN, "Fibre outliers")[1]
    viewer.open_sample(_PLUGIN, "confocal")
    denoise: DenoiseWidget = viewer.window.add_plugin_dock_widget(_PLUGIN, "Denoise")[1]
    # The docks take their share of the window first, and the samples are drawn before any work.
    QApplication.processEvents()
    viewer.reset_view()
    QApplication.processEvents()
    for widget in (denoise, fibres):
        widget.run_button.native.click()
    return denoise, fibres
