"""What the text of one cell means."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

MISSING = frozenset({"", "na", "n/a", "nan", "<na>", "null", ".", "-", "?"}) | frozenset(
    {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)

_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 may be about one, or about a thousand
_WRITTEN_WITH = {
    point: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d{{1,3}})?"
    )
    for point, groups in ((".", ", '"), (",", ". '"))
}
_GUARDED_FORMULA = re.compile(r"\A'(?=[=+@-])")  # the apostrophe that keeps a spreadsheet from running a cell


def tidy(text: str) -> str:
    """Text without what cannot be seen, so that names which look the same are the same."""
    return _GUARDED_FORMULA.sub("", unicodedata.normalize("NFC", text).strip("\0\ufeff\u200b").strip())


def name_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", tidy(name)).casefold().split())


def as_text(value: object) -> str:
    """A typed cell as a person would see it: 7, not 7.0."""
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    return str(value)


def _figure(cell: str) -> str:
    return (
        unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip("\0").lower().removesuffix("%").strip()
    )


def decimal_marks(cells: Iterable[str]) -> frozenset[str]:
    """The decimal marks of those cells that can be read in only one way.

    >>> sorted(decimal_marks(["0,25", "1.234", "7"]))
    [',']
    """
    figures = [figure for figure in map(_figure, cells) if not _EITHER_WAY.fullmatch(figure)]
    return frozenset(
        mark for mark, form in _WRITTEN_WITH.items() if any(mark in one and form.fullmatch(one) for one in figures)
    )


def group_marks(cells: Iterable[str]) -> frozenset[str]:
    """The marks that can only be separating thousands, as the comma of 1,234.5 is."""
    figures = [figure for figure in map(_figure, cells) if figure.count(".") + figure.count(",") > 1]
    return frozenset(
        group
        for point, group in (".,", ",.")
        if any(group in figure and _WRITTEN_WITH[point].fullmatch(figure) for figure in figures)
    )


def read_number(cell: str, decimal: frozenset[str], groups: frozenset[str]) -> float:
    """A number in any usual spelling, given the marks that its neighbours use. ValueError says what is wrong.

    >>> read_number("1 234,5", frozenset(), frozenset()), read_number("12.5%", frozenset(), frozenset())
    (1234.5, 0.125)
    """
    figure = _figure(cell)
    if figure in MISSING or figure == "none":
        return float("nan")
    points = [point for point, form in _WRITTEN_WITH.items() if form.fullmatch(figure)]
    if not points:
        raise ValueError("is not a number. Correct it, or empty the cell")
    if doubtful := _EITHER_WAY.fullmatch(figure):
        mark = doubtful[1]
        if (mark in decimal) == (mark in groups):
            raise ValueError(f"could have decimals or thousands after its '{mark}'. Write it as 1234 or 1.2340")
        points = [point for point in points if (point == mark) == (mark in decimal)]
    digits = Decimal(re.sub(rf"[^\de+{points[0]}-]", "", figure).replace(",", "."))
    return float(digits.scaleb(-2) if cell.endswith(("%", "\N{FULLWIDTH PERCENT SIGN}")) else digits)
