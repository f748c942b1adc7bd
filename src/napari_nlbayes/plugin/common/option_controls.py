"""Controls that are made from declared options, and show only where they apply."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Generic, TypeVar

from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, ComboBox, FileEdit, FloatSpinBox, LineEdit

from napari_nlbayes.core.options import Option, Settings, Values
from napari_nlbayes.plugin.common.controls import keep_narrow

S = TypeVar("S", bound=Settings)

_LARGEST = 10**9


class OptionControls(Generic[S]):
    """A control for each option of a settings class, but for those that a widget sets itself.

    `facts` returns what else decides whether an option applies, such as the image's axes. Call
    `refresh` once the controls have their places, and whenever those facts change.
    """

    def __init__(
        self, settings: type[S], without: Collection[str] = (), facts: Callable[[], Values] = dict
    ) -> None:
        self._settings, self._facts, self._taken = settings, facts, set[str]()
        self._options = {n: own for n, own in settings.options().items() if n not in without}
        self._controls = {name: _control(own) for name, own in self._options.items()}
        self.connect(self.refresh)

    def __getitem__(self, name: str) -> Any:
        return self._controls[name]

    @property
    def all(self) -> list[Any]:
        return list(self._controls.values())

    def take(self, *names: str) -> list[Any]:
        """Return these controls, to be placed apart from the `rest`."""
        self._taken.update(names)
        return [self._controls[name] for name in names]

    def rest(self) -> list[Any]:
        return [control for name, control in self._controls.items() if name not in self._taken]

    def connect(self, on_change: Callable[[], object]) -> None:
        for control in self.all:
            control.changed.connect(on_change)

    def refresh(self) -> None:
        applying = self.values()
        for name, control in self._controls.items():
            # With no parent, it would show as a window of its own.
            if control.native.parent() is not None:
                control.visible = name in applying

    def values(self) -> dict[str, Any]:
        """Return the values of the options that apply. A hidden control has no effect."""
        shown = {name: _value(own, self._controls[name]) for name, own in self._options.items()}
        defaults = {name: own.default for name, own in self._settings.options().items()}
        known = {**defaults, **shown, **self._facts()}
        return {name: value for name, value in shown.items() if self._options[name].applies(known)}

    def settings(self, **others: Any) -> S:
        return self._settings.of(**self.values() | others)


def _control(option: Option) -> Any:
    described: dict[str, Any] = {"label": option.label, "tooltip": option.help}
    if option.kind is bool:
        return CheckBox(text=option.label, value=bool(option.default), tooltip=option.help)
    if option.choices:
        unset = [(option.unset, None)] if option.default is None else []
        choices = [*unset, *((label, value) for value, label in option.choices.items())]
        keep_narrow(box := ComboBox(choices=choices, **described))
        box.value = option.default
        return box
    if option.kind is Path:
        modes = FileDialogMode.EXISTING_FILE, FileDialogMode.EXISTING_DIRECTORY
        return FileEdit(mode=modes[option.is_folder], **described)
    if option.kind is str:
        field = LineEdit(value=option.default or "", **described)
        field.native.setPlaceholderText(option.unset)
        return field
    return _spin_box(option, described)


def _spin_box(option: Option, described: dict[str, Any]) -> Any:
    """If the option can be None, the step below its least value stands for that."""
    low, high = option.limits or (-_LARGEST, _LARGEST)
    low -= option.step if option.default is None else 0
    value = low if option.default is None else option.default
    # magicgui's box for whole numbers can show neither a unit nor a word for None.
    box = FloatSpinBox(value=value, min=low, max=min(high, _LARGEST), step=option.step, **described)
    box.native.setDecimals(0 if option.kind is int else 4 if option.step < 0.01 else 2)
    box.native.setSuffix(option.unit and f" {option.unit}")
    box.native.setSpecialValueText(option.unset if option.default is None else "")
    # The widest number that it could hold would otherwise widen the dock.
    box.native.setMinimumWidth(100)
    return box


def _value(option: Option, control: Any) -> Any:
    if isinstance(control, FileEdit):
        return control.line_edit.value.strip() or option.default
    if isinstance(control, LineEdit):
        return control.value.strip() or option.default
    if isinstance(control, FloatSpinBox):
        is_unset = option.default is None and control.value == control.min
        return None if is_unset else option.kind(control.value)
    return control.value
