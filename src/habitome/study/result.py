"""What a study found."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import pandas as pd

from habitome import stats
from habitome.errors import counted
from habitome.evaluation import Evaluation
from habitome.habitats import Habitats
from habitome.output import OutputFolder
from habitome.results import Result
from habitome.screening import PreciseFeatures, Screen
from habitome.study.model import StudyModel
from habitome.study.patients import Fold


@dataclass(frozen=True, eq=False)
class Fit:
    """Everything fitted on one fold's training patients, and each patient's predictors under it."""

    fold: Fold
    precise: PreciseFeatures
    model: StudyModel
    predictors: pd.DataFrame


@dataclass(frozen=True, repr=False, eq=False)
class Study(Result):
    """`fits` are the final fit, then the folds of any cross-validation. `screen` and `habitats` are the final fit's."""

    stage = "study"
    page = "study"
    files = (
        *("predictions.csv", "predictors.csv", "coefficients.csv", "folds.csv", "excluded.csv", "model.json"),
        *("figures/roc.*", "figures/calibration.*", "figures/decision_curves.*"),
        *("figures/habitat_fractions.*", "figures/coefficients.*"),
    )
    nested: ClassVar[Mapping[str, type[Result]]] = {"screen": Screen, "habitats": Habitats, "evaluation": Evaluation}
    screen: Screen
    habitats: Habitats
    evaluation: Evaluation
    fits: tuple[Fit, ...]
    predictions: pd.DataFrame
    excluded: pd.DataFrame
    failures: pd.DataFrame

    @property
    def model(self) -> StudyModel:
        """The final model, which `habitome.predict` applies."""
        return self.fits[0].model

    @cached_property
    def outcome(self) -> pd.Series:
        return self.predictions.set_index("subject")[self.model.outcome]

    @cached_property
    def folds(self) -> pd.DataFrame:
        """What each fit chose, and its AUCs in the patients that it did not see."""
        return pd.DataFrame(map(self._describe, self.fits))

    def _describe(self, fit: Fit) -> dict[str, object]:
        train = self.outcome[self.outcome.index.isin(fit.fold.train)]
        test = self.predictions[self.predictions["subject"].isin(fit.fold.test)]
        events, found = test[self.model.outcome], fit.precise.modalities
        return {
            "fold": str(fit.fold.number or "final"),
            "training": len(train),
            "training_events": train.sum(),
            "test": len(test),
            "test_events": events.sum(),
            "bin_width": ", ".join(f"{name} {each.bin_width:g}".strip() for name, each in found.items()),
            "precise_features": sum(len(each.names) for each in found.values()),
            "habitats": fit.model.habitats.count,
            "penalty": fit.model.risks["habitat"].penalty,
            **{
                f"auc_{name}": stats.auc(events, test[name]).value if events.nunique() > 1 else float("nan")
                for name in fit.model.risks
            },
        }

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {
            "predictions.csv": self.predictions,
            "predictors.csv": self.fits[0].predictors.rename_axis("subject").reset_index(),
            "coefficients.csv": self.model.coefficients,
            "folds.csv": self.folds,
            "excluded.csv": self.excluded,
        }

    def write_other_files(self, folder: OutputFolder) -> None:
        folder.write_json("model.json", self.model.to_json())

    def summary(self) -> str:
        final = self.folds.iloc[0]
        found = f"{counted(final.precise_features, 'precise feature')} and {counted(final.habitats, 'habitat')}"
        lines = [f"The final model has {found}.", self.evaluation.summary()]
        if len(self.habitats.cautions):
            lines.append(f"The report has cautions about {counted(len(self.habitats.cautions), 'lesion')}.")
        if len(self.excluded):
            lines.append(f"Left out: {counted(len(self.excluded), 'patient')}, listed in excluded.csv.")
        return "\n".join(lines)
