"""The fields that say which regions to measure, and how."""

from typing import Any

from magicgui.widgets import ComboBox
from napari.components import ViewerModel
from napari.layers import Labels, Points, Shapes

from napari_nlbayes.denoising.regions.settings import MeasureSettings
from napari_nlbayes.plugin.common.controls import form, keep_narrow, refresh_choices, shortened
from napari_nlbayes.plugin.common.option_controls import OptionControls
from napari_nlbayes.plugin.layers.stacks import METADATA_KEY
from napari_nlbayes.plugin.measure.marks import RegionLayer

NONE, RING, REGION = "None", "A ring around each", "One of the regions"


class RegionOptions:
    """`form` shows only the fields that apply. The owner places the rest of the `controls`."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self.regions = ComboBox(
            label="Regions",
            choices=self._choices,
            tooltip="A Labels, Shapes or Points layer. Shapes and points are numbered from 1.",
        )
        self.background = ComboBox(
            label="Background",
            choices=self._backgrounds,
            tooltip="Its mean in the same plane is subtracted. It leaves out the regions.",
        )
        self._axes = ""
        # The baseline is set beside the plot.
        self.controls = OptionControls(MeasureSettings, ["baseline"], self._facts)
        shape = self.controls.take("radius", "slices")
        ring, number = self.controls.take("ring", "background_region")
        ring.value, number.value = "3", "1"
        self.lasting = self.background, *self.controls.all
        keep_narrow(self.regions, self.background)
        self.form = form(self.regions, *shape, self.background, ring, number)
        self._known = self._layers()
        if self._known:
            selected = viewer.layers.selection.active
            self.regions.value = selected if selected in self._known else self._known[-1]

    def refresh_layers(self) -> None:
        """A new layer is taken for the regions, unless those that are chosen have been drawn."""
        chosen, added = self.regions.value, [x for x in self._layers() if x not in self._known]
        self._known = self._layers()
        refresh_choices(self.regions, self.background)
        is_empty = isinstance(chosen, Points | Shapes) and not len(chosen.data)
        if added and (is_empty or chosen not in self._known):
            self.regions.value = added[-1]

    def show_for(self, axes: str) -> None:
        self.regions.visible = self.background.visible = bool(self._known)
        self._axes = axes if self._known else "YX"
        self.controls.refresh()

    def layers(self) -> list[RegionLayer]:
        """Return that of the regions, and then that of the background if it has its own."""
        chosen = self.regions.value, self.background.value
        return [layer for layer in chosen if isinstance(layer, RegionLayer)]

    def settings(self) -> MeasureSettings:
        return self.controls.settings()

    def _facts(self) -> dict[str, Any]:
        return {
            "axes": self._axes,
            "has_points": any(isinstance(layer, Points) for layer in self.layers()),
            "has_ring": self.background.value == RING,
            "has_background_region": self.background.value == REGION,
        }

    def _layers(self) -> list[RegionLayer]:
        marking = (x for x in self._viewer.layers if isinstance(x, Labels | Shapes | Points))
        return [layer for layer in marking if METADATA_KEY not in layer.metadata]

    def _choices(self, _: Any) -> list[tuple[str, Any]]:
        # The number keeps apart names that are shortened alike.
        numbered = enumerate(self._layers(), 1)
        return [(f"{number}. {shortened(layer.name, 19)}", layer) for number, layer in numbered]

    def _backgrounds(self, _: Any) -> list[tuple[str, Any]]:
        return [*((name, name) for name in (NONE, RING, REGION)), *self._choices(_)]
