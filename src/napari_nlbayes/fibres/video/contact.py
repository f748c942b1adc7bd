"""Telling the frames in which the probe does not touch the tissue.

The cores then show only their own glow. Brightness is no guide, as exports are scaled frame by
frame. So each frame's detail is compared with the video's, by the two figures of its `View`. Each
covers a case that the other misses: a glow that is uneven across the bundle has structure but no
clarity, and the smooth noise of an export has clarity but no structure.
"""

import numpy as np
from numpy.typing import NDArray

# A frame is out of contact if it has under this share of the video's figure, and also under this
# figure, which tissue hardly ever has. So a video that shows no tissue at all keeps its frames.
_STRUCTURE, _CLARITY = (0.2, 5.0), (0.5, 0.4)
# The video's figure is this quantile of its frames', so that a tenth in contact is enough.
_TYPICAL = 0.95


def in_contact(
    structures: NDArray[np.float64], clarities: NDArray[np.float64]
) -> NDArray[np.bool_]:
    structure, clarity = np.quantile([structures, clarities], _TYPICAL, axis=1, method="higher")
    has_structure = structures >= min(_STRUCTURE[0] * structure, _STRUCTURE[1])
    # In a video that is noisy throughout, the clarity varies too much by chance.
    is_clear = (clarities >= min(_CLARITY[0] * clarity, _CLARITY[1])) | (clarity < _CLARITY[1])
    return np.asarray(has_structure & is_clear)
