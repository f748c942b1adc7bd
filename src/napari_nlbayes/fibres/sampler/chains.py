"""Running the chains of one frame side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from napari_nlbayes.core.jobs import Job, Progress, as_job
from napari_nlbayes.core.threads import in_parallel
from napari_nlbayes.fibres.settings import SamplerSettings

# Updates of a core between two yields: about a twentieth of a second.
_UPDATES_PER_YIELD = 1_200_000


class Chain(Protocol):
    def advance(self, numbers: range) -> None: ...


@dataclass(frozen=True)
class Schedule:
    """How one frame is sampled. Each chain of each frame has its own random stream."""

    settings: SamplerSettings
    frame: int = 0

    def streams(self) -> list[np.random.Generator]:
        # The quickest of NumPy's generators.
        source = np.random.SFC64((self.settings.seed, self.frame))
        return np.random.Generator(source).spawn(self.settings.chains)

    def run(self, chains: Sequence[Chain], updates_per_sweep: int) -> Job[None]:
        def advance(numbers: range) -> None:
            in_parallel(lambda chain: chain.advance(numbers), chains)

        sweeps = self.settings.length
        stride = int(np.clip(_UPDATES_PER_YIELD // max(updates_per_sweep, 1), 1, 500))
        # The first sweep may have to compile, which must not hold up a cancel.
        yield from as_job(lambda: advance(range(1)), "Preparing")
        for done in range(1, sweeps, stride):
            yield Progress("Sampling", done / sweeps)
            advance(range(done, min(done + stride, sweeps)))
