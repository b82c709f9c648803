"""`run_study`: from a manifest and outcomes to an evaluated model."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from habitome.cohort import Cohort, CohortOptions, Failure, ManifestSource, failure_table, first_rows, open_cohort
from habitome.errors import InputError, counted, listed
from habitome.evaluation import Evaluation, evaluate
from habitome.habitats import apply_model
from habitome.habitats.fitting import check_choices
from habitome.results import Run
from habitome.screening import ScreenOptions
from habitome.study.folds import FoldHabitats, fit_folds
from habitome.study.model import MODELS, StudyModel, fit_risks, patient_predictors
from habitome.study.patients import Fold, cross_validation, enrol, hold_out, study_clinical
from habitome.study.result import Fit, Study
from habitome.tables import as_text, name_key, read_table

MAX_FOLDS = 100
_UNUSABLE = "no usable lesion"


def run_study(
    manifest: ManifestSource,
    outcomes: str | Path | pd.DataFrame,
    outcome: str,
    *,
    clinical: str | Iterable[str] | None = None,
    split: str | None = None,
    train: object = None,
    folds: int = 5,
    positive: object = None,
    threshold: float | None = None,
    habitats: int | None = None,
    features: str | Iterable[str] | None = None,
    protocol: str = "strict",
    bin_widths: Sequence[float] | None = None,
    seed: int = 0,
    **shared: Any,
) -> Study:
    """Screen, find habitats, fit risk models and evaluate them, with nothing fitted on a patient who is tested.

    Parameters
    ----------
    manifest : the scans and masks.
    outcomes : a table with a row for each `subject`.
    outcome : its column of outcomes. `positive` names the event, unless it is 1, true or yes.
    clinical : its columns of clinical predictors, which add a clinical and a combined model.
    split, train : its column of sets, and the training set's value. Without them, `folds`-fold cross-validation.
    threshold : the risk at which to report sensitivity and specificity.
    habitats : their number, which is otherwise chosen in each fold.
    features, protocol, bin_widths : as for `habitome.screen`.
    shared : the keywords of `CohortOptions`.

    Returns
    -------
    A `Study`, with `.predictions`, `.model`, the stages `.screen`, `.habitats` and `.evaluation`, and `.save(folder)`.

    >>> from tempfile import TemporaryDirectory
    >>> from habitome.synthetic import write_cohort
    >>> with TemporaryDirectory() as folder:
    ...     manifest = write_cohort(folder, 6, diameter=12)
    ...     study = run_study(manifest, f"{folder}/outcomes.csv", "recurrence", features="Mean")
    >>> study.predictions.columns.tolist()
    ['subject', 'split', 'fold', 'recurrence', 'habitat', 'volume']
    """
    _check(split, train, folds, threshold)
    check_choices(habitats, "kmeans")
    options = ScreenOptions.checked(features=features, protocol=protocol, bin_widths=bin_widths, seed=seed)
    cohort_options = CohortOptions(**shared)
    preparation, label = cohort_options.preparation(), cohort_options.label
    columns = [clinical] if isinstance(clinical, str) else list(clinical or ())
    table = read_table(outcomes, encoding=cohort_options.encoding, expected=["subject", outcome])
    variables = study_clinical(table, columns, ["subject", outcome, split])
    outcome_name = "outcome" if name_key(outcome) in ("split", "fold", *MODELS) else table.heading(outcome)
    whole = cohort_options.read_manifest(manifest)
    patients, excluded = enrol(whole, table, outcome, positive, split)
    enrolled = whole.only(patients.index).by_subject()

    def divide(usable: pd.DataFrame) -> list[Fold]:
        rows = enrolled.only(usable.index)
        return [hold_out(usable, as_text(train), rows)] if split else cross_validation(usable, folds, seed, rows)

    modalities = enrolled.only(divide(patients)[0].train).modalities  # this refuses before any scan is loaded
    with open_cohort(enrolled, preparation, cohort_options) as cohort:
        if excluded:
            cohort.say_once(f"Left out for want of a scan, an outcome or a split: {listed(excluded)}.")
        division = divide(patients[patients.index.isin(_usable(cohort, modalities))])
        screen, fitted = fit_folds(cohort, division, options, habitats)
        final = apply_model(cohort, fitted[0].model, recipe=fitted[0].candidates, seed=seed)
    # A lesion that the final model would refuse as a new patient's, for its intensities say, is not judged either.
    labelled = final.features[["subject", "lesion"]]
    fitted = [replace(each, lesions=each.lesions.merge(labelled)) for each in fitted]
    fits = [
        _fit(fold, each, patients["outcome"], variables, outcome_name, seed)
        for fold, each in zip(division, fitted, strict=True)
    ]
    predictions = _predictions(patients, fits, outcome_name)
    excluded |= dict.fromkeys(patients.index.difference(predictions["subject"]), _UNUSABLE)
    settings = {"outcome": outcome, "clinical": list(variables), "split": split, "train": train, "folds": len(fits) - 1}
    settings |= {"positive": positive, "threshold": threshold, "habitats": habitats, "label": label}
    settings |= preparation.to_json() | {"seed": seed, "screen": asdict(options)}
    run = Run("study", settings, {**whole.inputs, **table.inputs})
    return Study(
        run=run,
        screen=replace(screen, run=replace(screen.run, inputs=run.inputs)),
        habitats=replace(final, run=Run("habitats", {**final.run.settings, "source": "precise"}, run.inputs)),
        evaluation=_evaluate(predictions, outcome_name, run, train, threshold, seed),
        fits=tuple(fits),
        predictions=predictions,
        excluded=pd.DataFrame(excluded.items(), columns=["subject", "reason"]),
        failures=failure_table([*cohort.unusable.values(), *screen.failures, *final.failures]),
    )


def _check(split: str | None, train: object, folds: int, threshold: float | None) -> None:
    if (split is None) != (train is None):
        raise InputError("--split names a column and --train one of its values. Give both, or neither.")
    if not 2 <= folds <= MAX_FOLDS:
        raise InputError(f"Cross-validation takes 2 to {MAX_FOLDS} folds, not {folds}.")
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"The threshold is a risk between 0 and 1, not {threshold:g}. For 20%, give 0.2.")


def _usable(cohort: Cohort, modalities: Sequence[str]) -> set[str]:
    """The patients with a lesion that loads in every modality."""
    usable = set()
    for lesion in cohort.manifest.lesions():
        rows = first_rows(lesion, modalities)
        if all(row in cohort.profiles for row in rows):
            usable.add(rows[0].subject)
        elif rows[0] not in lesion:  # it lacks a modality; rows that do not load were announced already
            cohort.say_once(f"Left out: {Failure(rows[0].subject, rows[0].lesion, rows[0].problem)}")
    return usable


def _fit(fold: Fold, fitted: FoldHabitats, outcome: pd.Series, clinical: pd.DataFrame, name: str, seed: int) -> Fit:
    predictors = patient_predictors(fitted.lesions).join(clinical)
    predictors = predictors[predictors.index.isin([*fold.train, *fold.test])]
    training = predictors[predictors.index.isin(fold.train)]
    if outcome[training.index].nunique() < 2:
        raise InputError(
            f"Habitats were found for only {counted(len(training), 'training patient')}, all with one outcome. "
            "`habitome habitats` lists why the others failed."
        )
    # A fold with more events than its share is predicted by a model that saw fewer, which drags a pooled AUC below
    # the truth. So every fold's model is weighted to the one event rate.
    prevalence = float(outcome[predictors.index].mean()) if fold.number else None
    model = StudyModel(name, fitted.model, fit_risks(training, outcome, seed, prevalence))
    return Fit(replace(fold, train=tuple(training.index)), fitted.precise, model, predictors)


def _predictions(patients: pd.DataFrame, fits: Sequence[Fit], outcome: str) -> pd.DataFrame:
    """Out-of-fold risks; or, with one fit, its risks for the training set and the test sets."""
    parts = []
    for fit in fits[1:] or fits:
        judged = fit.predictors[fit.predictors.index.isin(fit.fold.test)] if fit.fold.number else fit.predictors
        parts.append(fit.model.predict(judged).assign(fold=fit.fold.number))
    table = patients.rename(columns={"outcome": outcome}).join(pd.concat(parts), how="inner").astype({outcome: int})
    return table[["split", "fold", outcome, *fits[0].model.risks]].rename_axis("subject").reset_index()


def _evaluate(
    predictions: pd.DataFrame, outcome: str, run: Run, train: object, threshold: float | None, seed: int
) -> Evaluation:
    mixed = predictions.groupby("split")[outcome].transform("nunique") > 1
    models = [name for name in MODELS if name in predictions]
    result = evaluate(
        predictions[mixed], outcome, score=models, split="split", train=train, threshold=threshold, seed=seed
    )
    notes = [f"'{name}' has only one outcome, so it is not judged." for name in predictions["split"][~mixed].unique()]
    return replace(result, run=replace(result.run, inputs=run.inputs), notes=(*result.notes, *notes))
