"""A trained prior and its file. The format is described in docs/file-formats.md."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from napari_nlbayes.array_file import PRIOR_FORMAT
from napari_nlbayes.denoising.geometry import Geometry
from napari_nlbayes.denoising.network import Architecture, CompactNetwork


@dataclass(frozen=True, eq=False)
class Prior:
    """What clean patches look like, given their context. It serves any bit depth and gain.

    Attributes
    ----------
    provenance
        How it was trained: version, date, images, settings and losses.
    """

    network: CompactNetwork
    geometry: Geometry
    architecture: Architecture
    provenance: Mapping[str, Any]

    @property
    def checksum(self) -> str:
        """The SHA-256 of the weights, which identifies the prior in a result's record."""
        digest = hashlib.sha256()
        for _, weight in sorted(self.network.state_dict().items()):
            digest.update(weight.numpy().astype("<f4").tobytes())
        return digest.hexdigest()

    def summary(self) -> dict[str, Any]:
        """Return all but the weights, as plain JSON types."""
        return {
            "checksum": self.checksum,
            "geometry": asdict(self.geometry),
            "architecture": {**asdict(self.architecture), "widths": list(self.architecture.widths)},
            "provenance": dict(self.provenance),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. A file already there is replaced only by a complete one."""
        weights = self.network.state_dict()
        if not _all_finite(weights):
            raise ValueError("This prior's training diverged, so it was not saved.")
        metadata = {
            "geometry": json.dumps(asdict(self.geometry)),
            "architecture": json.dumps(asdict(self.architecture)),
            "provenance": json.dumps(dict(self.provenance)),
            "checksum": self.checksum,
        }
        PRIOR_FORMAT.write(
            path, {name: weight.numpy() for name, weight in weights.items()}, metadata
        )


def load_prior(path: str | os.PathLike[str]) -> Prior:
    """Read a prior written by `Prior.save`. Nothing in the file is executed.

    Raises
    ------
    ValueError
        If the file is missing, damaged, not a prior, or from a newer version.
    """
    path = Path(path)
    arrays, metadata = PRIOR_FORMAT.read(path)
    weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
    try:
        prior = _assemble(metadata, weights)
    except ValueError as error:
        raise ValueError(f"{path.name} cannot be used: {error}") from error
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path.name} is damaged: its settings do not fit its weights.") from error
    if prior.checksum != metadata.get("checksum") or not _all_finite(weights):
        raise ValueError(f"{path.name} is damaged: its weights have changed since it was saved.")
    return prior


def _assemble(metadata: Mapping[str, str], weights: Mapping[str, Tensor]) -> Prior:
    geometry = Geometry(**json.loads(metadata["geometry"]))
    shape = json.loads(metadata["architecture"])
    architecture = Architecture(**{**shape, "widths": tuple(shape["widths"])})
    network = CompactNetwork(geometry, architecture).requires_grad_(False)
    network.load_state_dict(weights)
    return Prior(network, geometry, architecture, dict(json.loads(metadata["provenance"])))


def _all_finite(weights: Mapping[str, Tensor]) -> bool:
    return all(weight.isfinite().all() for weight in weights.values())
