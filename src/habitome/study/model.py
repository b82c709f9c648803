"""Everything that a study fits, from a lesion's habitats to a patient's risks, and its form as model.json."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from habitome.formats import Entry, Format
from habitome.habitats import HabitatModel
from habitome.habitats.model import MODEL_FORMAT
from habitome.study.risk import RiskModel, fit_risk

MODELS = ("habitat", "volume", "clinical", "combined")
PREDICTOR = re.compile(r"log_volume|log_pieces|shannon|ith_score|habitat_\d+_fraction|msi_\d+_\d+")


@dataclass(frozen=True, eq=False)
class StudyModel:
    """The habitats, and each of the `MODELS` that was fitted on them."""

    outcome: str
    habitats: HabitatModel
    risks: Mapping[str, RiskModel]

    @property
    def clinical_columns(self) -> dict[str, bool]:
        """The clinical variables that the models use, and whether each is a number."""
        terms = self.risks["clinical"].terms if "clinical" in self.risks else ()
        return {term.column: term.level is None for term in terms}

    @property
    def coefficients(self) -> pd.DataFrame:
        """A row for each model's intercept and terms. A coefficient is the log odds ratio for one `scale`."""
        rows = []
        for name, model in self.risks.items():
            rows.append({"model": name, "term": "intercept", "coefficient": model.intercept, "penalty": model.penalty})
            rows += [{"model": name, "term": term.name, **asdict(term)} for term in model.terms]
        return pd.DataFrame(rows, columns=["model", "term", "coefficient", "centre", "scale", "fill", "penalty"])

    def predict(self, predictors: pd.DataFrame) -> pd.DataFrame:
        """Each patient's risk under each model whose columns are at hand."""
        usable = {name: model for name, model in self.risks.items() if all(t.column in predictors for t in model.terms)}
        return pd.DataFrame({name: model.risks(predictors) for name, model in usable.items()}, index=predictors.index)

    def to_json(self) -> dict[str, object]:
        risks = {name: asdict(model) for name, model in self.risks.items()}
        return {
            "format_version": STUDY_FORMAT.version,
            "outcome": self.outcome,
            "risks": risks,
            "habitats": self.habitats.to_json(),
        }

    @classmethod
    def from_entry(cls, entry: Entry) -> "StudyModel":
        stored = entry.value
        names = [name for name in MODELS if name in stored["risks"] or name == "habitat"]
        risks = {name: RiskModel.from_json(stored["risks"][name]) for name in names}
        habitats = MODEL_FORMAT.from_entry(entry["habitats"])
        for term in risks["habitat"].terms:
            numbers = map(int, re.findall(r"\d+", term.column))
            if not PREDICTOR.fullmatch(term.column) or max(numbers, default=0) > habitats.count:
                raise ValueError(f"its habitats have no {term.column}")
        return cls(str(stored["outcome"]), habitats, risks)


STUDY_FORMAT = Format("model.json", "a study's model", "Give the folder of a `habitome study`.", StudyModel.from_entry)


def read_study_model(path: str | Path) -> StudyModel:
    """Read the model.json that `habitome study` writes, or the one in a study's folder."""
    return STUDY_FORMAT.read(path)


def patient_predictors(lesions: pd.DataFrame) -> pd.DataFrame:
    """A row for each patient from those of habitat_features.csv: sums, and means weighted by volume.

    >>> lesions = pd.DataFrame({"subject": "a", "volume_ml": [1, 3], "pieces": 2, "habitat_1_fraction": [1, 0]})
    >>> patient_predictors(lesions).round(2).to_dict("index")
    {'a': {'log_volume': 1.39, 'log_pieces': 1.39, 'habitat_1_fraction': 0.25}}
    """
    subjects = lesions["subject"]
    totals = lesions[["volume_ml", "pieces"]].groupby(subjects).sum()
    shares = lesions["volume_ml"] / subjects.map(totals["volume_ml"])
    means = lesions[list(filter(PREDICTOR.fullmatch, lesions.columns))].mul(shares, axis=0).groupby(subjects).sum()
    return np.log(totals).set_axis(["log_volume", "log_pieces"], axis=1).join(means)


def fit_risks(
    predictors: pd.DataFrame, outcome: pd.Series, seed: int, prevalence: float | None
) -> dict[str, RiskModel]:
    """The habitat model and its rivals. Columns that are not habitat predictors are clinical."""
    imaging = list(filter(PREDICTOR.fullmatch, predictors.columns))
    columns = {"habitat": imaging, "volume": ["log_volume"]}
    if clinical := [name for name in predictors if name not in imaging]:
        columns |= {"clinical": clinical, "combined": imaging + clinical}
    events = outcome[predictors.index].to_numpy()
    return {
        name: fit_risk(predictors[used], events, seed=seed, prevalence=prevalence) for name, used in columns.items()
    }
