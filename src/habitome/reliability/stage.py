"""`feature_icc`: feature tables in, an ICC and a grade for every feature out."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from habitome.arrays import Floats
from habitome.errors import InputError, counted, listed
from habitome.reliability import ratings
from habitome.reliability.ratings import Stratum
from habitome.reliability.result import GRADES, Extreme, FeatureICC
from habitome.results import Run
from habitome.stats._mean_squares import MeanSquares, mean_squares
from habitome.stats.agreement import FORMS, estimate, form_name
from habitome.tables import read_table

_EXTREMES = 3

Source: TypeAlias = str | Path | pd.DataFrame


def feature_icc(
    tables: Source | Sequence[Source],
    *,
    subject: str | Sequence[str] = "subject",
    rater: str | None = None,
    by: str | None = None,
    form: str = "ICC2",
    threshold: float = 0.75,
    encoding: str | None = None,
) -> FeatureICC:
    """The intraclass correlation of every numeric column, graded as by Koo and Li 2016, doi:10.1016/j.jcm.2016.02.012.

    Parameters
    ----------
    tables : one long table with a `rater` column, or a table for each rater or visit; paths or DataFrames.
    subject : the column, or columns, that name what was measured. Tables are joined by it.
    rater : the column that names the rater or visit.
    by : a column whose values, such as structures, are analysed apart.
    form : ICC1, ICC2 (absolute agreement) or ICC3 (consistency), with a final k for the mean of the ratings.
    threshold : a feature passes when the lower 95% limit of its ICC reaches this.
    encoding : the files' text encoding, if it is misjudged.

    Returns
    -------
    A `FeatureICC`, with the DataFrame `icc`, the list `passed`, and `.save(folder)` for the report.

    >>> first = pd.DataFrame({"subject": list("abcde"), "volume": [9, 6, 8, 3, 10]})
    >>> second = first.assign(volume=[8, 5, 8, 4, 9])
    >>> feature_icc([first, second]).icc[["feature", "icc", "grade"]].round(2)
      feature   icc     grade
    0  volume  0.94  moderate
    """
    sources = [tables] if isinstance(tables, str | Path | pd.DataFrame) else list(tables)
    subjects = [subject] if isinstance(subject, str) else list(subject)
    form = _checked(form, threshold, len(sources), rater)
    columns = [*subjects, *filter(None, [rater, by])]
    read = [read_table(source, encoding=encoding, expected=columns) for source in sources]
    keys = ratings.read_keys(read, subjects, rater, by)
    features, values, unreadable, skipped = ratings.read_features(read, columns, keys)
    strata = list(ratings.strata(keys, values))
    _require_repeats(strata, listed(table.name for table in read))
    forms = pd.concat([_all_forms(one, features, unreadable, threshold) for one in strata], ignore_index=True)
    chosen = forms[forms["form"] == form]
    if (chosen["cause"] != "").all():
        raise InputError(f"No feature could be analysed. {features[0]}: {chosen['cause'].iloc[0]}")
    ratings.require_different_tables(read, keys, values)
    settings = {"subject": subjects, "rater": rater, "by": by and read[0].heading(by), "form": form}
    inputs = {path: digest for table in read for path, digest in table.inputs.items()}
    return FeatureICC(
        run=Run("icc", settings | {"threshold": threshold, "encoding": encoding}, inputs),
        estimates=forms,
        raters={one.name: tuple(one.raters) for one in strata},
        absences=pd.DataFrame(
            [row for one in strata for row in _absences(one, features, unreadable, rater)],
            columns=["stratum", "subject", "features", "cause"],
        ),
        skipped=skipped,
        extremes=tuple(extreme for one in strata for extreme in _extremes(one, chosen)),
    )


def _checked(form: str, threshold: float, tables: int, rater: str | None) -> str:
    if not 0 < threshold <= 1:
        raise InputError(f"--threshold is an ICC above 0 and up to 1, such as 0.75, not {threshold}.")
    if tables < (1 if rater else 2):
        raise InputError("Give one table and its --rater column, or one table for each rater or visit.")
    try:
        return form_name(form)
    except ValueError as error:
        raise InputError(str(error)) from None


def _require_repeats(strata: Sequence[Stratum], name: str) -> None:
    if all(min(one.values.shape[1:]) < 2 for one in strata):
        raters = listed(dict.fromkeys(rater for one in strata for rater in one.raters))
        raise InputError(
            f"{name}: an ICC needs at least 2 subjects with 2 or more ratings each, from the same raters "
            f"(found: {raters}). Check that --subject is spelt alike in every rating. "
            "If subjects have different raters, number each one's ratings 1, 2, ... and use --form ICC1."
        )


def _mean_squares(values: Floats) -> MeanSquares:
    """Each feature's mean squares over the subjects that it is complete for; NaN if there are too few."""
    complete, raters = np.asarray(~np.isnan(values).any(axis=2)), values.shape[2]
    alike: dict[bytes, list[int]] = {}
    for feature, subjects in enumerate(complete):
        alike.setdefault(subjects.tobytes(), []).append(feature)
    squares = np.full((3, len(values)), np.nan)
    for features in alike.values():
        if min(complete[features[0]].sum(), raters) >= 2:
            squares[:, features] = mean_squares(values[features].compress(complete[features[0]], axis=1))[:3]
    return MeanSquares(squares[0], squares[1], squares[2], complete.sum(axis=1), raters)


