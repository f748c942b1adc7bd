"""Judging a channel's result by the noise in its input and by what was removed from every plane."""

from dataclasses import dataclass

from napari_nlbayes.denoising.inference.report import Report
from napari_nlbayes.denoising.noise.channels import ChannelNoise

# From the best news to the worst.
FINE, NOISE_LEFT, STRUCTURE_REMOVED, SATURATED, UNMODELLED, PROCESSED = VERDICTS = (
    "fine",
    "noise left",
    "structure removed",
    "saturated",
    "unmodelled",
    "processed",
)

MAX_STRUCTURE, MAX_EXCESS_NOISE = 0.01, 1.25

# Most raw images are near 1. Sharp, bright ones on a clipped background reach 1.6.
_MAX_RAW_STEEPNESS = 1.8
_MAX_SATURATION = 0.01
_MAX_DEFECT_SHARE = 0.03
_NOTABLE_CORRELATION = 0.3


@dataclass(frozen=True)
class Judgement:
    verdict: str
    explanation: str

    @property
    def severity(self) -> int:
        return VERDICTS.index(self.verdict)


def judge(noise: ChannelNoise, report: Report, is_noise_known: bool) -> Judgement:
    """Give the worst verdict that applies."""
    model, survey = noise.overall.model, noise.survey
    remedy = "Check the noise that you entered." if is_noise_known else ""
    if survey and survey.steepness > _MAX_RAW_STEEPNESS:
        return Judgement(
            PROCESSED,
            "This image looks already processed or deconvolved: its noise is not a detector's. "
            "Denoise the raw data instead.",
        )
    if survey and not survey.is_complete and not is_noise_known:
        return Judgement(
            UNMODELLED,
            "The noise cannot be measured in the bright parts, which are all fine detail, so "
            "little was removed from them. Enter or calibrate the detector's noise.",
        )
    if report.defect_share > _MAX_DEFECT_SHARE:
        return Judgement(
            UNMODELLED,
            f"The noise cannot be modelled: {report.defect_share:.0%} of a plane's pixels are "
            "spikes, and were taken for defects. "
            + (remedy or "Enter or calibrate the detector's noise."),
        )
    if survey and (saturated := survey.model.clipped_high) >= _MAX_SATURATION:
        return Judgement(
            SATURATED,
            f"{saturated:.0%} of the pixels are saturated. Their brightness cannot be recovered, "
            "so do not measure there.",
        )
    if report.structure >= MAX_STRUCTURE:
        return Judgement(
            STRUCTURE_REMOVED,
            f"Structure was removed in {report.structure:.0%} of a plane; the residual shows "
            "where. " + (remedy or "Train a prior on this data."),
        )
    if report.excess_noise > MAX_EXCESS_NOISE:
        return Judgement(
            NOISE_LEFT,
            "Some noise was left in, as a plane has more than the model allows. "
            + (
                remedy or "If the planes were recorded with different settings, denoise them apart."
            ),
        )
    fine = "Fine: what was removed looks like noise."
    if max(model.correlation) >= _NOTABLE_CORRELATION:
        fine += " It is correlated between pixels, as after interpolation or smoothing."
    return Judgement(FINE, fine)
