"""The methods that can be trained, by name. Nothing here needs torch."""

from dataclasses import dataclass, replace

from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.priors.model import (
    AnyArchitecture,
    Architecture,
    NoNetwork,
    PaperArchitecture,
)
from napari_nlbayes.errors import InputError

DEFAULT = "compact"


@dataclass(frozen=True)
class Preset:
    label: str
    geometry: Geometry
    architecture: AnyArchitecture


_PAPER = Geometry(
    ring=7, neighbours=8, search_radius=20, adjacent_planes=0, group=0, surroundings=False
)
# Chosen on fmd/train. The wider the search, the more the neighbours share the patch's noise.
_CLASSICAL = replace(_PAPER, ring=3, neighbours=128, search_radius=8)

PRESETS = {
    DEFAULT: Preset("Compact (recommended)", Geometry(), Architecture()),
    "nlbnn-p": Preset("Paper: NLBNN-P", _PAPER, PaperArchitecture()),
    "nlbnn-s": Preset("Paper: NLBNN-S, pixel-wise", replace(_PAPER, patch=1), PaperArchitecture()),
    "nlbnn-local": Preset("Paper: local", replace(_PAPER, neighbours=0), PaperArchitecture()),
    "nl-bayes": Preset("Classical NL-Bayes", _CLASSICAL, NoNetwork()),
}


def preset_named(name: str) -> Preset:
    try:
        return PRESETS[name.strip().lower()]
    except KeyError:
        raise InputError(
            f"There is no preset {name!r}; choose from {', '.join(PRESETS)}."
        ) from None
