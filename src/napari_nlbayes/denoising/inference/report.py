"""What happened while planes were denoised. It is all that a record cannot know beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Report:
    """Reports add up to the same in any order.

    Attributes
    ----------
    planes, non_local_planes
        How many were denoised and checked, and how many of those took the non-local pass.
    missing, defects
        Numbers of pixels.
    structure, excess_noise, excess_model, defect_share
        The worst plane's `Evidence`, and the largest share of a plane that was defects.
    devices, precisions
        What did the work in the end, and in which number type.
    incidents
        What went wrong on the way, in plain sentences.
    """

    planes: int = 0
    non_local_planes: int = 0
    missing: int = 0
    defects: int = 0
    structure: float = 0.0
    excess_noise: float = 0.0
    excess_model: float = 0.0
    defect_share: float = 0.0
    devices: Sequence[str] = ()
    precisions: Sequence[str] = ()
    incidents: Sequence[str] = ()

    def __add__(self, other: "Report") -> "Report":
        return Report(
            planes=self.planes + other.planes,
            non_local_planes=self.non_local_planes + other.non_local_planes,
            missing=self.missing + other.missing,
            defects=self.defects + other.defects,
            structure=max(self.structure, other.structure),
            excess_noise=max(self.excess_noise, other.excess_noise),
            excess_model=max(self.excess_model, other.excess_model),
            defect_share=max(self.defect_share, other.defect_share),
            devices=sorted({*self.devices, *other.devices}),
            precisions=sorted({*self.precisions, *other.precisions}),
            incidents=sorted({*self.incidents, *other.incidents}),
        )
