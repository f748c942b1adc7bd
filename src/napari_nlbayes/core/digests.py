"""One digest for whatever decides a result, so that only the same work counts as done."""

import hashlib
import json
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from napari_nlbayes import __version__
from napari_nlbayes.core.options import Settings


def digest(*parts: object) -> str:
    """Digest the package's version with JSON values, settings, arrays and dataclasses.

    An object that has a `checksum` is known by that.
    """
    return hashlib.sha256(json.dumps([__version__, parts], default=_plain).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.identity()
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if hasattr(value, "checksum") or not is_dataclass(value):
        return value.checksum
    return repr(value)
