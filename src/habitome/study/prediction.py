"""A study's model applied to new patients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from habitome.cohort import CohortOptions, Failure, ManifestSource
from habitome.errors import counted, listed
from habitome.habitats import Habitats, fit_habitats
from habitome.output import digest
from habitome.results import Result, Run
from habitome.study.model import STUDY_FORMAT, StudyModel, patient_predictors, read_study_model
from habitome.study.patients import read_clinical
from habitome.study.result import Study
from habitome.tables import read_table

_FAR_SDS = 5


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
            f"For {counted(len(risks), 'patient')}, the habitat model puts the risk of {self.model.outcome} at {span}."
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
        model, inputs = read_study_model(path), {str(path): digest(path)}
    variables = pd.DataFrame()
    if clinical is not None:
        table = read_table(clinical, encoding=options.encoding, expected=["subject", *model.clinical_columns])
        variables, inputs = read_clinical(table, model.clinical_columns), inputs | dict(table.inputs)
    habitats = fit_habitats(manifest, model=model.habitats, stability=False, **shared)
    predictors = patient_predictors(habitats.features).join(variables)
    risks = model.predict(predictors)
    unlisted = risks.index.difference(variables.index)
    risks.loc[unlisted, risks.columns.intersection(["clinical", "combined"])] = float("nan")
    cautions = [f"{row.subject}: {row.caution}" for row in habitats.cautions.itertuples()]
    cautions += [*_cautions(model, predictors.drop(columns=list(variables)), variables)]
    run = Run("predict", {"label": options.label}, {**habitats.run.inputs, **inputs})
    return Prediction(run, model, habitats, risks.rename_axis("subject").reset_index(), tuple(cautions))


def _cautions(model: StudyModel, imaging: pd.DataFrame, clinical: pd.DataFrame) -> Iterator[str]:
    if model.clinical_columns and clinical.columns.empty:
        yield f"For the clinical and combined risks, give --clinical a table with {listed(model.clinical_columns)}."
    elif model.clinical_columns and len(unlisted := imaging.index.difference(clinical.index)):
        yield f"The clinical table lacks {listed(unlisted)}, who get no clinical or combined risk."
    patients = imaging.join(clinical, how="inner") if len(clinical.columns) else imaging
    terms = {term.name: term for each in model.risks.values() for term in each.terms if term.column in patients}
    for column in clinical:
        levels = [term.level for term in terms.values() if term.column == column and term.level is not None]
        if len(missing := patients.index[patients[column].isna()]):
            yield f"'{column}' is missing for {listed(missing)}, and the training patients' typical value stood in."
        if levels and len(new := set(patients[column].dropna()).difference(levels)):
            yield f"'{column}' holds {listed(sorted(new))}, which no training patient had."
    for term in terms.values():
        source = imaging if term.column in imaging else patients
        if term.level is None and len(far := source.index[abs(term.standardised(source)) > _FAR_SDS]):
            yield f"'{term.name}' is over {_FAR_SDS} SDs from the training mean for {listed(far)}."
