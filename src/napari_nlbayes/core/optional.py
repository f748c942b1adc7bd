"""Packages that an installation may lack, each of which only one feature needs."""

from importlib.util import find_spec

from napari_nlbayes.errors import InputError

_ADVICE = {
    "av": "add it with: python -m pip install av",
    "hdf5plugin": "add it with: python -m pip install hdf5plugin",
    "pylibCZIrw": "it is built for Python 3.13 and older, so use that or export to OME-TIFF",
    "startinpy": "it is not built for every system, so choose linear interpolation",
}


def require(package: str, feature: str, kind: type[InputError] = InputError) -> None:
    """Refuse a feature whose package is missing, without importing it."""
    if find_spec(package) is None:
        raise kind(
            f"{feature} needs the package {package}, which is not installed; {_ADVICE[package]}."
        )
