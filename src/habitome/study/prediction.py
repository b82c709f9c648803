"""A study's model applied to new patients."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from habitome.cohort import CohortOptions, Failure, ManifestSource
from habitome.errors import counted, listed
from habitome.habitats import Habitats, fit_habitats
from habitome.learning import applying
from habitome.learning.patients import one_row_each
from habitome.output import digest
from habitome.results import Result, Run
from habitome.study.model import STUDY_FORMAT, StudyModel
from habitome.study.predictors import patient_predictors
from habitome.study.result import Study
from habitome.tables import read_table


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Result):
    """`predictions` has each patient's risk under each model. `cautions` say where the models are on new ground."""

    stage = "predict"
    page = "prediction"
    files = ("predictions.csv",)
    nested: ClassVar[Mapping[str, type[Result]]] = {"habitats": Habitats}
    model: StudyModel
    habitats: Habitats
    predictions: pd.DataFrame
    cautions: tuple[str, ...]

    @property
    def failures(self) -> tuple[Failure, ...]:
        return self.habitats.failures

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"predictions.csv": self.predictions}

    def verdict(self) -> str:
        risks = self.predictions["habitat"]
        span = f"{risks.min():.0%} to {risks.max():.0%}" if len(risks) > 1 else f"{risks.min():.0%}"
        return (
            f"For {counted(len(risks), 'patient')}, the habitat model puts the risk of {self.model.endpoint} at {span}."
        )

    def summary(self) -> str:
        return "\n".join([self.verdict(), *self.cautions[:10]])


def predict(
    manifest: ManifestSource,
    model: str | Path | Study | StudyModel,
    *,
    clinical: str | Path | pd.DataFrame | None = None,
    **shared: Any,
) -> Prediction:
    """Risks for new patients. Nothing is fitted, so no patient's risk depends on another's scan.

    `model` is a study's folder, its model.json or the `Study`. `clinical` is a table with `subject` and the study's
    clinical columns; without it, only the imaging models are applied. Returns a `Prediction`, with `.predictions`.

    >>> from tempfile import TemporaryDirectory
    >>> from habitome import run_study
    >>> from habitome.synthetic import write_cohort
    >>> with TemporaryDirectory() as folder:
    ...     manifest = write_cohort(folder, 6, diameter=12)
    ...     study = run_study(manifest, f"{folder}/outcomes.csv", "recurrence", features="Mean")
    ...     predict(write_cohort(folder, 1, seed=1, diameter=12), study).predictions.columns.tolist()
    ['subject', 'habitat', 'volume']
    """
    options, inputs = CohortOptions(**shared), {}
    if isinstance(model, Study):
        model = model.model
    elif not isinstance(model, StudyModel):
        path = STUDY_FORMAT.path_in(model)
        model, inputs = STUDY_FORMAT.read(path), {str(path): digest(path)}
    variables = None
    if clinical is not None:
        table = read_table(clinical, encoding=options.encoding, expected=["subject", *model.clinical_columns])
        variables = applying.read_as_fitted(table, model.clinical_columns, model, one_row_each(table))
        inputs |= table.inputs
    habitats = fit_habitats(manifest, model=model.habitats, stability=False, **shared)
    imaging = patient_predictors(habitats.features, model.habitats.count)
    risks = model.predict(imaging)
    cautions = [f"{row.subject}: {row.caution}" for row in habitats.cautions.itertuples()]
    cautions += applying.cautions(model, imaging)
    if variables is not None:
        both = imaging.join(variables, how="inner")
        with_clinical = model.predict(both)
        risks = risks.join(with_clinical.drop(columns=risks.columns))[with_clinical.columns]
        cautions += applying.cautions(model, both)
        if model.clinical_columns and len(unlisted := imaging.index.difference(both.index)):
            cautions.append(f"The clinical table lacks {listed(unlisted)}, who get no clinical or combined risk.")
    elif model.clinical_columns:
        cautions.append(
            f"For the clinical and combined risks, give --clinical a table with {listed(model.clinical_columns)}."
        )
    run = Run("predict", {"label": options.label}, {**habitats.run.inputs, **inputs})
    predictions = risks.rename_axis("subject").reset_index().assign(**model.event_column)
    return Prediction(run, model, habitats, predictions, tuple(dict.fromkeys(cautions)))
