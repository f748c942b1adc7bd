"""The fields that say which regions to measure, and how."""

from typing import Any

from magicgui.widgets import CheckBox, ComboBox, FloatSpinBox, SpinBox
from napari.components import ViewerModel
from napari.layers import Labels, Points, Shapes

from napari_nlbayes.denoising.regions.settings import (
    ALL_SLICES,
    DEFAULT_RADIUS,
    EACH_SLICE,
    MAX_RING,
    OWN_SLICE,
    RING_GAP,
    MeasureSettings,
)
from napari_nlbayes.plugin.common.controls import form, keep_narrow, refresh_choices, shortened
from napari_nlbayes.plugin.layers.stacks import METADATA_KEY
from napari_nlbayes.plugin.measure.marks import RegionLayer

NONE, RING, REGION = "None", "A ring around each", "One of the regions"
_SLICES = [
    ("Each slice apart", EACH_SLICE),
    ("All slices together", ALL_SLICES),
    ("Only its own slice", OWN_SLICE),
]


class RegionOptions:
    """`form` shows only the fields that apply. The owner places `own_frames`."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self.regions = ComboBox(
            label="Regions",
            choices=self._choices,
            tooltip="A Labels, Shapes or Points layer. Shapes and points are numbered from 1.",
        )
        self.radius = FloatSpinBox(
            label="Radius",
            value=DEFAULT_RADIUS,
            min=0.5,
            max=500,
            step=0.5,
            tooltip="Of the disc around each point, in pixels.",
        )
        self.slices = ComboBox(
            label="Measure in",
            choices=_SLICES,
            tooltip="For regions drawn in one slice. Labels that span slices are volumes.",
        )
        self.background = ComboBox(
            label="Background",
            choices=self._backgrounds,
            tooltip="Its mean in the same plane is subtracted. It leaves out the regions.",
        )
        self.ring = SpinBox(
            label="Ring width",
            value=3,
            min=1,
            max=MAX_RING,
            tooltip=f"In pixels. The ring starts {RING_GAP} pixels from its region.",
        )
        self.number = SpinBox(
            label="Its number", min=1, max=2**31 - 1, value=1, tooltip="As in the table."
        )
        self.own_frames = CheckBox(
            text="Only in the frames where drawn",
            tooltip="Otherwise, a region drawn in one frame is measured in all of them.",
        )
        self.lasting = (
            self.radius,
            self.slices,
            self.background,
            self.ring,
            self.number,
            self.own_frames,
        )
        keep_narrow(self.regions, self.slices, self.background)
        self.form = form(
            self.regions, self.radius, self.slices, self.background, self.ring, self.number
        )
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
        self.radius.visible = any(isinstance(layer, Points) for layer in self.layers())
        self.slices.visible = bool(self._known) and "Z" in axes.upper()
        self.ring.visible = self.background.value == RING
        self.number.visible = self.background.value == REGION

    def layers(self) -> list[RegionLayer]:
        """Return that of the regions, and then that of the background if it has its own."""
        chosen = self.regions.value, self.background.value
        return [layer for layer in chosen if isinstance(layer, RegionLayer)]

    def settings(self) -> MeasureSettings:
        return MeasureSettings(
            all_frames=not self.own_frames.value,
            slices=self.slices.value,
            background_region=self.number.value if self.background.value == REGION else None,
            ring=self.ring.value if self.background.value == RING else None,
        )

    def _layers(self) -> list[RegionLayer]:
        marking = (x for x in self._viewer.layers if isinstance(x, Labels | Shapes | Points))
        return [layer for layer in marking if METADATA_KEY not in layer.metadata]

    def _choices(self, _: Any) -> list[tuple[str, Any]]:
        # The number keeps apart names that are shortened alike.
        numbered = enumerate(self._layers(), 1)
        return [(f"{number}. {shortened(layer.name, 19)}", layer) for number, layer in numbered]

    def _backgrounds(self, _: Any) -> list[tuple[str, Any]]:
        return [*((name, name) for name in (NONE, RING, REGION)), *self._choices(_)]
