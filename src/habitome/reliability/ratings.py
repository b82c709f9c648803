"""From one long table, or one table for each rater, to ratings joined by subject."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from habitome.arrays import Floats
from habitome.errors import InputError, listed
from habitome.tables import Table, name_key

MAX_STRATA = 100
MAX_RATERS = 1000

_RECORD_KEEPING = ("diagnostics_", "general_info_")
_IDENTIFIERS = frozenset({"id", "subject", "patient", "lesion", "label", "rater", "reader", "scan", "visit"})


@dataclass(frozen=True, eq=False)
class Stratum:
    """`values` is (features, subjects, raters), of the subjects whom every rater rated. `absent` has the others."""

    name: str
    subjects: list[str]
    raters: list[str]
    values: Floats
    absent: dict[str, str]


def choose_features(tables: Sequence[Table], keys: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The features, and why each other column is skipped."""
    taken, features, skipped = set(map(name_key, keys)), [], {}
    for place, table in enumerate(tables):
        for column in table.columns:
            if name_key(column) in taken or any(earlier.has(column) for earlier in tables[:place]):
                continue
            if cause := _not_a_feature(column, tables):
                skipped[column] = cause
            else:
                features.append(column)
    if not features:
        raise InputError(
            f"{_names(tables)}: no numeric column is common to all ratings. Skipped: {listed(skipped) or 'none'}."
        )
    return features, skipped


def _not_a_feature(column: str, tables: Sequence[Table]) -> str:
    if name_key(column).startswith(_RECORD_KEEPING):
        return "diagnostics"
    if name_key(column) in _IDENTIFIERS:
        return "identifier"
    if not all(table.has(column) for table in tables):
        return "not in every table"
    return "" if any(table.holds_numbers(column) for table in tables) else "text or empty"


def read_features(tables: Sequence[Table], features: Sequence[str]) -> tuple[Floats, dict[str, str]]:
    """The values as (features, rows of all tables), and the cause for each feature that cannot be read."""
    values, unreadable = np.full((len(features), sum(map(len, tables))), np.nan), {}
    for row, feature in zip(values, features, strict=True):
        try:
            row[:] = np.concatenate([table.numbers(feature) for table in tables])
        except InputError as error:
            unreadable[feature] = str(error)
    return values, unreadable


def read_keys(tables: Sequence[Table], subject: Sequence[str], rater: str | None, by: str | None) -> pd.DataFrame:
    """The stratum, subject and rater of each row of all tables. Without `rater`, each table is one."""
    stems = [table.path.stem if table.path else "" for table in tables]
    if not all(stems) or len(set(map(name_key, stems))) < len(stems):
        stems = [f"table {place}" for place in range(1, len(tables) + 1)]
    parts = [
        pd.DataFrame(
            {
                "stratum": "" if by is None else _filled(table, by),
                "subject": _subjects(table, subject),
                "rater": stem if rater is None else _filled(table, rater),
            }
        )
        for table, stem in zip(tables, stems, strict=True)
    ]
    keys = pd.concat(parts, ignore_index=True)
    for column, option, most in (("stratum", "--by", MAX_STRATA), ("rater", "--rater", MAX_RATERS)):
        if keys[column].nunique() > most:
            raise InputError(f"{_names(tables)}: the {option} column has over {most:,} values. Name another column.")
        spellings = {name_key(value): value for value in sorted(keys[column].unique(), reverse=True)}
        keys[column] = keys[column].map({value: spellings[name_key(value)] for value in keys[column].unique()})
    if len(twice := keys[keys.duplicated()].drop_duplicates()):
        repeated = listed(f"{one.subject} ({one.rater})" for one in twice.itertuples())
        raise InputError(
            f"{_names(tables)}: more than one row for {repeated}. "
            "If a column tells them apart, give it to --by (a structure) or as a second --subject (a lesion)."
        )
    return keys


def _subjects(table: Table, columns: Sequence[str]) -> pd.Series:
    first, *others = (_filled(table, column) for column in columns)
    return first.str.cat(others, sep=" / ") if others else first


def _filled(table: Table, column: str) -> pd.Series:
    text = table.text(column)
    if len(empty := table.row_numbers[(text == "").to_numpy()]):
        raise InputError(f"{table.name}: '{column}' is empty in row {listed(empty)}. Fill it in, or delete the row.")
    return text


def strata(keys: pd.DataFrame, values: Floats) -> Iterator[Stratum]:
    for name, rows in keys.sort_values(["subject", "rater"]).groupby("stratum"):
        raters = sorted(rows["rater"].unique())
        complete = rows.groupby("subject")["rater"].transform("size") == len(raters)
        present = rows[~complete].groupby("subject")["rater"].agg(set)
        absent = {who: listed(rater for rater in raters if rater not in seen) for who, seen in present.items()}
        subjects = list(rows.loc[complete, "subject"].unique())
        ratings = values.take(rows.index[complete], axis=1).reshape(len(values), len(subjects), len(raters))
        yield Stratum(name, subjects, raters, ratings, absent)


def _names(tables: Sequence[Table]) -> str:
    return listed(dict.fromkeys(table.name for table in tables))
