"""Sets of predictors to judged models. Tables and studies both come through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from habitome.errors import InputError
from habitome.evaluation import Evaluation, Split, judge
from habitome.learning.division import Division
from habitome.learning.fitting import Fit, fit_fold
from habitome.learning.patients import Patients
from habitome.learning.predictors import CLINICAL, COMBINED, PredictorSet
from habitome.learning.result import Models
from habitome.results import Run
from habitome.tables import name_key


@dataclass(frozen=True)
class ModelOptions:
    """How models are fitted and judged."""

    threshold: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"The threshold is a risk between 0 and 1, not {self.threshold:g}. For 20%, give 0.2.")


def analyse(
    patients: Patients, sets: Sequence[PredictorSet], division: Division, options: ModelOptions, run: Run
) -> Models:
    """Fit a model on each of the `sets` in every fold, and judge them on the patients that they did not see."""
    fits = [fit_fold(patients, sets, fold, options.seed) for fold in division.folds]
    predictions = _predictions(patients, fits, division)
    return Models(
        run=run,
        patients=patients,
        division=division,
        fits=tuple(fits),
        predictions=predictions,
        evaluation=_evaluate(patients, predictions, list(fits[0].model.risks), division, options, run),
    )


def _predictions(patients: Patients, fits: Sequence[Fit], division: Division) -> pd.DataFrame:
    """Out-of-fold risks; or, with test sets, the final fit's risks for everyone."""
    final = fits[0]
    if division.repeats:
        parts = [
            fit.model.predict(fit.predictors.iloc[patients.rows(fit.fold.test)]).assign(fold=fit.fold.number)
            for fit in fits[1:]
        ]
        risks = pd.concat(parts).loc[patients.subjects]
    else:
        risks = final.model.predict(final.predictors).assign(fold=0)
    taken = ("split", "fold", "risk_of", CLINICAL, COMBINED, *final.model.risks)
    outcome = {
        "outcome" if name_key(name) in taken else name: each for name, each in patients.outcome.columns().items()
    }
    head = {"subject": patients.subjects, "split": np.asarray(patients.sets), "fold": risks.pop("fold").to_numpy()}
    return pd.DataFrame(head | outcome).join(risks.reset_index(drop=True)).assign(**final.model.event_column)


def _evaluate(
    patients: Patients,
    predictions: pd.DataFrame,
    models: Sequence[str],
    division: Division,
    options: ModelOptions,
    run: Run,
) -> Evaluation:
    risks = {model: predictions[model].to_numpy() for model in models}
    training = None if division.repeats else patients.sets[patients.rows(division.final.train)[0]]
    splits, notes = [], []
    for name in sorted(patients.sets.remove_unused_categories().categories, key=lambda name: name != training):
        rows = np.flatnonzero(patients.sets == name)
        outcome = patients.outcome.take(rows)
        if outcome.rarer_count:
            scores = {model: values[rows] for model, values in risks.items()}
            splits.append(Split(name, name == training, outcome.events == 1, scores, rows, None))
        else:
            notes.append(f"'{name}' has only one outcome, so it is not judged.")
    settings = {"score": models, "split": "split", "train": training, "threshold": options.threshold}
    own_run = Run("evaluate", settings | {"outcome": str(patients.outcome.endpoint), "seed": options.seed}, run.inputs)
    result = judge(splits, risks, patients.outcome.endpoint, own_run, threshold=options.threshold, seed=options.seed)
    return replace(result, notes=(*result.notes, *notes))
