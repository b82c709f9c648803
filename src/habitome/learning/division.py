"""How patients are divided into those that a model is fitted on and those that judge it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from habitome.arrays import Array
from habitome.errors import InputError, counted, listed
from habitome.evaluation import Outcome
from habitome.learning.patients import Patients
from habitome.tables import as_text, name_key

MAX_FOLDS = 100
_FEWEST_OF_EACH_OUTCOME = 2


@dataclass(frozen=True)
class Fold:
    """Who a model is fitted on, and who it is then tested on. `number` counts a repeat's folds from 1."""

    train: tuple[str, ...]
    test: tuple[str, ...]
    number: int = 0


@dataclass(frozen=True)
class Division:
    """The fit that is saved and, unless it has test sets of its own, the repeats of a cross-validation."""

    final: Fold
    repeats: tuple[tuple[Fold, ...], ...] = ()

    @property
    def folds(self) -> tuple[Fold, ...]:
        """Every fit, the final one first."""
        return (self.final, *(fold for repeat in self.repeats for fold in repeat))


@dataclass(frozen=True)
class Validation:
    """What the user asked for: a column of sets with its training value, or else cross-validation."""

    split: str | None = None
    train: object = None
    folds: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        if (self.split is None) != (self.train is None):
            raise InputError("--split names a column and --train one of its values. Give both, or neither.")
        if not 2 <= self.folds <= MAX_FOLDS:
            raise InputError(f"Cross-validation takes 2 to {MAX_FOLDS} folds, not {self.folds}.")

    def divide(self, patients: Patients, twins: Iterable[Collection[str]] = ()) -> Division:
        """`twins` are groups of subjects who have the very same image, and are never parted."""
        present = set(patients.subjects)
        twins = [sorted(present.intersection(group)) for group in twins]
        together = [patients.rows(group) for group in twins if len(group) > 1]
        if self.split:
            return _hold_out(patients, as_text(self.train), together)
        return _cross_validation(patients, self.folds, self.seed, together)


def _fold(patients: Patients, tested: Array, number: int = 0) -> Fold:
    return Fold(tuple(patients.subjects[~tested]), tuple(patients.subjects[tested]), number)


def _hold_out(patients: Patients, train: str, together: Sequence[Array]) -> Division:
    """The training set against all other sets."""
    training = np.array([name_key(name) == name_key(train) for name in patients.sets], dtype=bool)
    if training.all() or not training.any():
        raise InputError(
            f"The patients' split values are {listed(map(repr, patients.sets.unique()))}. --train must name one "
            f"of them and leave another to test on, which {train!r} does not."
        )
    require_both_outcomes(patients.outcome.take(training), "training set", _FEWEST_OF_EACH_OUTCOME)
    test_sets = patients.sets[~training].unique()
    if not any(patients.outcome.take(patients.sets == name).rarer_count for name in test_sets):
        raise InputError("No test set has both outcomes. Merge small sets, or leave out --split to cross-validate.")
    for rows in together:
        if training[rows].any() and not training[rows].all():
            raise InputError(
                f"{listed(patients.subjects[rows])} have the very same image, but are in the training set and a test "
                "set. Correct the manifest, or give them one subject if they are one patient."
            )
    return Division(_fold(patients, ~training))


def _cross_validation(patients: Patients, count: int, seed: int, together: Sequence[Array]) -> Division:
    outcome = patients.outcome
    require_both_outcomes(outcome, "cohort", _FEWEST_OF_EACH_OUTCOME + 1)
    groups = _groups(len(patients), together)
    any_event = pd.Series(outcome.events).groupby(groups).max().to_numpy()
    numbers = stratified_folds(any_event, min(count, outcome.rarer_count), seed)[groups] + 1
    folds = []
    for number in np.unique(numbers).tolist():
        require_both_outcomes(outcome.take(numbers != number), f"training set of fold {number}", 1)
        folds.append(_fold(patients, numbers == number, number))
    return Division(Fold(tuple(patients.subjects), ()), (tuple(folds),))


def _groups(count: int, together: Sequence[Array]) -> Array:
    """A number from 0 for each patient, shared by those who must stay together."""
    groups = np.arange(count)
    for rows in together:
        groups[np.isin(groups, groups[rows])] = groups[rows].min()
    return np.unique(groups, return_inverse=True)[1]


def stratified_folds(strata: Array, count: int, seed: int) -> Array:
    """Each patient's fold: shuffled, sorted by stratum, and dealt out in turn.

    >>> stratified_folds(np.array([0.0, 0, 0, 0, 1, 1]), 2, seed=0)[4:].tolist() in ([0, 1], [1, 0])
    True
    """
    order = np.lexsort((np.random.default_rng(seed).permutation(len(strata)), strata))
    return np.argsort(order) % count


def require_both_outcomes(outcome: Outcome, what: str, fewest: int) -> None:
    if outcome.rarer_count < fewest:
        raise InputError(
            f"The {what} has {counted(outcome.event_count, 'event')} in {counted(len(outcome), 'usable patient')}. "
            f"A model needs at least {fewest} with the event and {fewest} without; add patients."
        )
