"""The patients of an analysis: who they are, what happened to them, and who is left out."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from habitome.arrays import Array
from habitome.errors import InputError, listed
from habitome.evaluation import Outcome
from habitome.tables import Table

CROSS_VALIDATION = "cross-validation"


@dataclass(frozen=True, eq=False)
class Patients:
    """A row for each subject, in the order of their names.

    `sets` is each one's set, with the sets' names as its categories. `excluded` says why each
    other patient is left out.
    """

    subjects: Array
    outcome: Outcome
    sets: pd.Categorical
    excluded: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def enrol(cls, table: Table, subjects: Array, outcome: Outcome, split: str | None) -> "Patients":
        """Those of the table's `subjects` who have an outcome and a set."""
        codes, names = table.groups(split) if split else (np.zeros(len(table), int), [CROSS_VALIDATION])
        everyone = cls(subjects, outcome, pd.Categorical.from_codes(codes, names))
        named = np.flatnonzero(subjects != "")
        patients = everyone._take(named[subjects[named].argsort()])
        patients = patients.without(subjects[~outcome.known], "outcome missing")
        return patients.without(subjects[codes < 0], "split missing")

    def __len__(self) -> int:
        return len(self.subjects)

    def rows(self, subjects: Sequence[str]) -> Array:
        """The places of `subjects` among these patients. One who has been left out has none."""
        places = self._places
        return np.array([places[subject] for subject in subjects if subject in places], dtype=np.intp)

    def without(self, subjects: Iterable[str], reason: str) -> "Patients":
        leaving = [subject for subject in subjects if subject in self._places]
        staying = self._take(np.delete(np.arange(len(self)), self.rows(leaving)))
        return replace(staying, excluded={**self.excluded, **dict.fromkeys(leaving, reason)})

    def only(self, subjects: Collection[str], reason: str) -> "Patients":
        """These `subjects`. The others are left out for the `reason`."""
        return self.without(sorted(set(self.subjects).difference(subjects)), reason)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {subject: place for place, subject in enumerate(self.subjects)}

    def _take(self, rows: Array) -> "Patients":
        return replace(self, subjects=self.subjects[rows], outcome=self.outcome.take(rows), sets=self.sets[rows])


def one_row_each(table: Table, known: Iterable[str] = ()) -> Array:
    """The table's subjects. None may have a second row."""
    subjects = np.array(table.text("subject"), dtype=object)
    repeated = pd.unique(subjects[pd.Index(subjects).duplicated() & (subjects != "")])
    if len(repeated):
        raise InputError(f"{table.name} has several rows for {listed(repeated)}. Keep one row for each patient.")
    return subjects
