"""What the samplers' compiled moves read and write. Named tuples pass into numba as they are."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

SMOOTH, OUTLIER, DETAIL = 0, 1, 2

# The rows of `State.hyper` and of the priors, with one column a channel.
NOISE, ROUGHNESS, AMPLITUDE_VARIANCE, AMPLITUDE_MEAN, RATE = range(5)

# The rows of `State.sums`, likewise: the field's energy xᵀDx, the squared errors and their
# number, the amplitudes' number, sum and squared deviations, and the number of outliers.
ENERGY, ERRORS, FITTED, AMPLITUDES, TOTAL, SQUARES, OUTLIERS = range(7)


class Model(NamedTuple):
    """The data and all that stays fixed. Values are (cores, channels), and 0 where missing.

    Attributes
    ----------
    starts, neighbours, weights, degree
        The field's edges as in `CoreGraph`, their weights (edges, channels), and each core's
        sum of them.
    groups
        The bounds of runs of consecutive cores, of which no two are neighbours.
    adjacent
        1 for the edges that the Ising prior counts, else 0.
    smooth_share, detail_mass
        Against the prior odds of an outlier, a core has the density
        ``smooth_share × N(x, σ²) + detail_mass``. As detail, it says nothing about the field.
    stray_share
        The part of `detail_mass` that stands for an outlier unlike the others.
    sign
        1 or −1 if the first channel's amplitudes have that sign only, else 0.
    coupling
        What each outlier among its neighbours adds to a core's log odds.
    priors
        (5, 2, channels): shape and scale of an inverse gamma for each of the three variances,
        mean and variance of the amplitudes' mean, and the two counts of the rate's beta.
    """

    values: _Floats
    observed: NDArray[np.bool_]
    starts: NDArray[np.uint32]
    neighbours: NDArray[np.uint32]
    weights: _Floats
    degree: _Floats
    groups: NDArray[np.uint32]
    adjacent: NDArray[np.uint8]
    smooth_share: _Floats
    detail_mass: _Floats
    stray_share: _Floats
    sign: int
    coupling: float
    priors: _Floats


class State(NamedTuple):
    """One chain's current draw. The rate is the same in every column of `hyper`.

    A move leaves in `sums` all that the hyperparameters need, to save passes over the cores.
    """

    field: _Floats
    labels: NDArray[np.uint8]
    amplitudes: _Floats
    hyper: _Floats
    sums: _Floats
