"""The priors trained since napari started, shared by the widgets, and saving them."""

from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import QObject, Signal
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_nlbayes.errors import explain

if TYPE_CHECKING:
    from napari_nlbayes.denoising.prior import Prior

_SUFFIX = "safetensors"
FILE_FILTER = f"Priors (*.{_SUFFIX});;All files (*)"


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


def ask_and_save(parent: QWidget, prior: "Prior") -> str | None:
    """Ask where to save a prior. Return what to tell the user, unless they backed out."""
    dialog = QFileDialog(parent, "Save prior", filter=FILE_FILTER)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    # With a default suffix, the dialog asks about replacing the file that is really written.
    dialog.setDefaultSuffix(_SUFFIX)
    dialog.selectFile(f"prior.{_SUFFIX}")
    if not dialog.exec():
        return None
    path = Path(dialog.selectedFiles()[0])
    try:
        prior.save(path)
    except (ValueError, OSError) as error:
        return explain(error)
    return f"Saved {path.name}."
