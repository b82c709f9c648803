"""How well two maps of one lesion agree."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from habitome.arrays import Array


class Agreement(NamedTuple):
    """A lesion's `dice` with its retest, for these habitats and any that they are compared with."""

    dice: tuple[float, ...]
    structureless: float


def mean_dice(first: Array, second: Array, *, match: bool = False) -> float:
    """The mean Dice of the habitats in either map of a lesion.

    `match` first pairs them for the most overlap.

    >>> round(mean_dice(np.array([1, 1, 2, 2]), np.array([2, 2, 2, 1]), match=True), 3)
    0.733
    """
    inside, count = first > 0, int(max(first.max(), second.max()))
    overlap = overlap_table(first[inside], second[inside], count, count)
    if match:
        overlap = overlap[:, linear_sum_assignment(overlap, maximize=True)[1]]
    sizes = overlap.sum(axis=0) + overlap.sum(axis=1)
    return float(np.mean(2 * overlap.diagonal()[sizes > 0] / sizes[sizes > 0]))


def overlap_table(first: Array, second: Array, rows: int, columns: int) -> Array:
    """How many voxels have each pair of labels, which count from 1."""
    codes = (first.astype(int) - 1) * columns + second - 1
    return np.bincount(codes, minlength=rows * columns).reshape(rows, columns)
