"""Plain values as bytes and back, without pickle, so that a kept file can run no code.

A plain value is made of numbers, text, arrays, tuples, dictionaries, and Habitome's own dataclasses
and named tuples. Its structure is one line of JSON, after which come the bytes of its arrays.
"""

import dataclasses
import io
import json
from importlib import import_module
from typing import Any

import numpy as np

from habitome.arrays import Array


def packed(value: object) -> bytes:
    """The value as bytes. Lists come back as tuples.

    >>> unpacked(packed({"sizes": (np.arange(2), None)}))
    {'sizes': (array([0, 1]), None)}
    """
    arrays: list[Array] = []
    buffer = io.BytesIO()
    buffer.write(json.dumps(_structure(value, arrays)).encode() + b"\n")
    for array in arrays:
        np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def unpacked(content: bytes) -> Any:
    buffer = io.BytesIO(content)
    return _rebuilt(json.loads(buffer.readline()), buffer)


def _structure(value: Any, arrays: list[Array]) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        arrays.append(np.frombuffer(value, np.uint8))
        return {"bytes": None}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": None}
    if isinstance(value, dict):
        return {"dict": _structure(list(value.items()), arrays)}
    if _is_record(kind := type(value)):
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        fields = {name: _structure(getattr(value, name), arrays) for name in names}
        return {"record": [kind.__module__, kind.__name__], "fields": fields}
    if isinstance(value, list | tuple):
        return [_structure(item, arrays) for item in value]
    raise TypeError(f"A {kind.__name__} is not a plain value, so it cannot be kept.")


def _rebuilt(structure: Any, arrays: io.BytesIO) -> Any:
    match structure:
        case list():
            return tuple(_rebuilt(item, arrays) for item in structure)
        case {"array": _}:
            return np.load(arrays)
        case {"bytes": _}:
            return np.load(arrays).tobytes()
        case {"dict": pairs}:
            return dict(_rebuilt(pairs, arrays))
        case {"record": [module, name], "fields": fields}:
            kind = getattr(import_module(module), name) if _is_ours(module) else None
            if not (kind and _is_record(kind)):
                raise ValueError(f"{module}.{name} is not a plain value.")
            return kind(**{field: _rebuilt(item, arrays) for field, item in fields.items()})
    return structure


def _is_record(kind: type) -> bool:
    return _is_ours(kind.__module__) and (
        dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    )


def _is_ours(module: str) -> bool:
    return module.startswith("habitome.") and "__" not in module
