"""`nlbayes demo`: a viewer in which the sample is being restored."""

import napari

from napari_nlbayes.plugin.denoise_widget import DenoiseWidget

_PLUGIN = "napari-nlbayes"
# A short training, so that the first picture comes soon.
_TRAINING_STEPS = 400


def run_demo() -> None:
    start_demo(napari.Viewer())
    napari.run()


def start_demo(viewer: napari.Viewer) -> DenoiseWidget:
    viewer.open_sample(_PLUGIN, "confocal")
    widget: DenoiseWidget = viewer.window.add_plugin_dock_widget(_PLUGIN, "Denoise")[1]
    widget.options.steps.value = _TRAINING_STEPS
    widget.run_button.native.click()
    widget.options.steps.value = 0
    return widget
