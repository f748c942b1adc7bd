"""The Measure widget."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from magicgui.widgets import PushButton
from napari.components import ViewerModel
from napari.layers import Points

from napari_nlbayes.core.jobs import Job
from napari_nlbayes.denoising.regions.settings import PUBLISH
from napari_nlbayes.errors import InputError
from napari_nlbayes.io.tables import write_table
from napari_nlbayes.plugin.common.controls import (
    BUSY,
    Advanced,
    AxesField,
    block,
    button_row,
    form,
    plain_label,
)
from napari_nlbayes.plugin.common.copy_button import copy_text
from napari_nlbayes.plugin.common.dialogs import ask_and_save
from napari_nlbayes.plugin.common.job_widget import JobWidget
from napari_nlbayes.plugin.common.memory import Choices
from napari_nlbayes.plugin.common.worker import one_shot
from napari_nlbayes.plugin.compare.panel import ComparePanel
from napari_nlbayes.plugin.compare.views import end_side_by_side
from napari_nlbayes.plugin.layers.stacks import guess_layer_axes
from napari_nlbayes.plugin.measure import jobs
from napari_nlbayes.plugin.measure.images import ResultPicker, chosen_images
from napari_nlbayes.plugin.measure.marks import marks_of, put_over
from napari_nlbayes.plugin.measure.options import NONE, RegionOptions
from napari_nlbayes.plugin.measure.results import ResultView
from napari_nlbayes.plugin.measure.selecting import select_region
from napari_nlbayes.plugin.measure.watching import Watch
from napari_nlbayes.runs.copy_as.methods import DenoisedImage, measuring_methods

if TYPE_CHECKING:
    from napari_nlbayes.denoising.regions.table import Measurement

_NO_REGIONS = "Add a Points, Shapes or Labels layer with the buttons above the layer list."
_OPENED_MASK = "If a mask opened as an image, right-click it there and choose Convert to Labels."


class MeasureWidget(JobWidget):
    """Tick results and pick regions; get one table, and a plot of its traces."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.layers, self.axes = ResultPicker(self.viewer), AxesField(guess_layer_axes)
        self.fields, self.hint = RegionOptions(self.viewer), plain_label()
        self.hint.setText(f"{_NO_REGIONS} {_OPENED_MASK}")
        self._advanced = form(self.axes, *self.fields.controls.rest())
        self.options = Advanced(self._advanced.native)
        self.run_button = PushButton(
            text="Measure", tooltip="Each region's intensity in every channel and time point."
        )
        self.results, self.compare = ResultView(), ComparePanel(self.viewer, self.panel)
        self.save_button = PushButton(text="Save table…", tooltip="All its columns, as a CSV file.")
        self.methods_button = PushButton(
            text="Copy methods", tooltip="A paragraph on the denoising and the measurement."
        )
        self.lay_out(self.layers, self.axes.summary, self.hint, self.fields.form, self.options)
        self.lay_out(self.run_button, self.panel, button_row(self.save_button, self.methods_button))
        self.lay_out(self.results, self.compare)
        self.choices.append(Choices(self.viewer, "Measure", *self.fields.lasting))

        self._watch: Watch | None = None
        # Once the dock has made room for them.
        self._reveal = one_shot(self, 50, lambda: self.ensureWidgetVisible(self.results, 0, 0))
        self._images: list[jobs.MarkedImage] = []
        self._moved: list[str] = []
        self.layers.changed.connect(self._forget)
        for fields in (self.fields.form, self._advanced):
            fields.changed.connect(self._forget)
        self.run_button.changed.connect(
            lambda: self.panel.start(self._make_job, self.results.show_measurement)
        )
        self.results.changed.connect(self._summarise)
        self.results.refused.connect(self.panel.say)
        self.results.row_clicked.connect(self._select)
        self.save_button.changed.connect(self._save)
        self.methods_button.changed.connect(self._copy_methods)
        self.panel.busy_changed.connect(self._update)
        self.compare.refresh()
        self.refresh_layers()

    @property
    def table(self) -> Any:
        return self.results.measurement and self.results.measurement.table

    def refresh_layers(self) -> None:
        self.fields.refresh_layers()
        if self._watch and self._watch.layers != [*self.layers.value, *self.fields.layers()]:
            self._forget()
        self._update()

    def stop_work(self) -> None:
        super().stop_work()
        self._forget()

    def _update(self) -> None:
        layers, idle = self.layers.value, not self.panel.is_busy
        self.axes.follow(layers[0] if layers else None, has_choice=self.layers.count() > 0)
        self.layers.setVisible(self.layers.count() > 0)
        self.fields.show_for(self.axes.value)
        has_regions = self.fields.regions.value is not None
        self.hint.setVisible(bool(layers) and not has_regions)
        for part in (self.layers, self.fields.form.native, self.options):
            part.setEnabled(idle)
        lacking = self.axes.summary.text() if not layers else "" if has_regions else _NO_REGIONS
        block(self.run_button, lacking if idle else BUSY)
        has_rows = self.table is not None and not self.table.empty
        self.save_button.visible = self.methods_button.visible = has_rows

    def _forget(self, _: Any = None) -> None:
        """A table must not stay beside images, regions or settings that it is not about."""
        if self._watch:
            self.panel.cancel()
            self._watch.close()
            self._watch, self._images = None, []
            self.results.show_measurement(None)
            self.panel.say("Something changed, so press Measure again.")
        self._update()

    def _make_job(self) -> "Job[Measurement]":
        self._forget()
        self._images = []
        layers, marking = self.layers.value, self.fields.layers()
        if len(set(marking)) < len(marking):
            raise InputError("The background needs a layer of its own, or a region's number.")
        chosen, self._moved = chosen_images(self.viewer, layers, self.axes.of_each(layers)), []
        # From the last, so that the regions end up over the first image.
        for layer, own in reversed(list(zip(layers, chosen, strict=True))):
            self._moved += [marks.name for marks in marking if put_over(marks, layer)]
            regions, *background = (
                marks_of(marks, layer, own.image.stack, self.fields.settings().radius)
                for marks in marking
            )
            self._images.insert(0, jobs.MarkedImage(own, regions, next(iter(background), None)))
        self._watch = Watch(self.viewer, [*layers, *marking], self._forget)
        return jobs.measure(self._images, self.fields.settings())

    def _summarise(self) -> None:
        self._update()
        if (measured := self.results.measurement) is None:
            return
        self._reveal.start()
        moved = (
            f"{name} was put over the image, pixel for pixel."
            for name in dict.fromkeys(self._moved)
        )
        advice = [PUBLISH] if measured.table.raw_mean.notna().any() else []
        images = (
            [f"Measured {', '.join(measured.table.image.unique())}."] if len(measured.table) else []
        )
        self.panel.say(
            "\n".join([*measured.warnings, " ".join(images + advice), *measured.notes, *moved])
        )

    def _select(self, row: Any) -> None:
        assert self.results.measurement is not None
        names = [own.chosen.image.stack.name for own in self._images]
        number = names.index(row.image) if row.image in names else 0
        image, axes = self.layers.value[number], self._images[number].chosen.image.stack.axes
        home = self.results.measurement.homes.get(row.region, {})
        end_side_by_side(self.viewer)
        select_region(self.viewer, self.fields.regions.value, image, axes, row, home)

    def _save(self) -> None:
        if message := ask_and_save(self, "regions.csv", lambda path: write_table(path, self.table)):
            self.panel.say(message)

    def _copy_methods(self) -> None:
        if self.table.raw_mean.isna().groupby([self.table.image, self.table.channel]).all().any():
            self.panel.say("The paragraph describes raw means, so open the raw image first.")
            return
        stacks = [own.chosen.image.stack for own in self._images if own.chosen.image.denoised]
        images = [DenoisedImage.of(stack) for stack in stacks]
        settings = replace(self.fields.settings(), baseline=self.results.frames)
        radius = settings.radius if isinstance(self.fields.regions.value, Points) else None
        copy_text(measuring_methods(images, settings, radius, self.fields.background.value != NONE))
        self.panel.say("Methods paragraph copied.")
