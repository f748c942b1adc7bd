"""What happened while planes were denoised. It is all that a record cannot know beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Reports add up to the same in any order.

    Attributes
    ----------
    missing
        The number of NaN and infinite pixels.
    devices, precisions
        What did the work in the end, and in which number type.
    incidents
        What went wrong on the way, in plain sentences.
    """

    missing: int = 0
    devices: Sequence[str] = ()
    precisions: Sequence[str] = ()
    incidents: Sequence[str] = ()

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.missing + other.missing,
            sorted({*self.devices, *other.devices}),
            sorted({*self.precisions, *other.precisions}),
            sorted({*self.incidents, *other.incidents}),
        )

    def notes(self) -> list[str]:
        missing = f"NaN or infinite pixels were left as they are: {self.missing} in all."
        return [missing, *self.incidents] if self.missing else list(self.incidents)
