"""`evaluate`: a table in, every model judged in every split."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from habitome import stats
from habitome.arrays import Floats
from habitome.errors import InputError, counted, listed
from habitome.evaluation import predictions
from habitome.evaluation.assessment import FEWEST_FOR_A_TEST, Assessment, assess, patients_by_outcome, tested_if
from habitome.evaluation.outcome import Endpoint, Outcome
from habitome.evaluation.predictions import Split
from habitome.evaluation.result import (
    COMPARISON_COLUMNS,
    LEFT_OUT_COLUMNS,
    SPLIT_COMPARISON_COLUMNS,
    Evaluation,
    difference_rows,
)
from habitome.results import Run
from habitome.stats.discrimination import unpaired_difference
from habitome.tables import Table, read_table


def evaluate(
    table: str | Path | pd.DataFrame,
    outcome: str,
    *,
    score: str | Iterable[str] | None = None,
    split: str | None = None,
    train: object = None,
    subject: str | None = None,
    positive: object = None,
    threshold: float | None = None,
    encoding: str | None = None,
    seed: int = 0,
) -> Evaluation:
    """Judge and compare prediction models for a binary outcome.

    Parameters
    ----------
    table : a path or a DataFrame, with a row for each patient or lesion.
    outcome : the column of outcomes. `positive` names the event, unless it is 1, true or yes.
    score : the columns of predictions. By default, every column that holds probabilities.
    split : a column that divides the rows into sets, which are judged apart. `train` is its training set's value.
    subject : the column that names the patient, where a patient has several rows.
    threshold : the score from which a case is called positive. By default it is chosen on `train`, if that is given.
    encoding : the file's text encoding, if it is misjudged.
    seed : of the draws behind the ICI's limits.

    Returns
    -------
    An `Evaluation`, with the DataFrames `metrics` and `comparisons`, and `.save(folder)` for the report.

    >>> table = pd.DataFrame({"relapse": [0, 0, 1, 0, 1, 1], "risk": [0.1, 0.2, 0.3, 0.4, 0.6, 0.9]})
    >>> round(evaluate(table, "relapse").assessments[0].metrics["auc"].value, 2)
    0.89
    """
    asked = [score] if isinstance(score, str) else [] if score is None else list(score)
    taken = [name for name in (outcome, split, subject) if name is not None]
    source = read_table(table, encoding=encoding, expected=[*taken, *asked])
    outcomes = Outcome.read(source, outcome, positive)
    models, notes = (
        (predictions.named_models(source, asked, taken), []) if asked else predictions.find_models(source, taken)
    )
    identifier = subject or predictions.identifier_column(source, [*taken, *models])
    splits, left_out = _divide(source, outcomes.events, models, split, train, identifier, repeats=subject is not None)
    if train is None:
        notes += predictions.undeclared_training(source, split)
    settings = {"outcome": outcome, "score": list(models), "split": split, "train": train, "subject": subject}
    settings |= {"positive": positive, "threshold": threshold, "encoding": encoding, "seed": seed}
    run = Run("evaluate", settings, source.inputs)
    result = judge(splits, models, outcomes.endpoint, run, threshold=threshold, seed=seed)
    notes += result.notes
    if len(left_out):
        notes.append(f"{counted(len(left_out), 'row')} left out for a missing value, and listed in left_out.csv.")
    return replace(result, left_out=left_out, notes=tuple(notes))


def judge(
    splits: Sequence[Split],
    models: Mapping[str, Floats],
    endpoint: Endpoint,
    run: Run,
    *,
    threshold: float | None,
    seed: int,
) -> Evaluation:
    """Judge fixed predictions. Any training split comes first; `models` has each model's every score."""
    risks = [model for model, scores in models.items() if predictions.are_risks(scores)]
    thresholds = _given(threshold, list(models), risks) if threshold is not None else _chosen(splits[0])
    assessments = tuple(
        assess(
            one,
            model,
            is_risk=model in risks,
            threshold=None if one.training and threshold is None else thresholds.get(model),
            seed=seed,
        )
        for one in splits
        for model in one.scores
    )
    return Evaluation(
        run=run,
        endpoint=endpoint,
        splits=pd.DataFrame(map(describe_split, splits)),
        assessments=assessments,
        comparisons=pd.DataFrame(_paired(splits), columns=COMPARISON_COLUMNS),
        split_comparisons=pd.DataFrame(_unpaired(splits, assessments), columns=SPLIT_COMPARISON_COLUMNS),
        left_out=pd.DataFrame(columns=LEFT_OUT_COLUMNS),
        notes=tuple(_notes(splits, models, risks, thresholds)),
    )