def _all_forms(
    stratum: Stratum, features: Sequence[str], unreadable: Mapping[str, str], threshold: float
) -> pd.DataFrame:
    squares = _mean_squares(stratum.values)
    varies = squares.rows + squares.columns + squares.error > 0
    usable = MeanSquares(
        squares.rows[varies], squares.columns[varies], squares.error[varies], squares.n[varies], max(squares.k, 2)
    )
    results = np.full((5, len(FORMS), len(features)), np.nan)
    for place, form in enumerate(FORMS):
        results[:, place, varies] = estimate(usable, form, 0.95)
    value, lower, upper, _, p = results.reshape(5, -1)
    too_few = "Fewer than 2 subjects have 2 or more ratings, one from every rater."
    causes = [
        unreadable.get(name, too_few) if np.isnan(rows) else ""
        for name, rows in zip(features, squares.rows, strict=True)
    ]
    grades = np.select([lower >= least for least in GRADES.values()], list(GRADES), "not estimable")
    subjects = np.tile(squares.n, len(FORMS))
    return pd.DataFrame(
        {"feature": list(features) * len(FORMS), "form": np.repeat(FORMS, len(features))}
        | {"icc": value, "lower": lower, "upper": upper, "subjects": subjects, "raters": squares.k}
        | {"stratum": stratum.name, "grade": grades, "passes": lower >= threshold, "p": p}
        | {"left_out": len(stratum.subjects) + len(stratum.absent) - subjects, "cause": causes * len(FORMS)}
    )


def _absences(
    stratum: Stratum, features: Sequence[str], unreadable: Mapping[str, str], rater: str | None
) -> Iterator[tuple[str, str, str, str]]:
    for subject, raters in stratum.absent.items():
        yield stratum.name, subject, "all", f"no {rater} {raters}" if rater else f"not in {raters}"
    gaps = np.isnan(stratum.values).any(axis=2) & np.array([name not in unreadable for name in features])[:, None]
    for place in np.flatnonzero(gaps.any(axis=0)):
        names = [features[feature] for feature in np.flatnonzero(gaps[:, place]).tolist()]
        yield (
            stratum.name,
            stratum.subjects[place],
            listed(names, 3),
            f"a missing value in {counted(len(names), 'feature')}",
        )


def _extremes(stratum: Stratum, chosen: pd.DataFrame) -> Iterator[Extreme]:
    """The features with the highest and the lowest lower limits, in pairs."""
    rows = chosen[chosen["stratum"] == stratum.name].reset_index(drop=True).dropna(subset="icc")
    ranked = rows.sort_values(["lower", "icc"], ascending=False, kind="stable").index
    places: dict[int, tuple[str, int]] = {}
    for rank in range(min(_EXTREMES, len(ranked))):
        places.setdefault(ranked[rank], ("Best", rank))
        places.setdefault(ranked[-1 - rank], ("Worst", rank))
    for place, (kind, rank) in places.items():
        values = stratum.values[place]
        yield Extreme(
            stratum.name,
            rows.at[place, "feature"],
            kind,
            rank,
            rows.at[place, "icc"],
            values[~np.isnan(values).any(axis=1)],
        )
