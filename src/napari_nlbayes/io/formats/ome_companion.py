"""A .companion.ome file, which describes a set of TIFFs."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from napari_nlbayes.errors import InputError
from napari_nlbayes.io.formats import ome_xml, tiff
from napari_nlbayes.io.scene import Scene


def scenes(path: Path, resources: ExitStack) -> list[Scene]:
    members = ome_xml.members(ome_xml.root_in(path), path)
    if (first := next((own for own in members if own != path and own.is_file()), None)) is None:
        raise InputError("it describes TIFF files that are not beside it")
    found = tiff.scenes(first, resources, companion=path)
    return [replace(own, companions=(first.resolve(), *own.companions)) for own in found]
