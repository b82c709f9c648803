"""Limits for cross-validated measures, which allow for the models having been fitted to the same patients.

A run is one pass of a cross-validation. Arrays have a row for each run and a column for each patient.
"""

import math
from typing import Literal

import numpy as np
from scipy.special import expit, logit, stdtr, stdtrit

from habitome.arrays import Array, Floats
from habitome.stats.intervals import NO_VARIANCE, Estimate, wilson

# A bootstrap sample has fewer distinct patients than the cohort, so its models vary more.
# Compare Cai et al. 2023, "Bootstrapping the cross-validation estimate".
BOOTSTRAP_SHARE = 0.7


class FoldRanks:
    """Each patient's rank among those of the same run and fold, from which pairs are counted without forming them."""

    def __init__(self, events: Array, scores: Floats, folds: Array) -> None:
        order = np.argsort(scores, axis=1)
        by_fold = np.argsort(np.take_along_axis(folds, order, axis=1).astype(np.int8), axis=1, kind="stable")
        order = np.take_along_axis(order, by_fold, axis=1)
        self._order = (order + scores.shape[1] * np.arange(len(scores))[:, None]).ravel()
        self._is_event = events[order].ravel()
        starts_fold = np.diff(np.take_along_axis(folds, order, axis=1), prepend=-1).ravel() != 0
        starts_tie = starts_fold | (np.diff(scores.ravel()[self._order], prepend=np.nan) != 0)
        self._fold, self._tie = _bounds(starts_fold), _bounds(starts_tie)

    def pairs(self, weights: Floats) -> tuple[Floats, Floats]:
        """Each patient's weight of pairs that are in the right order (ties count half), and of all pairs.

        A pair is a patient with the event and one without, in one fold, and weighs the product of their `weights`.

        >>> ranks = FoldRanks(np.array([0, 1, 0, 1]) == 1, np.array([[1.0, 2, 4, 3]]), np.array([[0, 0, 1, 1]]))
        >>> ranks.pairs(np.ones((1, 4)))
        (array([[1., 1., 0., 0.]]), array([[1., 1., 1., 1.]]))
        """
        own = weights.ravel()[self._order]
        # Running totals of the patients without the event, and then of those with it; each patient reads the other's.
        totals = np.append(0, np.concatenate([own * ~self._is_event, own * self._is_event]).cumsum())
        offset = len(own) * ~self._is_event
        first, last = (totals[offset + bound] for bound in self._fold)
        middle = (totals[offset + self._tie[0]] + totals[offset + self._tie[1]]) / 2
        right, every = np.empty(len(own)), np.empty(len(own))
        right[self._order] = own * np.where(self._is_event, middle - first, last - middle)
        every[self._order] = own * (last - first)
        return right.reshape(weights.shape), every.reshape(weights.shape)


def _bounds(starts: Array) -> tuple[Array, Array]:
    """For each place, where its group starts and where the next one does."""
    edges = np.append(np.flatnonzero(starts), len(starts))
    group = starts.cumsum() - 1
    return edges[group], edges[group + 1]


def bootstrap_variance(values: Floats) -> float:
    """The variance between bootstrap samples, from two runs on each (the columns), without that between runs.

    This is their covariance. A sample on which a run gave no value is left out.
    """
    complete = values[np.isfinite(values).all(axis=1)]
    return max(0.0, float(np.cov(complete.T)[0, 1])) if len(complete) > 2 else math.nan


def refitted_estimate(
    value: float,
    refitted: Floats,
    fixed_variance: float,
    patients: int,
    *,
    null: float = math.nan,
    scale: Literal["linear", "logit"] = "linear",
) -> Estimate:
    """95% limits by Student's t, from the `refitted` bootstrap values. They are never narrower than for fixed risks."""
    variance = float(np.fmax(BOOTSTRAP_SHARE * bootstrap_variance(refitted), fixed_variance))
    if not variance > NO_VARIANCE or patients < 3 or (scale == "logit" and not 0 < value < 1):
        return Estimate(value)
    se = math.sqrt(variance)
    centre, spread, tested = value, se, null
    if scale == "logit":
        centre, spread, tested = logit(value), se / (value * (1 - value)), logit(null)
    limits = centre + stdtrit(patients - 2, 0.975) * spread * np.array([-1, 1])
    lower, upper = expit(limits) if scale == "logit" else limits
    return Estimate(
        value, float(lower), float(upper), 2 * float(stdtr(patients - 2, -abs(centre - tested) / spread)), se
    )


def refitted_share(value: float, refitted: Floats, cases: float) -> Estimate:
    """Wilson's limits for a proportion of `cases`, or of as many fewer as the `refitted` values' spread is worth."""
    if not cases > 0:
        return Estimate(math.nan)
    variance = BOOTSTRAP_SHARE * bootstrap_variance(refitted)
    worth = value * (1 - value) / variance if 0 < value < 1 and variance > 0 else cases
    return wilson(value, min(cases, worth), 0.95)
