"""Habitats for a continuum of uptake.

The patients cannot say where to cut it, but SUV has customary bounds.
"""

import numpy as np

from habitome.arrays import Array
from habitome.habitats.clustering import thinned
from habitome.habitats.tissue_rule import nearest

CUSTOMARY_SUV = 2.5  # bands end here, and at its halves and doubles
_LEAST_SHARE = 0.05
_POINTS, _CANDIDATES, _ROUNDS = 6000, 32, 12


def commonest_bands(uptake: Array, count: int) -> list[float]:
    """The middles of the `count` adjoining bands that hold the most.

    There are none if one would be nearly empty.

    >>> np.round(commonest_bands(np.array([2, 2, 3, 3, 4, 7]), 2), 1).tolist()
    [1.8, 3.5]
    """
    bands = np.floor(np.log2(np.maximum(uptake, 0.01) / CUSTOMARY_SUV)).astype(int)
    shares = np.bincount(bands - bands.min(), minlength=count) / len(bands)
    first = int(np.convolve(shares, np.ones(count), "valid").argmax())
    if shares[first : first + count].min() < _LEAST_SHARE:
        return []
    return [CUSTOMARY_SUV * 2 ** (int(bands.min()) + first + band + 0.5) for band in range(count)]


def worst_described(points: Array, centres: Array) -> Array:
    """One more centre, where it most lowers the fourth powers of the distances. The others stay.

    Squares, as in k-means, would rather cut a common tissue once more than notice a rare one, such
    as fat.
    """
    points = thinned(points, _POINTS)
    squared = ((points - centres[nearest(points, centres)]) ** 2).sum(axis=1)
    cumulative, lengths = np.cumsum(squared**2), (points**2).sum(axis=1)
    trials = points[
        np.searchsorted(cumulative, (np.arange(_CANDIDATES) + 0.5) / _CANDIDATES * cumulative[-1])
    ]

    def squared_to(trials: Array) -> Array:
        distances: Array = lengths - 2 * trials @ points.T + (trials**2).sum(axis=1)[:, None]
        return distances

    for _ in range(_ROUNDS):
        pull = (squared_to(trials) < squared) * squared + 1e-30
        trials = pull @ points / pull.sum(axis=1, keepdims=True)
    gains = np.maximum(squared**2 - squared_to(trials) ** 2, 0).sum(axis=1)
    best: Array = trials[gains.argmax()]
    return best
