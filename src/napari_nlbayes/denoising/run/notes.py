"""What the user should know of a run, beside its verdict."""

from collections.abc import Iterator

from napari_nlbayes.denoising.inference.report import PATTERN, STRONG_PATTERN, Report
from napari_nlbayes.denoising.run.plan import Plan

_NOTABLE_CLIPPING, _NOTABLE_PATTERN = 0.01, 0.02


def notes_on(plan: Plan, report: Report) -> list[str]:
    return [*_on_the_channels(plan), *_on_the_motion(plan), *_on_the_planes(plan, report)]


def _on_the_channels(plan: Plan) -> Iterator[str]:
    channels, settings = [own for own in plan.image.noise if own], plan.settings
    if blank := len(plan.image.noise) - len(channels):
        yield f"Channels with no noise to measure were left as they are: {blank} in all."
    clipped = max((own.survey.model.clipped_low for own in channels if own.survey), default=0)
    if clipped >= _NOTABLE_CLIPPING:
        yield (
            f"{clipped:.0%} of the pixels are clipped at the lowest value, "
            "so the means of dim regions are too high, unless those pixels caught no photon."
        )
    if rows := next(filter(None, (own.overall.rows for own in channels)), None):
        fate = "put in line"
        if not settings.align_rows:
            fate = "denoised in line and left where they were; an option puts them in line"
        yield (
            f"Alternate lines lie {abs(rows.pixels):.2g} pixels aside, as in a bidirectional scan. "
            f"They were {fate}."
        )
    elif settings.align_rows:
        yield "No offset between alternate lines was found, so they were left where they were."
    if any(own.overall.is_mosaic for own in channels):
        yield (
            "Alternate pixels differ in sensitivity, as in a colour camera's raw mosaic. "
            "Its four sites were denoised apart."
        )
    if not settings.remove_stripes and any(any(own.overall.stripes) for own in channels):
        yield (
            "Whole rows or columns have offsets of their own, which add to standard errors. "
            "Unless they are signal, use the option to remove stripes."
        )


def _on_the_motion(plan: Plan) -> Iterator[str]:
    if not (plan.motion and plan.settings.stabilise):
        return
    if (path := plan.motion.path()) is not None and not path.any():
        yield "No motion could be measured, so the frames were left where they were."
        return
    is_depth = plan.motion.series.axis == "Z"
    lined_up = "The slices were taken for frames, and lined up. " if is_depth else ""
    yield f"{lined_up}What a stabilised frame did not show is NaN, or 0 in whole numbers."


def _on_the_planes(plan: Plan, report: Report) -> Iterator[str]:
    if report.missing:
        yield (
            "NaN or infinite pixels, masked ones and fills were left as they are: "
            f"{report.missing} in all."
        )
    if report.defects:
        fate = "kept" if plan.settings.keep_defects else "filled in"
        yield f"Hot pixels, dead pixels and cosmic rays were {fate}: {report.defects} in all."
    strongest = max((sign.size for sign in report.worst(PATTERN)), default=0)
    # A stronger pattern is reported by the verdict.
    if _NOTABLE_PATTERN < strongest <= STRONG_PATTERN:
        yield "The image has a fine, regular pattern, which was kept."
