"""Refusals, and the wording that their messages share."""

from collections.abc import Iterable


class InputError(ValueError):
    """Input that cannot be used. The message names the file or value, the cause and the remedy."""


class EmptyLesionError(InputError):
    """No voxel of the lesion is left to analyse."""


def listed(items: Iterable[object], most: int = 8) -> str:
    """Join items for a sentence, cutting a long list short.

    >>> listed("abcd", most=3)
    'a, b, c and 1 more'
    """
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(count: int, noun: str) -> str:
    """A count with its noun.

    >>> counted(1, "lesion"), counted(2500, "lesion")
    ('1 lesion', '2,500 lesions')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
