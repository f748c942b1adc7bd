"""What the user chose in a widget, for when its dock is opened again."""

from typing import Any
from weakref import WeakKeyDictionary

from napari.components import LayerList, ViewerModel

from napari_nlbayes.plugin.denoise.priors import PRIORS, PriorPicker

_KEPT: WeakKeyDictionary[LayerList, dict[str, tuple[int, list[Any]]]] = WeakKeyDictionary()


class Choices:
    """Restores the fields when it is made. A prior that has arrived since then stays selected."""

    def __init__(self, viewer: ViewerModel, name: str, prior: PriorPicker, *fields: Any) -> None:
        self._kept, self._name = _KEPT.setdefault(viewer.layers, {}), name
        self._fields = [prior, prior.file, *fields]
        arrivals, values = self._kept.get(name, (0, []))
        skipped = 0 if arrivals == PRIORS.arrivals else 2
        for field, value in list(zip(self._fields, values, strict=False))[skipped:]:
            if field.value != value:
                field.value = value

    def keep(self) -> None:
        self._kept[self._name] = PRIORS.arrivals, [field.value for field in self._fields]
