"""Ridge logistic regression on standardised terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logit
from threadpoolctl import threadpool_limits

from habitome.arrays import Floats
from habitome.evaluation import Outcome
from habitome.formats import Entry
from habitome.learning.division import stratified_folds

# Times the number of terms. The strongest is a prior SD of 0.5 for the log odds.
# Beyond it a fold's risks would all but coincide, and pooled with the other folds' would rank its patients wrongly.
PENALTIES = tuple(4.0**power for power in range(1, -5, -1))
_INNER_FOLDS = 5


@dataclass(frozen=True, eq=False)
class Linear:
    """A score that is a weighted sum of the terms."""

    coefficients: Floats

    def scores(self, design: Floats) -> Floats:
        return design @ self.coefficients

    def to_json(self) -> dict[str, object]:
        return {"kind": "linear", "coefficients": self.coefficients.tolist()}

    @classmethod
    def from_json(cls, stored: Entry, terms: int) -> "Linear":
        stored["kind"].one_of(["linear"])
        return cls(stored["coefficients"].numbers(terms))


def fit_ridge(design: Floats, outcome: Outcome, seed: int, prevalence: float | None) -> tuple[Linear, float, float]:
    """The score, its intercept and its penalty. Given `prevalence`, events are weighted to make up that share."""
    events = outcome.events
    share = float(events.mean())
    aim = share if prevalence is None else prevalence
    if not design.shape[1]:
        return Linear(np.empty(0)), float(logit(aim)), PENALTIES[0]
    with threadpool_limits(1):  # the matrices are small, and sums must not depend on the number of cores
        penalty = _tuned_penalty(design, outcome, seed)
        weights = np.where(events == 1, aim / share, (1 - aim) / (1 - share))
        fitted = _ridge().fit(design, events, sample_weight=weights / penalty)
    return Linear(fitted.coef_[0]), float(fitted.intercept_[0]), penalty


def _ridge() -> Any:
    """With a penalty of 1. Any other is had by dividing the weights, since scikit-learn is renaming its option."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(solver="newton-cholesky", tol=1e-7, warm_start=True)


def _tuned_penalty(design: Floats, outcome: Outcome, seed: int) -> float:
    """The penalty with the least cross-validated deviance."""
    count, events = min(_INNER_FOLDS, outcome.rarer_count), outcome.events
    penalties: list[float] = [each * design.shape[1] for each in PENALTIES]
    if count < 2:
        return penalties[0]
    folds, deviance = stratified_folds(events, count, seed), np.zeros(len(PENALTIES))
    for fold in range(count):
        held, model = folds == fold, _ridge()
        for place, penalty in enumerate(penalties):
            model.fit(design[~held], events[~held], sample_weight=1 / penalty)
            log_odds = design[held] @ model.coef_[0] + model.intercept_
            deviance[place] += np.logaddexp(0, np.where(events[held] == 1, -log_odds, log_odds)).sum()
    return penalties[deviance.argmin()]
