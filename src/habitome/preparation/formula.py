"""How a channel is derived from the phases of a dynamic study: a difference, or a ratio of such."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.preparation.modality import modality_name

_NAME = r"([^-=/()+*]+)"
_TERM = rf"\s*(?:\({_NAME}-{_NAME}\)|{_NAME})\s*"
_DIFFERENCE = re.compile(rf"\s*\(?{_NAME}-{_NAME}\)?\s*")
_RATIO = re.compile(f"{_TERM}/{_TERM}")
LEAST_DENOMINATOR = 0.1  # of its typical size in the lesion


@dataclass(frozen=True)
class Formula:
    """Each part is one modality, or one less another. A difference has no denominator.

    >>> formula = Formula.parse("(post - pre) / pre")
    >>> str(formula), formula.operands
    ('(POST - PRE) / PRE', ('PRE', 'POST'))
    """

    numerator: tuple[str, ...]
    denominator: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Formula":
        if parts := _DIFFERENCE.fullmatch(text) or _RATIO.fullmatch(text):
            groups = parts.groups()
            numerator, denominator = (
                tuple(map(modality_name, filter(None, part))) for part in (groups[:3], groups[3:])
            )
            if all(numerator + denominator):
                return cls(numerator, denominator)
        raise InputError(
            f"{text.strip()!r} is not a formula. Write POST - PRE, or a ratio such as (POST - "
            "PRE) / PRE, with _ for any hyphen in a modality's name."
        )

    @property
    def operands(self) -> tuple[str, ...]:
        """The baseline comes first: what is subtracted, or else divided by."""
        return tuple(
            dict.fromkeys([*self.numerator[1:], *self.denominator[::-1], self.numerator[0]])
        )

    def evaluate(self, images: Mapping[str, Array], lesion: Array) -> Array:
        """A denominator near zero is held away from it,
        or noise would give ratios without bound.
        """
        values = _value(self.numerator, images)
        if self.denominator:
            below = _value(self.denominator, images)
            least = LEAST_DENOMINATOR * float(np.mean(np.abs(below[lesion])))
            if not least:
                raise InputError(
                    f"{' - '.join(self.denominator)} is zero in the lesion, so {self} is undefined."
                )
            values /= np.where(np.abs(below) < least, np.copysign(least, below), below)
        return values.astype(np.float32)

    def __str__(self) -> str:
        if not self.denominator:
            return " - ".join(self.numerator)
        parts = (self.numerator, self.denominator)
        return " / ".join(
            f"({' - '.join(names)})" if len(names) > 1 else names[0] for names in parts
        )


def _value(names: tuple[str, ...], images: Mapping[str, Array]) -> Array:
    first, *subtracted = (images[name].astype(float) for name in names)
    return first - subtracted[0] if subtracted else first


def named_formula(text: str) -> tuple[str, Formula]:
    """The two sides of NAME = FORMULA."""
    name, _, formula = text.partition("=")
    if not (modality_name(name) and formula):
        raise InputError(
            f"--derive takes a name and a formula, such as SUB=POST-PRE, not {text!r}."
        )
    return modality_name(name), Formula.parse(formula)
