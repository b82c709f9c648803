"""Finished lesions on disk, each under a key made from everything that could change it."""

import dataclasses
import hashlib
import io
import logging
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from habitome.output import OutputFolder

Summary: TypeAlias = dict[str, NDArray[Any]]

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("numpy", "scipy", "numba", "SimpleITK", "scikit-learn", "nibabel", "pydicom")
_CHECKSUM_BYTES = 32


@cache
def code_version() -> str:
    """A digest of the code that computes results, so that neither an upgrade nor an edit is served old ones."""
    sources = sorted(_PACKAGE.rglob("*.py"), key=Path.as_posix)
    texts = [file.read_text("utf-8") for file in sources if file.parent.name not in ("cli", "report")]
    return key_of([texts, [version(library) for library in _LIBRARIES]])


def key_of(value: object) -> str:
    """A digest of nested settings that is the same in every process."""
    return hashlib.sha256(repr(_plain(value)).encode()).hexdigest()


def _plain(value: object) -> object:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float):
        return int(value) if float(value).is_integer() else float(value)
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.metadata.get("in_key", True)]
        return type(value).__name__, _plain({name: getattr(value, name) for name in names})
    raise TypeError(f"A {type(value).__name__} cannot be part of a task's settings.")


class Kept:
    """A folder of summaries. Each is written whole, so any number of runs may share it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._warned = False

    def has(self, key: str) -> bool:
        return (self.root / key[:2] / key).is_file()

    def read(self, key: str) -> Summary | None:
        """The summary, or None if it is absent or damaged."""
        try:
            content = (self.root / key[:2] / key).read_bytes()
        except OSError:
            return None
        archive = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, archive):
            return None
        with np.load(io.BytesIO(archive)) as arrays:
            return dict(arrays)

    def write(self, key: str, summary: Summary) -> None:
        """Keep the summary if the disk allows. The run does not depend on it."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **summary)  # type: ignore[arg-type]
        archive = buffer.getvalue()
        try:
            OutputFolder(self.root).write_bytes(f"{key[:2]}/{key}", _checksum(key, archive) + archive)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logging.getLogger(__name__).warning(f"Finished lesions cannot be kept in {self.root}: {error}")


def _checksum(key: str, archive: bytes) -> bytes:
    return hashlib.sha256(key.encode() + archive).digest()
