"""Sets of predictors, each of which gives a model, and reading them from a user's table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from habitome.arrays import Array
from habitome.errors import InputError, listed
from habitome.learning.division import Division, Fold
from habitome.tables import Table, name_key
from habitome.tables.cells import MISSING

CLINICAL = "clinical"
COMBINED = "combined"

_MOST_LEVELS = 30

Role = Literal["imaging", "baseline", "clinical"]


@dataclass(frozen=True, eq=False)
class PredictorSet:
    """For each fold, a table of every patient's predictors that was made without the fold's test patients.

    A table has a row for each subject; a column is floats or a category's text, with NaN where
    it is missing. The `role` says what becomes of the set's model: "imaging" is combined with
    "clinical", and a "baseline" is only there to be beaten. `units` are those of the numbers.
    """

    name: str
    role: Role
    tables: Mapping[Fold, pd.DataFrame]
    units: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Columns:
    """Predictors as a user's table gives them. Nothing is fitted, so they serve every fold."""

    table: pd.DataFrame
    units: Mapping[str, str]

    @classmethod
    def read(cls, table: Table, headings: Sequence[str], subjects: Array) -> "Columns":
        columns = {name: read_column(table, name, is_number=table.holds_numbers(name)) for name in headings}
        values = pd.DataFrame(columns, index=subjects)[subjects != ""]
        for name, column in values.items():
            if column.isna().all():
                raise InputError(f"{table.name}: the column '{name}' is empty. Leave it out of --clinical.")
            if column.dtype.kind != "f" and column.nunique() > _MOST_LEVELS:
                raise InputError(
                    f"{table.name}: the column '{name}' holds {column.nunique()} different texts. A clinical variable "
                    f"is a number or has at most {_MOST_LEVELS} categories; convert it or leave it out."
                )
        return cls(values, {})

    def as_set(self, name: str, role: Role, division: Division) -> PredictorSet:
        return PredictorSet(name, role, dict.fromkeys(division.folds, self.table), self.units)


def read_column(table: Table, column: str, *, is_number: bool) -> Array:
    """As numbers or as lower-case text. What is missing is NaN."""
    text = table.text(column).map(name_key)
    return table.numbers(column) if is_number else text.where(~text.isin(MISSING)).to_numpy()


def names_of(columns: str | Iterable[str] | None) -> list[str]:
    """An option that takes one name, several or none."""
    return [columns] if isinstance(columns, str) else [] if columns is None else list(columns)


def free_headings(table: Table, columns: Sequence[str], option: str, taken: Iterable[str | None]) -> list[str]:
    """The headings of the `columns` given to `option`, none of which may have another role."""
    headings = table.headings(columns)
    other_roles = {table.heading(name) for name in taken if name}
    if misused := [name for name in headings if name in other_roles]:
        raise InputError(f"{listed(misused)} is the subject, outcome or split, so it cannot be given to {option}.")
    return headings
