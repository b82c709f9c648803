"""Ridge logistic regression, with every step that precedes it learnt from the same patients and stored as numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logit
from threadpoolctl import threadpool_limits

from habitome.arrays import Floats

# Times the number of terms. The strongest is a prior SD of 0.5 for the log odds.
# Beyond it a fold's risks would all but coincide, and pooled with the other folds' would rank its patients wrongly.
PENALTIES = tuple(4.0**power for power in range(1, -5, -1))
_INNER_FOLDS = 5
_NUMBERS = ("fill", "centre", "scale", "coefficient")


@dataclass(frozen=True)
class Term:
    """Adds `coefficient * (x - centre) / scale` to the log odds.

    x is the `column`'s number, or whether its text is `level`. Where the column is empty, x is `fill`.
    """

    column: str
    level: str | None
    fill: float
    centre: float
    scale: float
    coefficient: float = 0.0

    @property
    def name(self) -> str:
        return self.column if self.level is None else f"{self.column} = {self.level}"

    def standardised(self, patients: pd.DataFrame) -> Floats:
        values = _values(patients[self.column], self.level)
        return (np.where(np.isnan(values), self.fill, values) - self.centre) / self.scale


@dataclass(frozen=True)
class RiskModel:
    intercept: float
    penalty: float
    terms: tuple[Term, ...]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RiskModel":
        terms = [
            Term(term["column"], term["level"], *(float(term[key]) for key in _NUMBERS)) for term in stored["terms"]
        ]
        return cls(float(stored["intercept"]), float(stored["penalty"]), tuple(terms))

    def risks(self, patients: pd.DataFrame) -> Floats:
        """Each patient's probability of the event."""
        log_odds = np.full(len(patients), self.intercept)
        for term in self.terms:
            log_odds += term.coefficient * term.standardised(patients)
        return np.asarray(expit(log_odds))


def fit_risk(patients: pd.DataFrame, outcome: Floats, *, seed: int = 0, prevalence: float | None = None) -> RiskModel:
    """Fit to all columns of `patients` (numbers or text; NaN is missing), choosing the penalty by cross-validation.

    Given `prevalence`, the two outcomes are weighted so that events make up that share.

    >>> patients = pd.DataFrame({"age": [40.0, 45, 50, 55, 60, 65, 70, 75]})
    >>> model = fit_risk(patients, np.array([0.0, 0, 0, 0, 1, 1, 1, 1]))
    >>> (model.risks(pd.DataFrame({"age": [42.0, 72]})) > 0.5).tolist()
    [False, True]
    """
    share = float(outcome.mean())
    aim = share if prevalence is None else prevalence
    terms = [term for column in patients for term in _terms(patients[column])]
    if not terms:
        return RiskModel(float(logit(aim)), PENALTIES[0], ())
    design = np.column_stack([term.standardised(patients) for term in terms])
    with threadpool_limits(1):  # the matrices are small, and sums must not depend on the number of cores
        penalty = _tuned_penalty(design, outcome, seed)
        weights = np.where(outcome == 1, aim / share, (1 - aim) / (1 - share))
        fitted = _ridge().fit(design, outcome, sample_weight=weights / penalty)
    terms = [replace(term, coefficient=float(value)) for term, value in zip(terms, fitted.coef_[0], strict=True)]
    return RiskModel(float(fitted.intercept_[0]), penalty, tuple(terms))


def _values(column: pd.Series, level: str | None) -> Floats:
    values = column if level is None else (column == level).astype(float).where(column.notna())
    return np.asarray(values, dtype=float)


def _terms(column: pd.Series) -> Iterator[Term]:
    """One for a number and one for each level of a text, except those that do not vary."""
    for level in [None] if column.dtype.kind == "f" else sorted(column.dropna().unique()):
        values = _values(column, level)
        known = values[~np.isnan(values)]
        if known.size and np.ptp(known) > 1e-9 * np.abs(known).max():
            fill = float(np.median(known) if level is None else known.mean())
            filled = np.where(np.isnan(values), fill, values)
            yield Term(str(column.name), level, fill, float(filled.mean()), float(filled.std()))


def _ridge() -> Any:
    """With a penalty of 1. Any other is had by dividing the weights, since scikit-learn is renaming its option."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(solver="newton-cholesky", tol=1e-7, warm_start=True)


def _tuned_penalty(design: Floats, outcome: Floats, seed: int) -> float:
    """The penalty with the least cross-validated deviance."""
    count = min(_INNER_FOLDS, int(outcome.sum()), int((1 - outcome).sum()))
    penalties: list[float] = [each * design.shape[1] for each in PENALTIES]
    if count < 2:
        return penalties[0]
    folds, deviance = stratified_folds(outcome, count, seed), np.zeros(len(PENALTIES))
    for fold in range(count):
        held, model = folds == fold, _ridge()
        for place, penalty in enumerate(penalties):
            model.fit(design[~held], outcome[~held], sample_weight=1 / penalty)
            log_odds = design[held] @ model.coef_[0] + model.intercept_
            deviance[place] += np.logaddexp(0, np.where(outcome[held] == 1, -log_odds, log_odds)).sum()
    return penalties[deviance.argmin()]


def stratified_folds(outcome: Floats, count: int, seed: int) -> NDArray[np.intp]:
    """Each patient's fold: shuffled, sorted by outcome, and dealt out in turn.

    >>> stratified_folds(np.array([0.0, 0, 0, 0, 1, 1]), 2, seed=0)[4:].tolist() in ([0, 1], [1, 0])
    True
    """
    order = np.lexsort((np.random.default_rng(seed).permutation(len(outcome)), outcome))
    return np.argsort(order) % count
