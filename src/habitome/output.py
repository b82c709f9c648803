"""The output folder: files appear whole or not at all, and never in place of an input."""

import hashlib
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from habitome.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

# What a spreadsheet would run as a formula. Plain signed numbers are safe.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*\Z)")
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)", re.IGNORECASE)
_LONGEST_NAME_BYTES = 150


class OutputFolder:
    """Writes the files of one run under `root`, refusing to replace any of `inputs`."""

    def __init__(self, root: str | Path, inputs: Iterable[str | Path] = ()) -> None:
        self.root = Path(root)
        self._inputs: dict[str, list[Path]] = defaultdict(list)
        for path in map(Path, inputs):
            self._inputs[_any_case(path)].append(path)
        self._waiting: dict[Path, Path | None] | None = None  # within `together`: each target's draft; None removes it
        self.root.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """No file changes until all are written, so that neither a full disk nor a second run leaves a mixture."""
        from filelock import FileLock

        with FileLock(self.root / ".lock"):
            waiting: dict[Path, Path | None] = {}
            self._waiting = waiting
            try:
                yield
                for target, draft in waiting.items():
                    _put(draft, target)
            finally:
                self._waiting = None
                for folder in {target.parent for target in waiting}:
                    for leftover in list(folder.glob(".draft-*")):  # those of a run that was killed, too
                        leftover.unlink(missing_ok=True)

    def protect_inputs(self, names: Iterable[str]) -> None:
        """Refuse if writing any of `names` would replace an input."""
        for target in (self.root / name for name in names):
            alike = self._inputs.get(_any_case(target), ())
            if any(path.resolve() == target.resolve() or _same_file(path, target) for path in alike):
                raise InputError(f"{target} is an input of this run. Choose another output folder.")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft path to write to, which becomes `name` when the block, and any `together` around it, ends well."""
        self.protect_inputs([name])
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".draft-{uuid.uuid4().hex[:12]}-{target.name}")
        try:
            with _blaming(target):
                yield draft
            self._settle(draft, target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def remove(self, name: str) -> None:
        """Remove an earlier run's file, which would pass for this run's."""
        self.protect_inputs([name])
        self._settle(None, self.root / name)

    def _settle(self, draft: Path | None, target: Path) -> None:
        if self._waiting is None:
            _put(draft, target)
        else:
            self._waiting[target] = draft

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as draft:
            draft.write_bytes(content)

    def write_json(self, name: str, content: Mapping[str, object]) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False, default=_as_json)
        self.write_bytes(name, f"{text}\n".encode(errors="backslashreplace"))  # a file's name need not be UTF-8

    def write_table(self, name: str, table: "pd.DataFrame") -> None:
        """Write a CSV in which users' text stays text when a spreadsheet opens it."""
        safe = table.rename(columns=_as_text)
        for position, dtype in enumerate(safe.dtypes):
            if dtype.kind == "O":  # as categories, each distinct text is looked at once
                safe.isetitem(position, safe.iloc[:, position].astype("category").map(_as_text, na_action="ignore"))
        with self.writing(name) as draft:
            safe.to_csv(draft, index=False, lineterminator="\n")


def _any_case(path: Path) -> str:
    """macOS takes names that differ in case for one file, and `resolve` does not even them out."""
    return str(path.resolve()).casefold()


def _same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _put(draft: Path | None, target: Path) -> None:
    with _blaming(target):
        if draft is None:
            target.unlink(missing_ok=True)
        else:
            draft.replace(target)


@contextmanager
def _blaming(target: Path) -> Iterator[None]:
    """The system's own message names the draft, or no file at all."""
    try:
        yield
    except OSError as error:
        # Windows refuses to replace a file that a spreadsheet has open.
        remedy = "Close it in other programs" if isinstance(error, PermissionError) else "Make room"
        message = f"{target} cannot be written: {error.strerror or error}. {remedy}, or choose another output folder."
        raise type(error)(message) from error


def _as_json(value: Any) -> object:
    """NumPy's numbers stay numbers, so that they can be read back. Anything else, such as a path, becomes text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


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
