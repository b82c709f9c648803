"""Options that take several values after one flag, as in `--modality CT PET`."""

from itertools import takewhile
from pathlib import Path
from typing import Any

from typer.core import TyperCommand


class CommandWithLists(TyperCommand):
    """An option whose metavar ends in ... takes the words up to the next option, or up to the
    manifest.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {
            flag
            for option in self.params
            if (option.metavar or "").endswith("...")
            for flag in option.opts
        }
        flags = {flag for flag in flags if flag.startswith("-")}
        repeated: list[str] = []
        while args:
            word, *args = args
            repeated.append(word)
            if word in flags and args:
                more = list(takewhile(_is_value, args[1:]))
                repeated += [args[0], *(part for value in more for part in (word, value))]
                args = args[1 + len(more) :]
        return super().parse_args(ctx, repeated)


def _is_value(word: str) -> bool:
    is_table = word.lower().endswith((".csv", ".tsv", ".txt", ".xlsx", ".xls"))
    return not (word.startswith("-") or is_table or Path(word, "manifest.csv").is_file())
