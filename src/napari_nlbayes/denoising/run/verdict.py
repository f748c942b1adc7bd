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

MAX_STRUCTURE, MAX_EXCESS_NOISE, MAX_EXCESS_MODEL = 0.01, 1.2, 2.0

_BLIND_ERROR = 1.35
_MAX_SATURATION = 0.01
_MAX_DEFECT_SHARE, _MAX_SMEARED_SHARE = 0.05, 0.002
_NOTABLE_CORRELATION = 0.3
_APART = "If the planes were recorded with different settings, denoise them apart."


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
    excess_noise, excess_model = report.excess_noise, report.excess_model
    if is_noise_known and survey and survey.is_complete:
        # A bright image may have no plain window, yet a blind fit finds its noise.
        blind, given = (
            own.whitened().variance(survey.level).mean() for own in (survey.model, model)
        )
        excess_noise = max(excess_noise, blind / given / _BLIND_ERROR)
        excess_model = max(excess_model, given / blind / _BLIND_ERROR)
    if survey and survey.is_processed and not is_noise_known:
        return Judgement(
            PROCESSED,
            "This image looks already processed or deconvolved: its finest detail is not a "
            "detector's noise. Denoise the raw data. If this is raw, enter the detector's noise.",
        )
    if survey and not survey.is_complete and not is_noise_known:
        return Judgement(
            UNMODELLED,
            "The noise cannot be measured in the bright parts, which are all fine detail, so "
            "little was removed from them. Enter or calibrate the detector's noise.",
        )
    if survey and survey.rests_on_spikes:
        return Judgement(
            UNMODELLED,
            "Lone bright pixels hold all the light, and may be photons or hot pixels. "
            "Enter or calibrate the detector's noise.",
        )
    if survey and survey.lacks_gain_map:
        return Judgement(
            UNMODELLED,
            "The image does not have the pattern of the calibration's gain map, so correcting for "
            "it adds one. The camera may correct the gain itself; use a calibration without it.",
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
    if excess_model > MAX_EXCESS_MODEL:
        return Judgement(
            STRUCTURE_REMOVED,
            f"Faint structure was removed, as a plane has only {1 / excess_model:.0%} of "
            f"the model's noise variance. {remedy or _APART}",
        )
    if report.defect_share > _MAX_SMEARED_SHARE and min(model.correlation) > 0:
        return Judgement(
            NOISE_LEFT,
            "Interpolation has smeared this image's hot pixels, so the fainter ones pass for "
            "spots. Denoise before you register or rotate.",
        )
    if excess_noise > MAX_EXCESS_NOISE:
        return Judgement(
            NOISE_LEFT,
            "Some noise was left in, as a plane has more than the model allows. "
            + (remedy or _APART),
        )
    fine = "Fine: what was removed looks like noise."
    if max(model.correlation) >= _NOTABLE_CORRELATION:
        fine += " It is correlated between pixels, as after interpolation or smoothing."
    return Judgement(FINE, fine)
