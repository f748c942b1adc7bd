"""The Advanced section of the denoising widgets."""

from magicgui.widgets import Widget
from napari.components import ViewerModel

from napari_nlbayes.plugin.common.controls import Advanced, form
from napari_nlbayes.plugin.denoise.noise_picker import NoisePicker


class Options(Advanced):
    """The known noise, above these controls."""

    def __init__(self, viewer: ViewerModel, *controls: Widget) -> None:
        self.noise = NoisePicker(viewer)
        self.known_noise = self.noise.is_known
        self.gain, self.offset, self.read_noise = self.noise.table.rows[0]
        # Entered values are not among them, as they end with the images that they were for.
        self.lasting = self.noise.file, self.noise
        self._form = form(*controls)
        super().__init__(self.noise, self._form.native)
