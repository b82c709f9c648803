"""The study's patients: their outcomes and clinical variables, and how they are divided."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from habitome.cohort import Manifest
from habitome.errors import InputError, counted, listed
from habitome.study.model import PREDICTOR
from habitome.study.risk import stratified_folds
from habitome.tables import Table, name_key
from habitome.tables.cells import MISSING

CROSS_VALIDATION = "cross-validation"
_MOST_LEVELS = 30
_FEWEST_OF_EACH_OUTCOME = 2


@dataclass(frozen=True)
class Fold:
    """Who a model is fitted on, and who it is then applied to. The final model is number 0."""

    number: int
    train: tuple[str, ...]
    test: tuple[str, ...]


def subjects_of(table: Table) -> pd.Index:
    """The table's subject column, which must name each patient once."""
    subjects = table.text("subject")
    if len(repeated := subjects[subjects.duplicated() & (subjects != "")].unique()):
        raise InputError(f"{table.name} has several rows for {listed(repeated)}. Keep one row for each patient.")
    return pd.Index(subjects, name="subject")


def read_clinical(table: Table, numeric: Mapping[str, bool]) -> pd.DataFrame:
    """Columns by subject, as numbers or as lower-case text. What is missing is NaN."""
    columns = {}
    for column, is_number in numeric.items():
        text = table.text(column).map(name_key)
        columns[column] = table.numbers(column) if is_number else text.where(~text.isin(MISSING)).to_numpy()
    subjects = subjects_of(table)
    return pd.DataFrame(columns, index=subjects)[subjects != ""]


def study_clinical(table: Table, columns: Sequence[str], reserved: Iterable[str | None]) -> pd.DataFrame:
    """The clinical predictors, none of which may be one of the `reserved` columns."""
    headings = table.headings(columns)
    if misused := [name for name in headings if name in {table.heading(other) for other in reserved if other}]:
        raise InputError(f"{listed(misused)} is the subject, outcome or split, so it cannot be given to --clinical.")
    if taken := list(filter(PREDICTOR.fullmatch, headings)):
        raise InputError(f"{table.name}: {listed(taken)} is also the name of a habitat predictor. Rename the column.")
    clinical = read_clinical(table, {name: table.holds_numbers(name) for name in headings})
    for name, values in clinical.items():
        if values.isna().all():
            raise InputError(f"{table.name}: the column '{name}' is empty. Leave it out of --clinical.")
        if values.dtype.kind != "f" and values.nunique() > _MOST_LEVELS:
            raise InputError(
                f"{table.name}: the column '{name}' holds {values.nunique()} different texts. A clinical variable is "
                f"a number or has at most {_MOST_LEVELS} categories; convert it or leave it out."
            )
    return clinical


def enrol(
    manifest: Manifest, table: Table, outcome: str, positive: object, split: str | None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The outcome and split of those who have both and a scan, sorted by subject; and why each other is left out."""
    subjects = subjects_of(table)
    codes, names = table.groups(split) if split else (0, [CROSS_VALIDATION])
    sets = np.array([*names, ""], dtype=object)[codes]
    known = pd.DataFrame({"outcome": table.outcomes(outcome, positive), "split": sets}, index=subjects)[subjects != ""]
    scanned = set(manifest.subjects)
    if scanned.isdisjoint(known.index):
        raise InputError(
            f"{table.name} and the manifest share no subject: one has {listed(known.index, 3)}, the other "
            f"{listed(manifest.subjects, 3)}. Spell them alike in both.{table.doubt}"
        )
    reasons = {
        "no scan in the manifest": [subject for subject in known.index if subject not in scanned],
        "no row in the outcome table": [subject for subject in manifest.subjects if subject not in known.index],
        "outcome missing": known.index[known["outcome"].isna()],
        "split missing": known.index[known["split"] == ""],
    }
    excluded: dict[str, str] = {}
    for reason, whom in reasons.items():
        excluded |= {name: reason for name in whom if name not in excluded}
    return known.drop(index=list(excluded), errors="ignore").sort_index(), excluded


def hold_out(patients: pd.DataFrame, train: str, manifest: Manifest) -> Fold:
    """The training set against all other sets."""
    training = patients["split"].map(name_key) == name_key(train)
    if training.all() or not training.any():
        raise InputError(
            f"The patients' split values are {listed(map(repr, patients['split'].unique()))}. --train must name one "
            f"of them and leave another to test on, which {train!r} does not."
        )
    _require_both_outcomes(patients["outcome"][training], "training set", _FEWEST_OF_EACH_OUTCOME)
    if patients[~training].groupby("split")["outcome"].nunique().max() < 2:
        raise InputError("No test set has both outcomes. Merge small sets, or leave out --split to cross-validate.")
    for twins in manifest.shared_images():
        if training[list(twins)].nunique() > 1:
            raise InputError(
                f"{listed(twins)} have the very same image, but are in the training set and a test set. Correct the "
                "manifest, or give them one subject if they are one patient."
            )
    return Fold(0, tuple(patients.index[training]), tuple(patients.index[~training]))


def cross_validation(patients: pd.DataFrame, count: int, seed: int, manifest: Manifest) -> list[Fold]:
    """The final fit on everyone, then stratified folds. Subjects who share an image share a fold."""
    outcome = patients["outcome"]
    _require_both_outcomes(outcome, "cohort", _FEWEST_OF_EACH_OUTCOME + 1)
    groups = pd.Series(np.arange(len(patients)), index=patients.index)
    for twins in manifest.shared_images():
        groups[groups.isin(groups[list(twins)])] = groups[list(twins)].min()
    events = outcome.groupby(groups).max()
    count = min(count, int(outcome.sum()), int((1 - outcome).sum()))
    numbers = groups.map(pd.Series(stratified_folds(events.to_numpy(), count, seed) + 1, index=events.index))
    folds = [Fold(0, tuple(patients.index), ())]
    for number in sorted(numbers.unique().tolist()):
        _require_both_outcomes(outcome[numbers != number], f"training set of fold {number}", 1)
        folds.append(Fold(number, tuple(numbers.index[numbers != number]), tuple(numbers.index[numbers == number])))
    return folds


def _require_both_outcomes(outcome: pd.Series, what: str, fewest: int) -> None:
    events = int(outcome.sum())
    if min(events, len(outcome) - events) < fewest:
        raise InputError(
            f"The {what} has {counted(events, 'event')} in {counted(len(outcome), 'usable patient')}. A model needs "
            f"at least {fewest} with the event and {fewest} without; add patients."
        )
