"""How each patient's follow-up ended: in the event, in a competing one, or by censoring."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from habitome.arrays import Array, Floats
from habitome.errors import InputError, listed
from habitome.tables.cells import as_text, missing_among
from habitome.tables.table import Table, outcome_key

_CENSORED = frozenset(
    {
        "0",
        "censored",
        "censor",
        "alive",
        "none",
        "ned",
        "no event",
        "event free",
        "event-free",
        "lost",
    }
    | {"disease free", "disease-free", "lost to follow-up", "lost to follow up"}
)
_COMPETING_CODES = {"0", "1", "2"}  # as R codes them
_COMPETING_WORDS = re.compile(r"\b(dead|death|died|deceased|competing)\b")
_NAMES_NO_EVENT = re.compile(r"(0\W*)?(?:censor|cnsr|alive)", re.IGNORECASE)


class Statuses(NamedTuple):
    """`events` are 1, 0 and NaN.

    `event` and `competing` are the values' names, where the column alone does not say.
    """

    events: Floats
    is_competing: Array
    event: str | None
    competing: tuple[str, ...]


def read_statuses(
    table: Table, column: str, positive: object, competing: Sequence[object] = ()
) -> Statuses:
    """Beside a usual word for censoring, a third value competes with the event if it is a 2 or
    names a death.
    """
    codes, texts = table.distinct(column)
    keys = [outcome_key(text) for text in texts]
    missing = missing_among(keys)
    levels = {key: text for key, text in zip(keys, texts, strict=True) if key not in missing}
    held = (
        f"{table.name}: the outcome column '{column}' holds "
        f"{listed(map(repr, levels.values())) or 'nothing'}."
    )
    if positive is None and not (set(levels) <= {"0", "1"} or set(levels) == _COMPETING_CODES):
        raise InputError(f"{held}{table.doubt} Say which is the event with --positive.")
    hint = _NAMES_NO_EVENT.search(column)
    if positive is None and hint and not hint[1]:  # "0 = alive" leaves no doubt
        raise InputError(
            f"{held} By its name, 1 or yes may mean censored. Say which is the event with "
            "--positive."
        )
    event = "1" if positive is None else outcome_key(as_text(positive))
    named = [outcome_key(as_text(value)) for value in competing]
    if positive is not None and event not in levels:
        raise InputError(f"{held}{table.doubt} Give one of these to --positive, not {positive!r}.")
    if event in named or not set(named) <= set(levels):
        raise InputError(
            f"{held}{table.doubt} Give --competing one of these that is not the event."
        )
    others = named or _competing_among(set(levels) - {event}, event, held)
    events = np.array([np.nan if key in missing else float(key == event) for key in keys])
    event_name = levels[event] if positive is not None or others else None
    return Statuses(
        events[codes],
        np.isin(keys, others)[codes],
        event_name,
        tuple(levels[key] for key in others),
    )


def _competing_among(values: Collection[str], event: str, held: str) -> list[str]:
    """A lone value beside the event is censoring, whatever it is called."""
    others = sorted(set(values) - _CENSORED)
    if len(values) < 2:
        return []
    is_coded = set(values) <= _COMPETING_CODES
    if _COMPETING_WORDS.search(event) and any(map(_COMPETING_WORDS.fullmatch, others)):
        raise InputError(
            f"{held} Write every death that is the event alike, or name the others with "
            "--competing."
        )
    if len(others) == len(values) or not (is_coded or all(map(_COMPETING_WORDS.search, others))):
        raise InputError(
            f"{held} Name each competing event with --competing, and the rest will count as "
            "censored. If none competes, write all censored patients alike, and empty the cells "
            "that are not known."
        )
    return others
