"""A stored model applied to new patients' predictors, and where it is then on new ground."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from habitome.arrays import Array
from habitome.errors import listed
from habitome.learning.model import Model
from habitome.learning.predictors import read_column
from habitome.tables import Table

_FAR_SDS = 5


def read_as_fitted(table: Table, columns: Sequence[str], model: Model, subjects: Array) -> pd.DataFrame:
    """The `columns` by subject, in the units and with the categories that the model knows."""
    levels = _levels(model)
    values = {name: read_column(table, name, is_number=not levels[name]) for name in columns}
    return pd.DataFrame(values, index=subjects)[subjects != ""]


def _levels(model: Model) -> dict[str, list[str]]:
    """Each column's categories; none for a number."""
    levels: dict[str, list[str]] = {term.column: [] for term in model.terms}
    for term in model.terms:
        if term.level is not None:
            levels[term.column].append(term.level)
    return levels


def cautions(model: Model, predictors: pd.DataFrame) -> Iterator[str]:
    """Missing values, unknown categories and outlying numbers among the `predictors`."""
    for column, levels in _levels(model).items():
        if column not in predictors:
            continue
        values = predictors[column]
        if len(missing := values.index[values.isna()]):
            yield f"'{column}' is missing for {listed(missing)}, and the training patients' typical value stood in."
        if levels and (new := set(values.dropna()).difference(levels)):
            yield f"'{column}' holds {listed(sorted(new))}, which too few training patients had for the model to know."
    outlying = {}
    for encoding in (score.encoding for score in model.scores.values()):
        if set(encoding.columns) <= set(predictors.columns):
            far = abs(encoding.apply(predictors)) > _FAR_SDS
            for place in np.flatnonzero(far.any(axis=0)):
                if encoding.terms[place].level is None:
                    outlying[encoding.terms[place].column] = predictors.index[far[:, place]]
    for column, subjects in outlying.items():
        yield f"'{column}' is over {_FAR_SDS} SDs from the training mean for {listed(subjects)}."
