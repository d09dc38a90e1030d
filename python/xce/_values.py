"""Python's values as the table of job options reads them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Protocol, Union, runtime_checkable

from .errors import InvalidError


@runtime_checkable
class HasReference(Protocol):
    """A job or an element, which `after_ok` and its kin take."""

    @property
    def reference(self) -> str: ...


Word = Union[str, bytes, "os.PathLike[str]"]
Scalar = Union[Word, float, timedelta, datetime, HasReference]
Value = Union[Scalar, Iterable[Scalar], None]
Values = Union[Value, Mapping[str, Scalar]]


def spelt(options: Mapping[str, object]) -> list[tuple[str, bytes | str]]:
    """Gives text as bytes, as a command line has it, and all else as JSON."""
    return [(name, _spelling(name, value)) for name, value in options.items() if value is not None]


def _spelling(name: str, value: object) -> bytes | str:
    if name == "begin" and isinstance(value, (int, float, timedelta)):
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        return f"+{round(seconds * 1000)}ms".encode()
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsencode(value)
    if isinstance(value, Mapping):
        return json.dumps({key: _text(item) for key, item in value.items()})
    return json.dumps(value, default=_plain)


def _text(value: object) -> str:
    if value is None:
        raise InvalidError("a variable, a label or a resource needs a value, and not None")
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)


def _plain(value: object) -> object:
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, datetime):
        return value.astimezone().isoformat()
    if isinstance(value, HasReference):
        return value.reference
    if isinstance(value, range) and len(value) > 1:
        return f"{min(value[0], value[-1])}-{max(value[0], value[-1])}:{abs(value.step)}"
    if isinstance(value, Iterable):
        return list(value)
    # This is how NumPy's numbers become Python's.
    if hasattr(value, "item"):
        return value.item()
    raise TypeError(f"a job option cannot be a {type(value).__name__}")
