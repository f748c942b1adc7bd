"""The controls that say which objects are counted: the threshold, the control and the region."""

from typing import TYPE_CHECKING, Any, NamedTuple

from magicgui.widgets import ComboBox, FloatSlider, FloatSpinBox
from napari.components import ViewerModel
from napari.layers import Image, Shapes
from qtpy.QtCore import QObject, Signal

from napari_nlbayes.fibres.settings import MIN_PROBABILITY
from napari_nlbayes.plugin.common.controls import form, keep_narrow, refresh_choices, shapes_choices
from napari_nlbayes.plugin.layers.shapes import shapes_mask

if TYPE_CHECKING:
    from napari_nlbayes.fibres.outliers import OutlierResults
    from napari_nlbayes.fibres.restored import Restored


class Choices(NamedTuple):
    probability: float
    false_per_frame: float | None
    region: Shapes | None


class Criteria(QObject):
    """`probability` is the threshold in force, which a control sets more finely than the slider.

    `false_per_frame` is None unless the threshold comes from a control.
    """

    changed = Signal()

    def __init__(self, viewer: ViewerModel, run: "Restored", source: Image) -> None:
        super().__init__()
        self._run, self._source, findings = run, source, run.findings
        self.probability = findings.threshold
        self.false_per_frame = run.record["false_per_frame"] if findings.control else None
        self.threshold = FloatSlider(
            label="Threshold",
            value=min(self.probability, 0.99),
            min=MIN_PROBABILITY,
            max=0.99,
            step=0.01,
            tooltip="Count the objects whose probability is above this.",
        )
        self.false_objects = FloatSpinBox(
            label="False objects",
            value=run.record["false_per_frame"],
            min=1 / max(len(findings.control), 1),
            max=1000,
            step=0.1,
            tooltip="Set the threshold so that frames like the control give this many each.",
        )
        self.false_objects.native.setSuffix(" per frame")
        self.region = ComboBox(
            label="Count in",
            choices=lambda _: [("The whole field", None), *shapes_choices(viewer)],
            tooltip="A Shapes layer. Each shape counts in every frame.",
        )
        keep_narrow(self.region)
        with_control = [self.false_objects] if findings.control else []
        self.form = form(self.threshold, *with_control, self.region)
        self._followed: Shapes | None = None
        self.threshold.changed.connect(self._on_threshold)
        self.false_objects.changed.connect(self._on_false_objects)
        self.region.changed.connect(self._on_region)

    def findings(self) -> "OutlierResults":
        """Return the run's findings within the chosen region."""
        if self._followed is None:
            return self._run.findings
        mask = shapes_mask(self._followed, self._source, self._run.frames.stack)
        return self._run.findings.within(mask)

    def chosen(self) -> Choices:
        return Choices(self.probability, self.false_per_frame, self._followed)

    def take_over(self, earlier: Choices) -> None:
        """Count as the run before did, unless a control now sets the threshold or did then."""
        self.region.value = earlier.region if earlier.region in self.region.choices else None
        if self.false_per_frame is not None and earlier.false_per_frame is not None:
            self.false_objects.value = max(earlier.false_per_frame, self.false_objects.min)
        elif self.false_per_frame is None and earlier.false_per_frame is None:
            self.threshold.value = earlier.probability

    def refresh_layers(self) -> None:
        refresh_choices(self.region)
        self._on_region()

    def retire(self) -> None:
        self.blockSignals(True)
        self._follow(None)

    def _on_threshold(self, value: float) -> None:
        self.probability, self.false_per_frame = value, None
        self.changed.emit()

    def _on_false_objects(self, value: float) -> None:
        self.probability, self.false_per_frame = self._run.findings.threshold_for(value), value
        with self.threshold.changed.blocked():
            self.threshold.value = min(self.probability, self.threshold.max)
        self.changed.emit()

    def _on_region(self) -> None:
        if self._followed is not self.region.value:
            self._follow(self.region.value)
            self.changed.emit()

    def _follow(self, shapes: Shapes | None) -> None:
        for name in ("data", "translate", "scale", "rotate", "affine"):
            if self._followed is not None:
                self._followed.events[name].disconnect(self._on_shapes)
            if shapes is not None:
                shapes.events[name].connect(self._on_shapes)
        self._followed = shapes

    def _on_shapes(self, event: Any) -> None:
        if event.type != "data" or event.action in ("added", "removed", "changed"):
            self.changed.emit()
