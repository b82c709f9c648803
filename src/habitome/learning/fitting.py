"""One fit: every set of predictors encoded and learnt from a fold's training patients."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from habitome.learning.division import Fold, require_both_outcomes
from habitome.learning.encoding import Encoding, terms_of, values_of
from habitome.learning.linear import fit_ridge
from habitome.learning.model import Model, Risk, Score
from habitome.learning.patients import Patients
from habitome.learning.predictors import CLINICAL, COMBINED, PredictorSet


@dataclass(frozen=True, eq=False)
class Fit:
    """The model of one fold, and each patient's predictors under it."""

    fold: Fold
    model: Model
    predictors: pd.DataFrame


def fit_fold(patients: Patients, sets: Sequence[PredictorSet], fold: Fold, seed: int) -> Fit:
    tables = {each.name: each.tables[fold].loc[patients.subjects] for each in sets}
    if CLINICAL in tables:
        tables[COMBINED] = pd.concat([tables[each.name] for each in sets if each.role != "baseline"], axis=1)
    units = {column: unit for each in sets for column, unit in each.units.items()}
    rows = patients.rows(fold.train)
    outcome = patients.outcome.take(rows)
    require_both_outcomes(outcome, "training set", 1)
    # A fold with more events than its share is predicted by a model that saw fewer, which drags a pooled AUC below
    # the truth. So every fold's model is weighted to the one event rate.
    prevalence = float(patients.outcome.events.mean()) if fold.number else None
    scores, risks = {}, {}
    for name, table in tables.items():
        training = table.iloc[rows]
        terms = terms_of(training, units)
        encoding = Encoding.fit(terms, values_of(training, terms))
        scorer, intercept, penalty = fit_ridge(encoding.apply(training), outcome, seed, prevalence)
        scores[name] = Score(encoding, scorer, "ridge", {"penalty": penalty})
        risks[name] = Risk(intercept, {name: 1.0})
    predictors = pd.concat(tables.values(), axis=1)
    return Fit(fold, Model(outcome.endpoint, scores, risks), predictors.loc[:, ~predictors.columns.duplicated()])
