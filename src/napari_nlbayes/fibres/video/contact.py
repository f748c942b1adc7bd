"""Telling the frames in which the probe does not touch the tissue.

The cores then show only their own even glow. Brightness is no guide, as exports are scaled frame
by frame, so the test is of the tissue's detail against the noise.
"""

import numpy as np
from numpy.typing import NDArray

# A frame is out of contact if its ratio of detail to noise is under this share of the video's.
# The video's is this quantile of its frames', so a tenth of them in contact is enough.
_MIN_SHARE, _TYPICAL = 0.1, 0.95


def in_contact(
    clarities: NDArray[np.float64], shows_tissue: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Take each frame's figures from its `View`. If none shows tissue, none is told apart."""
    ratios = clarities / (1 - clarities).clip(1e-6)
    typical = np.quantile(ratios * shows_tissue, _TYPICAL, method="higher")
    # A ratio under 1 is too uncertain to judge other frames by.
    is_in_contact: NDArray[np.bool_] = (ratios >= _MIN_SHARE * typical) | (typical < 1)
    return is_in_contact
