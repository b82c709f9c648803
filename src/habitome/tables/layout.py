"""Where a table lies in a file: its separator, its header and its rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from habitome.errors import InputError
from habitome.tables.cells import name_key, tidy

MAX_CELLS = 50_000_000
TOP_ROWS = 60  # the header is looked for among these

_CELLS_AT_A_TIME = 100_000
_TEXT = np.dtypes.StringDType()
_UNNAMED = re.compile(r"(Unnamed: \d+)?")
_SUMMARY = frozenset({"total", "totals", "grand total", "sum", "mean", "average", "合计", "总计"})

Rows = Sequence[list[str]]
Cells = tuple[tuple[str, ...], list[NDArray[Any]], NDArray[np.int64]]


def split_lines(lines: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[list[str]]:
    if separator == " ":
        lines = map(str.strip, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def find_separator(lines: Sequence[str], expected: frozenset[str]) -> str:
    """The separator that shows the expected names, or else gives most lines the same number of cells."""

    def merit(separator: str) -> tuple[int, bool, int]:
        rows = [row for row in split_lines(lines, separator, strict=False) if any(row)] or [[]]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        return names_found(rows, expected), width > 1 and separator != " ", count if width > 1 else 0

    return max("\t;,| ", key=merit)


def names_found(rows: Rows, expected: frozenset[str]) -> int:
    return max((len(expected.intersection(map(name_key, row))) for row in rows), default=0) if expected else 0


def find_header(top: Rows, expected: frozenset[str]) -> int:
    """The row with most of the expected names, or else the first that is about as full as any."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in top]
    nearly_full = max(max(filled) - 1, min(max(filled), 2))
    return max(range(len(top)), key=lambda row: (names_found([top[row]], expected), min(filled[row], nearly_full)))


def read_grid(rows: Iterator[list[str]], name: str, expected: frozenset[str], *, row_names: bool = False) -> Cells:
    """Column names, their cells and the row numbers. With `row_names`, rows may start with R's unheaded label."""
    top = list(islice(rows, TOP_ROWS))
    if not any(cell.strip() for row in top for cell in row):
        raise InputError(f"{name} is empty. Export the table again.")
    place = find_header(top, expected)
    header, body = [tidy(cell) for cell in top[place]], top[place + 1 :]
    if row_names and _starts_with_labels([row for row in body if any(row)], len(header)):
        header.insert(0, "")
    cells, numbers = _read_body(chain(body, rows), name, len(header), first=place + 2)
    if not len(numbers):
        raise InputError(f"{name} has a header but no rows. Export the table again.")
    if name_key(next(cell for cell in cells[-1] if cell)).rstrip(":") in _SUMMARY:
        raise InputError(f"{name}, row {numbers[-1]}: this is a row of totals, not a patient. Delete it.")
    kept = {
        position: title or f"column {position + 1}"
        for position, title in enumerate(header)
        if not _UNNAMED.fullmatch(title) or (position and title == "" and (cells[:, position] != "").any())
    }
    return tuple(kept.values()), [cells[:, position] for position in kept], numbers


def _starts_with_labels(body: Rows, width: int) -> bool:
    longer = all(len(row) == width + 1 for row in body) and any(row[-1] for row in body)
    return longer and len({row[0] for row in body}) == len(body)


def _read_body(rows: Iterator[list[str]], name: str, width: int, first: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Cells go into NumPy's packed strings a block at a time: Python strings would take four times the memory."""
    blocks, numbers, size = [np.empty((0, width), _TEXT)], [np.empty(0, np.int64)], 0
    while chunk := list(islice(rows, _CELLS_AT_A_TIME // width + 1)):
        even = [row if len(row) == width else _fit(row, width, name, first + at) for at, row in enumerate(chunk)]
        block = np.strings.strip(np.array(even, dtype=_TEXT))
        filled = np.flatnonzero((block != "").any(axis=1))
        blocks.append(block if len(filled) == len(block) else block[filled])
        numbers.append(first + filled)
        first += len(chunk)
        size += block.size
        require_size(size, name)
    return np.concatenate(blocks), np.concatenate(numbers)


def _fit(row: list[str], width: int, name: str, number: int) -> list[str]:
    if any(cell.strip() for cell in row[width:]):
        raise InputError(
            f"{name}, row {number}: {len(row)} cells lie under a header of {width}. "
            "Name every column, and put quotes round any value that holds the separator."
        )
    return row[:width] + [""] * (width - len(row))


def require_size(cells: int, name: str) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{name} has more than {MAX_CELLS:,} cells. Keep only the columns that you need.")
