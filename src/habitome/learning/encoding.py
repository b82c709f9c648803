"""From a table's columns to the standardised numbers that every learner takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from habitome.arrays import Floats
from habitome.formats import Entry

_ROUNDING = 1e-9  # of a column's size; less variation than this is none


class Term(NamedTuple):
    """A `column`'s number, or whether its text is `level`. The `unit` is None where it is unknown."""

    column: str
    level: str | None = None
    unit: str | None = None

    @property
    def name(self) -> str:
        return self.column if self.level is None else f"{self.column} = {self.level}"


def terms_of(table: pd.DataFrame, units: Mapping[str, str]) -> list[Term]:
    """One term for each number, and one for each level of a category."""
    terms = []
    for column, dtype in table.dtypes.items():
        if dtype.kind == "f":
            terms.append(Term(column, unit=units.get(column)))
        else:
            terms += [Term(column, level) for level in sorted(table[column].dropna().unique())]
    return terms


def values_of(table: pd.DataFrame, terms: Sequence[Term]) -> Floats:
    """A row for each patient and a column for each term, with NaN where the table has nothing."""
    values = np.empty((len(table), len(terms)))
    numbers = [place for place, term in enumerate(terms) if term.level is None]
    values[:, numbers] = table[[terms[place].column for place in numbers]].to_numpy(float)
    for place, term in enumerate(terms):
        if term.level is not None:
            texts = table[term.column]
            values[:, place] = np.where(texts.isna(), np.nan, texts == term.level)
    return values


@dataclass(frozen=True, eq=False)
class Encoding:
    """Turns each term's value x into (x - centre) / scale. Where x is missing, `fill` stands in."""

    terms: tuple[Term, ...]
    fill: Floats
    centre: Floats
    scale: Floats

    @classmethod
    def fit(cls, terms: Sequence[Term], values: Floats) -> "Encoding":
        """Learn it from training patients. A term that does not vary in them is dropped."""
        kept, numbers = [], []
        for term, column in zip(terms, values.T, strict=True):
            known = column[~np.isnan(column)]
            if known.size and np.ptp(known) > _ROUNDING * np.abs(known).max():
                fill = np.median(known) if term.level is None else known.mean()
                filled = np.where(np.isnan(column), fill, column)
                kept.append(term)
                numbers.append((fill, filled.mean(), filled.std()))
        return cls(tuple(kept), *np.reshape(numbers, (-1, 3)).T)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(term.column for term in self.terms))

    def apply(self, table: pd.DataFrame) -> Floats:
        values = values_of(table, self.terms)
        return (np.where(np.isnan(values), self.fill, values) - self.centre) / self.scale

    def to_json(self) -> dict[str, object]:
        rows = zip(self.terms, self.fill.tolist(), self.centre.tolist(), self.scale.tolist(), strict=True)
        terms = [
            term._asdict() | {"fill": fill, "centre": centre, "scale": scale} for term, fill, centre, scale in rows
        ]
        return {"terms": terms}

    @classmethod
    def from_json(cls, stored: Entry) -> "Encoding":
        entries = stored["terms"].each()
        terms = [
            Term(each["column"].text(), each["level"].unless_null(Entry.text), each["unit"].unless_null(Entry.text))
            for each in entries
        ]
        numbers = [(each["fill"].number(), each["centre"].number(), each["scale"].positive()) for each in entries]
        return cls(tuple(terms), *np.reshape(numbers, (-1, 3)).T)
