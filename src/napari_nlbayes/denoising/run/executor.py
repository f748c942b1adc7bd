"""Working through a plan's planes in order."""

from collections.abc import Callable, Sequence
from contextlib import closing

from napari_nlbayes.denoising.inference.plane import DenoisedPlane
from napari_nlbayes.denoising.run.plan import Plan
from napari_nlbayes.jobs import Job, Progress, part_of
from napari_nlbayes.stack import PlaneIndex

Receiver = Callable[[PlaneIndex, DenoisedPlane], None]
# Takes the planes and how many of them are already done; returns notes for the user.
Runner = Callable[[Plan, Sequence[PlaneIndex], int, Receiver], Job[list[str]]]


def run_here(
    plan: Plan, planes: Sequence[PlaneIndex], done: int, receive: Receiver
) -> Job[list[str]]:
    remarks = Remarks()
    with closing(plan.denoiser()) as denoiser:
        for number, index in enumerate(planes[done:], done):
            yield Progress("Denoising", number / len(planes))
            span = number / len(planes), (number + 1) / len(planes)
            plane = yield from part_of(plan.task(index).job(denoiser), "Denoising", *span)
            receive(index, remarks.noting(plane))
    return remarks.notes()


class Remarks:
    """What the planes report, gathered for the user."""

    def __init__(self) -> None:
        self._missing = 0
        self._notes: dict[str, None] = {}

    def noting(self, plane: DenoisedPlane) -> DenoisedPlane:
        self._missing += plane.missing
        self._notes |= dict.fromkeys(plane.notes)
        return plane

    def notes(self) -> list[str]:
        missing = f"NaN or infinite pixels were left as they are: {self._missing} in all."
        return [missing] * bool(self._missing) + list(self._notes)
