"""Medians over lesions, and how far they would move in another sample of patients."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from habitome.arrays import Floats

RESAMPLES = 1000
_CELLS_AT_ONCE = 10_000_000


def medians(values: Floats) -> Floats:
    """The median along the first axis, leaving out NaN; NaN where nothing is left."""
    ordered, count = np.sort(values, axis=0), np.isfinite(values).sum(axis=0, keepdims=True)
    return np.asarray(
        np.take_along_axis(ordered, np.concatenate([(count - 1) // 2, count // 2]), 0).mean(axis=0)
    )


def bootstrap_medians(values: Floats, subjects: Sequence[str], seed: int) -> Floats:
    """95% percentile limits, (2, ...), of `medians`. A patient is drawn with all their lesions.

    NaN where fewer than two patients have a value.
    """
    names, patient = np.unique(subjects, return_inverse=True)
    draws = np.random.default_rng(seed).multinomial(
        len(names), np.full(len(names), 1 / len(names)), RESAMPLES
    )
    weights = np.ascontiguousarray(draws.T[patient], dtype=np.int32)
    columns = values.reshape(len(values), -1).T
    present = np.isfinite(columns)
    first = np.where(present, patient, len(names)).min(axis=1)
    last = np.where(present, patient, -1).max(axis=1)
    usable = np.flatnonzero(first < last)
    limits = np.full((2, len(columns)), np.nan)
    step = max(1, _CELLS_AT_ONCE // weights.size)
    for start in range(0, len(usable), step):
        chosen = usable[start : start + step]
        limits[:, chosen] = _percentile_limits(_weighted_medians(columns[chosen], weights))
    return limits.reshape(2, *values.shape[1:])


def _weighted_medians(columns: Floats, weights: NDArray[np.int32]) -> Floats:
    """(columns, resamples).

    A resample only counts each lesion more or less often, so one sort serves them all.
    """
    order = np.argsort(columns, axis=1)
    ordered = np.take_along_axis(columns, order, 1)
    reached = weights[order.T]
    reached[np.isnan(ordered.T)] = 0
    # Several times quicker than cumsum along the first axis.
    for before, lesion in pairwise(reached):
        lesion += before
    total = reached[-1]
    middles = [
        (reached[:-1] <= rank).sum(axis=0, dtype=np.int32)
        for rank in ((total - 1) // 2, total // 2)
    ]
    return np.where(
        total > 0,
        np.mean([np.take_along_axis(ordered, middle, 1) for middle in middles], axis=0),
        np.nan,
    )


def _percentile_limits(resampled: Floats) -> Floats:
    last = np.isfinite(resampled).sum(axis=1, keepdims=True) - 1
    ranks = np.rint(last * np.array([0.025, 0.975])).astype(int)
    return np.take_along_axis(np.sort(resampled, axis=1), ranks, 1).T
