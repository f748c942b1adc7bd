"""A trained prior and its file. The format is described in docs/file-formats.md."""

import copy
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.denoising.priors.compact.network import CompactNetwork
from napari_nlbayes.denoising.priors.model import (
    AnyArchitecture,
    NoNetwork,
    PaperArchitecture,
    architecture_from,
)
from napari_nlbayes.denoising.priors.paper.classical import ClassicalPrior
from napari_nlbayes.denoising.priors.paper.network import PaperNetwork
from napari_nlbayes.errors import InputError
from napari_nlbayes.storage import PRIOR_FORMAT

_STACK = "stack."
_MOST_NEIGHBOURS_SHOWN = 16

Network = CompactNetwork | PaperNetwork | ClassicalPrior


@dataclass(frozen=True, eq=False)
class Prior:
    """What clean patches look like, given their context. It serves any bit depth and gain.

    Attributes
    ----------
    network, stack_network
        For a plane on its own, and for one with adjacent planes if it was trained for those.
    provenance
        How it was trained: version, date, images, settings and losses.
    """

    network: Network
    geometry: Geometry
    architecture: AnyArchitecture
    provenance: Mapping[str, Any]
    stack_network: CompactNetwork | None = None

    @property
    def is_compact(self) -> bool:
        return isinstance(self.network, CompactNetwork)

    def network_for(self, window: Window) -> CompactNetwork:
        """Return the compact network that suits a window."""
        assert isinstance(self.network, CompactNetwork)
        return self.stack_network if self.stack_network and len(window.lenders) else self.network

    def with_provenance(self, **entries: Any) -> "Prior":
        return replace(self, provenance={**self.provenance, **entries})

    def for_known_noise(self) -> "Prior":
        """Return a prior that takes the noise model as it is given."""
        if not isinstance(self.network, PaperNetwork):
            return self
        network = copy.copy(self.network)
        network.estimates_noise = False
        return replace(self, network=network)

    def as_type(self, dtype: torch.dtype) -> "Prior":
        """Return a prior whose networks compute in this type."""
        if dtype == torch.float32:
            return self
        network, stack_network = copy.deepcopy((self.network, self.stack_network))
        return replace(
            self, network=network.to(dtype), stack_network=stack_network and stack_network.to(dtype)
        )

    @property
    def checksum(self) -> str:
        """The SHA-256 of the weights, which identifies the prior in a result's record."""
        digest = hashlib.sha256()
        for _, weight in sorted(self._weights().items()):
            digest.update(weight.numpy().astype("<f4").tobytes())
        return digest.hexdigest()

    def summary(self) -> dict[str, Any]:
        """Return all but the weights, as plain JSON types."""
        return {
            "checksum": self.checksum,
            "geometry": asdict(self.geometry),
            "architecture": json.loads(json.dumps(asdict(self.architecture))),
            "provenance": dict(self.provenance),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. A file already there is replaced only by a complete one."""
        weights = self._weights()
        if not _all_finite(weights):
            raise InputError("This prior's training diverged, so it was not saved.")
        metadata = {
            "geometry": json.dumps(asdict(self.geometry)),
            "architecture": json.dumps(asdict(self.architecture)),
            "provenance": json.dumps(dict(self.provenance)),
            "checksum": self.checksum,
        }
        PRIOR_FORMAT.write(
            path, {name: weight.numpy() for name, weight in weights.items()}, metadata
        )

    def _weights(self) -> dict[str, Tensor]:
        stacked = self.stack_network.state_dict(prefix=_STACK) if self.stack_network else {}
        return {**self.network.state_dict(), **stacked}


def new_network(geometry: Geometry, architecture: AnyArchitecture, seed: int = 0) -> Network:
    if isinstance(architecture, NoNetwork):
        return ClassicalPrior(geometry)
    if geometry.neighbours > _MOST_NEIGHBOURS_SHOWN:
        raise InputError(f"A network takes at most {_MOST_NEIGHBOURS_SHOWN} neighbours.")
    if isinstance(architecture, PaperArchitecture):
        return PaperNetwork(geometry, architecture, seed)
    return CompactNetwork(geometry, architecture, seed)


@cache
def bundled_prior() -> Prior:
    """Return the prior that comes with the package. docs/bundled-prior.md describes it."""
    return load_prior(Path(__file__).with_name("bundled.safetensors"))


def load_prior(path: str | os.PathLike[str]) -> Prior:
    """Read a prior written by `Prior.save`. Nothing in the file is executed.

    Raises
    ------
    InputError
        If the file is missing, damaged, not a prior, or from a newer version.
    """
    path = Path(path)
    arrays, metadata = PRIOR_FORMAT.read(path)
    weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
    try:
        prior = _assemble(metadata, weights)
    except InputError as error:
        raise InputError(f"{path.name} cannot be used: {error}") from error
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path.name} is damaged: its settings do not fit its weights.") from error
    if prior.checksum != metadata.get("checksum") or not _all_finite(weights):
        raise InputError(f"{path.name} is damaged: its weights have changed since it was saved.")
    return prior


def _assemble(metadata: Mapping[str, str], weights: Mapping[str, Tensor]) -> Prior:
    # Format 1 had neither of these.
    geometry = Geometry(**{"group": 0, "surroundings": False, **json.loads(metadata["geometry"])})
    architecture = architecture_from(dict(json.loads(metadata["architecture"])))
    network = new_network(geometry, architecture).requires_grad_(False)
    network.load_state_dict({k: v for k, v in weights.items() if not k.startswith(_STACK)})
    stack_network = None
    has_second = geometry.adjacent_planes and any(name.startswith(_STACK) for name in weights)
    if has_second and isinstance(network, CompactNetwork):
        stack_network = network.widened(geometry).requires_grad_(False)
        stack_network.load_state_dict(
            {name: weights[_STACK + name] for name in network.state_dict()}
        )
    provenance = dict(json.loads(metadata["provenance"]))
    return Prior(network, geometry, architecture, provenance, stack_network)


def _all_finite(weights: Mapping[str, Tensor]) -> bool:
    return all(weight.isfinite().all() for weight in weights.values())
