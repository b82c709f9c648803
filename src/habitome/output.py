"""The output folder: files appear whole or not at all, and never in place of an input."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from habitome.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from filelock import BaseFileLock

# What a spreadsheet would run as a formula. Plain signed numbers are safe.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*\Z)")
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)", re.IGNORECASE)
_LONGEST_NAME_BYTES = 150


class OutputFolder:
    """Writes the files of one run under `root`, refusing to replace any of `inputs`."""

    def __init__(self, root: str | Path, inputs: Iterable[str | Path] = ()) -> None:
        self.root = Path(root)
        self.inputs = frozenset(Path(path).resolve() for path in inputs)
        self.root.mkdir(parents=True, exist_ok=True)

    def lock(self) -> "BaseFileLock":
        """Hold this while saving, so that two runs on one folder leave the files of one, not a mixture."""
        from filelock import FileLock

        return FileLock(self.root / ".lock")

    def protect_inputs(self, names: Iterable[str]) -> None:
        """Refuse if writing any of `names` would replace an input."""
        for name in names:
            if (self.root / name).resolve() in self.inputs:
                raise InputError(f"{self.root / name} is an input of this run. Choose another output folder.")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft path to write to, which becomes `name` when the block ends well."""
        self.protect_inputs([name])
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".draft-{uuid.uuid4().hex[:12]}-{target.name}")
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as draft:
            draft.write_bytes(content)

    def write_json(self, name: str, content: Mapping[str, object]) -> None:
        self.write_bytes(name, json.dumps(content, indent=2, ensure_ascii=False, default=str).encode() + b"\n")

    def write_table(self, name: str, table: "pd.DataFrame") -> None:
        """Write a CSV in which users' text stays text when a spreadsheet opens it."""
        safe = table.rename(columns=_as_text)
        for position, dtype in enumerate(safe.dtypes):
            if dtype.kind == "O":  # as categories, each distinct text is looked at once
                safe.isetitem(position, safe.iloc[:, position].astype("category").map(_as_text, na_action="ignore"))
        with self.writing(name) as draft:
            safe.to_csv(draft, index=False, lineterminator="\n")


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def file_name(text: str) -> str:
    """A user's text as one file name that is valid everywhere. Different texts give different names.

    >>> file_name("STS 008"), file_name("../a")
    ('STS 008', '%2E.%2Fa')
    """
    name = re.sub(r'[%<>:"/\\|?*\x00-\x1f]', lambda match: quote(match[0], safe=""), text)
    if name.startswith(".") or _RESERVED_ON_WINDOWS.match(name):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        name = f"{name[:30]}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return name


def digest(path: str | Path) -> str:
    """SHA-256 of a file's content; for a folder, of the contents of its files, whatever their names."""
    path = Path(path)
    if path.is_dir():
        parts = sorted(digest(file) for file in path.rglob("*") if file.is_file())
        return hashlib.sha256("".join(parts).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