def _divide(
    table: Table,
    outcomes: Floats,
    models: Mapping[str, Floats],
    split: str | None,
    train: object,
    identifier: str | None,
    *,
    repeats: bool,
) -> tuple[list[Split], pd.DataFrame]:
    """The splits, with any training split first, and the rows that are left out."""
    patient, subjects = predictions.read_patients(table, identifier, repeats=repeats)
    codes, names, training = predictions.read_splits(table, split, train)
    splits: list[Split] = []
    causes = [pd.Series("no split", index=np.flatnonzero(codes < 0), dtype=object)]
    for code, name in sorted(enumerate(names), key=lambda item: item[1] != training):
        rows = np.flatnonzero(codes == code)
        one, lacking = predictions.complete_rows(
            table, name, rows, outcomes, models, patient, training=name == training
        )
        if splits and splits[0].training and (seen := np.isin(patient[rows], splits[0].patient)).any():
            raise InputError(
                f"{table.name}: {listed(pd.unique(subjects[rows[seen]]))} appear in both '{training}' and '{name}', "
                "so the model would be judged on patients that it was trained on. Put each patient in one split."
            )
        splits.append(one)
        causes.append(lacking)
    left = pd.concat(causes).sort_index()
    rows = left.index.to_numpy()
    return splits, pd.DataFrame({"row": table.row_numbers[rows], "subject": subjects[rows], "cause": left.to_numpy()})


def _given(threshold: float, models: Sequence[str], risks: Sequence[str]) -> dict[str, float]:
    """One threshold cannot suit two scales, so it goes to the models on whose scale it lies."""
    others = [model for model in models if model not in risks]
    suited = (risks or others) if 0 < threshold < 1 else others
    if not suited or not math.isfinite(threshold):
        raise InputError(f"--threshold {threshold:g} does not suit the scores. For a risk of 20%, give 0.2.")
    return dict.fromkeys(suited, float(threshold))


def _chosen(first: Split) -> dict[str, float]:
    if not first.training:
        return {}
    return {model: stats.youden_threshold(first.events, scores) for model, scores in first.scores.items()}


def describe_split(split: Split) -> dict[str, object]:
    with_event, without = patients_by_outcome(split)
    counts = {"rows": len(split.events), "patients": split.patients, "events": int(split.events.sum())}
    return {
        "split": split.name,
        "training": split.training,
        **counts,
        "with_event": with_event,
        "without_event": without,
    }


def _paired(splits: Sequence[Split]) -> Iterator[tuple[object, ...]]:
    for split in (split for split in splits if len(split.scores) > 1):
        names = list(split.scores)
        enough = min(patients_by_outcome(split)) >= FEWEST_FOR_A_TEST
        pairs = stats.compare_aucs(split.events, split.scores.values(), clusters=split.clusters)
        differences = {(names[pair.a], names[pair.b]): tested_if(enough, stats.Estimate(*pair[2:6])) for pair in pairs}
        yield from difference_rows(split.name, differences)


def _separate(splits: Sequence[Split]) -> list[tuple[Split, Split]]:
    """The pairs of splits that share no patient."""
    return [(a, b) for a, b in combinations(splits, 2) if not np.isin(a.patient, b.patient).any()]


def _unpaired(splits: Sequence[Split], assessments: Sequence[Assessment]) -> Iterator[tuple[object, ...]]:
    aucs, separate = {(one.model, one.split): one.metrics["auc"] for one in assessments}, _separate(splits)
    for model in dict.fromkeys(one.model for one in assessments):
        differences = {}
        for a, b in separate:
            if model in a.scores and model in b.scores:
                test = unpaired_difference(aucs[model, a.name], a.patients, aucs[model, b.name], b.patients, 0.95)
                enough = min(*patients_by_outcome(a), *patients_by_outcome(b)) >= FEWEST_FOR_A_TEST
                differences[a.name, b.name] = tested_if(enough, stats.Estimate(*test[:4]))
        yield from difference_rows(model, differences)


def _notes(
    splits: Sequence[Split],
    models: Mapping[str, Floats],
    risks: Sequence[str],
    thresholds: Mapping[str, float],
) -> Iterator[str]:
    """What was decided or set aside on the way."""
    if others := [model for model in models if model not in risks]:
        yield (
            f"Only discrimination is judged for {listed(others)}: scores outside 0 to 1 are not probabilities. "
            "For calibration and net benefit, give risks (percentages need their % sign)."
        )
    if certain := [model for model in risks if np.isin(models[model], (0, 1)).any()]:
        yield f"Risks of exactly 0 or 1 ({listed(certain)}) were moved just inside that range for the logistic fits."
    if thresholds and (without := [model for model in models if model not in thresholds]):
        yield f"No threshold applies to {listed(without)}: it is on another scale, or there are no training scores."
    for split in splits:
        if absent := [model for model in models if model not in split.scores]:
            yield f"'{split.name}' has no scores for {listed(absent)}."
    if len(_separate(splits)) < math.comb(len(splits), 2):
        yield "Splits that share patients are not compared with each other."
