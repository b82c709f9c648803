"""Models that were fitted and judged."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import pandas as pd

from habitome import stats
from habitome.errors import counted, listed
from habitome.evaluation import Evaluation
from habitome.learning.division import Division
from habitome.learning.fitting import Fit
from habitome.learning.model import Model
from habitome.learning.patients import Patients
from habitome.output import OutputFolder
from habitome.results import Result


@dataclass(frozen=True, repr=False, eq=False)
class Models(Result):
    """`fits` are those of the `division`: the final fit, then the folds of any cross-validation."""

    files: ClassVar[tuple[str, ...]] = (
        *("predictions.csv", "predictors.csv", "coefficients.csv", "folds.csv", "excluded.csv", "model.json"),
        *("figures/roc.*", "figures/calibration.*", "figures/decision_curves.*", "figures/coefficients.*"),
    )
    nested: ClassVar[Mapping[str, type[Result]]] = {"evaluation": Evaluation}
    patients: Patients
    division: Division
    fits: tuple[Fit, ...]
    predictions: pd.DataFrame
    evaluation: Evaluation

    @property
    def model(self) -> Model:
        """The final model, which `habitome.predict` applies."""
        return self.fits[0].model

    @property
    def outcome(self) -> pd.Series:
        return pd.Series(self.patients.outcome.events.astype(int), index=self.patients.subjects)

    @property
    def predictors(self) -> pd.DataFrame:
        """Each patient's predictors under the final fit."""
        return self.fits[0].predictors.rename_axis("subject")

    @property
    def excluded(self) -> pd.DataFrame:
        return pd.DataFrame(self.patients.excluded.items(), columns=["subject", "reason"])

    @property
    def unused(self) -> list[str]:
        """The predictors that did not vary enough in the training patients to enter the final model."""
        used = {term.column for term in self.model.terms}
        return [column for column in self.predictors if column not in used]

    @cached_property
    def folds(self) -> pd.DataFrame:
        """What each fit chose, and its AUCs in the patients that it did not see."""
        return pd.DataFrame(map(self._describe, self.fits))

    def _describe(self, fit: Fit) -> dict[str, object]:
        tested = self.patients.rows(fit.fold.test)
        train, test = self.patients.outcome.take(self.patients.rows(fit.fold.train)), self.patients.outcome.take(tested)
        risks = self.predictions.iloc[tested]
        return {
            "fold": str(fit.fold.number or "final"),
            "training": len(train),
            "training_events": train.event_count,
            "test": len(test),
            "test_events": test.event_count,
            **self._choices(fit),
            **{
                f"auc_{name}": stats.auc(test.events, risks[name]).value if test.rarer_count else float("nan")
                for name in fit.model.risks
            },
        }

    def _choices(self, fit: Fit) -> dict[str, object]:
        """What a fit chose for its first model."""
        return dict(next(iter(fit.model.scores.values())).settings)

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {
            "predictions.csv": self.predictions,
            "predictors.csv": self.predictors.reset_index(),
            "coefficients.csv": self.model.coefficients,
            "folds.csv": self.folds,
            "excluded.csv": self.excluded,
        }

    def write_other_files(self, folder: OutputFolder) -> None:
        folder.write_json("model.json", self.model.to_json())

    def summary(self) -> str:
        lines = [self.evaluation.summary()]
        if self.model.endpoint.event is not None:
            lines.insert(0, f"The event is {self.model.endpoint}.")
        if self.unused:
            lines.append(f"Not used, for want of variation: {listed(self.unused)}.")
        if len(self.excluded):
            lines.append(f"Left out: {counted(len(self.excluded), 'patient')}, listed in excluded.csv.")
        return "\n".join(lines)
