"""The stages of the bundled prior's training."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One run of the learning rate, up and then down to zero.

    Attributes
    ----------
    side, planes, stacks
        The size of a crop, and how many single planes and stacks each step takes.
    picture_share, real_share
        How often a scene is cut from a real picture, and how often an example is a real pair.
    smooth_share
        How often a single plane is a smooth field with no edges and no background.
    emphasis
        The weight that spots have in the loss, over the usual 1: in single planes, and in stacks.
    change_emphasis
        That of regions which change in a film, as a multiple of the spots'.
    coverage
        The share of errors that the 95% intervals are fitted to hold, before any emphasis.
        Without it, they are fitted by their likelihood, which lets rare misses widen them all.
    uses_widefield
        Whether FMD's widefield frames are among the real pairs. They have more noise at low
        frequencies than a blind fit can find.
    miss_emphasis
        If given, only the error bars are trained. An interval that misses then costs this much
        more on edges, on spots, where there is hardly a photon, and on smooth fields.
    """

    steps: int
    rate_scale: float
    side: int
    planes: int
    stacks: int
    picture_share: float = 0.55
    real_share: float = 0.17
    smooth_share: float = 0
    emphasis: tuple[float, float] = (1.5, 3)
    change_emphasis: float = 1
    coverage: float | None = None
    uses_widefield: bool = False
    miss_emphasis: tuple[float, float, float, float] | None = None


# The first stage sees no specimens. Its prior removes their noise, and FMD's, for the others.
STAGES = [
    Stage(
        steps=2000, rate_scale=1, side=64, planes=9, stacks=5, picture_share=0.25, emphasis=(3, 3)
    ),
    Stage(steps=18_000, rate_scale=0.6, side=80, planes=8, stacks=4),
    Stage(
        steps=7500,
        rate_scale=0.25,
        side=96,
        planes=8,
        stacks=3,
        real_share=0.22,
        emphasis=(0.8, 2.5),
        change_emphasis=3,
        coverage=0.925,
        uses_widefield=True,
    ),
    Stage(
        steps=300,
        rate_scale=1,
        side=96,
        planes=8,
        stacks=3,
        smooth_share=0.3,
        coverage=0.77,
        miss_emphasis=(3.6, 165, 3.3, 4.5),
    ),
]
