"""The priors trained since napari started, shared by the widgets."""

from typing import TYPE_CHECKING

from qtpy.QtCore import QObject, Signal

if TYPE_CHECKING:
    from napari_nlbayes.denoising.prior import Prior

FILE_NAME = "prior.safetensors"


class Shelf(QObject):
    """Trained priors by name. They outlast the dock that made them."""

    # Qt's own signal, because it forgets a widget once that has been deleted.
    added = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.priors: dict[str, Prior] = {}

    def add(self, prior: "Prior") -> str:
        first, *others = (image["name"] for image in prior.provenance["images"])
        name = f"Prior {len(self.priors) + 1}: {first}" + (f" +{len(others)}" if others else "")
        self.priors[name] = prior
        self.added.emit(name)
        return name


SHELF = Shelf()
