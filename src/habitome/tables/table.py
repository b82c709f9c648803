"""A table that has been read: its columns by name, as text, numbers or outcomes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from habitome.errors import InputError, listed
from habitome.tables.cells import MISSING, as_text, decimal_marks, group_marks, name_key, read_number, tidy

_SAMPLE = 50
_PLAIN_OUTCOMES = {"1": "1", "true": "1", "yes": "1", "0": "0", "false": "0", "no": "0"}


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """Cells are kept as they were written until a column is asked for, so `007` stays `007`.

    Columns match whatever their case and stray spaces. `row_numbers` are the rows' places in the file, for messages.
    `thousands` are the marks that some column uses between thousands. `doubt` says so if the encoding was a guess.
    """

    name: str
    columns: tuple[str, ...]
    cells: Sequence[NDArray[Any]]
    row_numbers: NDArray[np.int64]
    path: Path | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    decimal_commas: bool = False
    thousands: frozenset[str] = frozenset()
    doubt: str = ""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def has(self, column: str) -> bool:
        return name_key(column) in self._positions

    def heading(self, column: str) -> str:
        """The column's name as the table spells it."""
        return self.columns[self._position(column)]

    def headings(self, columns: Iterable[str]) -> list[str]:
        """The headings of columns that are named one by one, or several at once with commas."""
        names = [name for column in columns for name in ([column] if self.has(column) else column.split(","))]
        return list(dict.fromkeys(map(self.heading, names)))

    def text(self, column: str) -> pd.Series:
        """The column as stripped text; "" where it is empty."""
        codes, values = self._distinct(column)
        return pd.Series(np.array(values, dtype=object)[codes], dtype=object, name=self.heading(column))

    def groups(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        """Each row's group (-1 where empty) and the groups' names, in natural order. Case makes no difference."""
        codes, values = self._distinct(column)
        spellings = {name_key(value): value for value in sorted(values, reverse=True) if value}
        keys = sorted(spellings, key=_natural)
        places = {key: place for place, key in enumerate(keys)}
        return np.array([places.get(name_key(value), -1) for value in values])[codes], [spellings[key] for key in keys]

    def numbers(self, column: str) -> NDArray[np.float64]:
        """The column as finite numbers; NaN where it is missing. 12.5% is 0.125."""
        values = self._plain_numbers(self.cells[self._position(column)])
        if values is None:
            values = self._written_numbers(column)
        if np.isinf(values).any():
            raise self._refusal(column, np.isinf(values), "is infinite. Correct it, or empty the cell")
        return values

    def holds_numbers(self, column: str) -> bool:
        """Whether the column is meant as numbers: it has filled cells, and at least half of the first are numbers."""
        cells = self.cells[self._position(column)]
        if cells.dtype.kind != "T":
            return cells.dtype.kind != "b" and not np.isnan(cells).all()
        filled = (cell for cell in cells if cell.lower() not in MISSING and cell.lower() != "none")
        sample = list(islice(filled, _SAMPLE))
        if self._plain_numbers(np.array(sample, dtype=cells.dtype)) is not None:
            return bool(sample)
        return 2 * sum(map(_is_number, sample)) >= len(sample)

    def outcomes(self, column: str, positive: object = None) -> NDArray[np.float64]:
        """The column as 1 (the event), 0 and NaN. 0/1, true/false and yes/no are read; others need `positive`."""
        codes, values = self._distinct(column)
        keys = [_outcome_key(value) for value in values]
        missing = MISSING - {"-"} if "+" in keys else MISSING
        levels = {key: value for key, value in zip(keys, values, strict=True) if key not in missing}
        held = f"{self.name}: the outcome column '{column}' holds {listed(map(repr, levels.values())) or 'nothing'}."
        held += self.doubt
        if len(levels) > 2:
            raise InputError(f"{held} An outcome has two values: correct the others, or empty their cells.")
        if positive is None and not set(levels) <= {"0", "1"}:
            raise InputError(f"{held} Say which is the event with --positive.")
        event = "1" if positive is None else _outcome_key(as_text(positive))
        if positive is not None and event not in levels:
            raise InputError(f"{held} Give one of these to --positive, not {positive!r}.")
        return np.array([np.nan if key in missing else float(key == event) for key in keys])[codes]

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, column in enumerate(self.columns):
            positions.setdefault(name_key(column), []).append(position)
        return positions

    def _position(self, column: str) -> int:
        if not isinstance(column, str):
            raise InputError(f"Give a column's name as text, not as {type(column).__name__}.")
        alike = self._positions.get(name_key(column), [])
        found = [position for position in alike if self.columns[position] == column] or alike
        if not found:
            raise InputError(
                f"{self.name} has no column '{column}'. Its columns are {listed(self.columns, 20)}.{self.doubt}"
            )
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} columns named '{column}'. Give each its own name.")
        return found[0]

    def _distinct(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        codes, values = pd.factorize(self.cells[self._position(column)].astype(object), use_na_sentinel=False)
        return codes, [tidy(as_text(value)) for value in values]

    def _plain_numbers(self, cells: NDArray[Any]) -> NDArray[np.float64] | None:
        """The quick way, for columns written as a program would write them."""
        if cells.dtype.kind != "T":
            return cells.astype(float)
        odd = np.strings.strip(cells, "0123456789eE+-%" + ("," if self.decimal_commas else ".")) != ""
        odd |= (cells == "") | (cells == "-") | (cells == ".")
        if not all(cell.lower() in MISSING for cell in cells[odd].tolist()):
            return None
        written = np.strings.replace(cells, ",", ".") if self.decimal_commas else cells.copy()
        if (np.strings.endswith(cells, "%") | odd).all():
            written = np.strings.replace(written, "%", "e-2")
        written[odd] = "nan"
        with suppress(ValueError), np.errstate(over="ignore"):
            return written.astype(float)
        return None

    def _written_numbers(self, column: str) -> NDArray[np.float64]:
        codes, cells = self._distinct(column)
        decimal = decimal_marks(cells) or frozenset("," if self.decimal_commas else ".")
        groups = group_marks(cells) | (self.thousands - decimal)
        values = np.empty(len(cells))
        for code, cell in enumerate(cells):
            try:
                values[code] = read_number(cell, decimal, groups)
            except ValueError as error:
                raise self._refusal(column, codes == code, str(error)) from None
        percent = np.array([cell.endswith("%") for cell in cells])
        if percent.any() and (bare := ~percent & (abs(values) > 1)).any():
            raise self._refusal(column, bare[codes], "has no % sign, unlike others. Write them all in one way")
        return values[codes]

    def _refusal(self, column: str, wrong: NDArray[np.bool_], cause: str) -> InputError:
        row = int(wrong.argmax())
        cell = str(self.cells[self._position(column)][row])[:60]
        doubt = "" if cell.isascii() else self.doubt
        return InputError(f"{self.name}, row {self.row_numbers[row]}, column '{column}': {cell!r} {cause}.{doubt}")


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _is_number(cell: str) -> bool:
    try:
        read_number(cell, frozenset(".,"), frozenset())
    except ValueError:
        return False
    return True


def _outcome_key(cell: str) -> str:
    """One spelling for each value: Yes, TRUE and 1.0 are all "1"."""
    key = name_key(cell)
    with suppress(ValueError):
        key = as_text(read_number(key, frozenset("."), frozenset())) or key
    return _PLAIN_OUTCOMES.get(key, key)
