"""How well two maps of one lesion agree."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from habitome.arrays import Array


def mean_dice(first: Array, second: Array, *, match: bool = False, voxels: Array | None = None) -> float:
    """The mean Dice of the habitats in either map. `match` first pairs their labels for the most overlap.

    Both maps cover the same lesion. `voxels` gives each entry's size, where entries are not single voxels.

    >>> round(mean_dice(np.array([1, 1, 2, 2]), np.array([2, 2, 2, 1]), match=True), 3)
    0.733
    """
    inside, count = first > 0, int(max(first.max(), second.max()))
    codes = (first[inside].astype(int) - 1) * count + second[inside] - 1
    overlap = np.bincount(codes, None if voxels is None else voxels[inside], count**2).reshape(count, count)
    if match:
        overlap = overlap[:, linear_sum_assignment(overlap, maximize=True)[1]]
    sizes = overlap.sum(axis=0) + overlap.sum(axis=1)
    return float(np.mean(2 * overlap.diagonal()[sizes > 0] / sizes[sizes > 0]))
