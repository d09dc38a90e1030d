"""Typed access to the JSON of an answer."""

from __future__ import annotations

from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin, get_type_hints

_types_of = cache(get_type_hints)


class Record:
    """A field is converted when it is read, so a long listing costs little more than its JSON."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def to_dict(self) -> dict[str, Any]:
        """The fields as `xcectl --json` prints them."""
        return dict(self._fields)

    # A type checker that saw this method would accept any misspelt field.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            kind = _types_of(type(self)).get(name)
            if kind is None:
                raise AttributeError(f"{type(self).__name__} has no field {name!r}")
            return _convert(kind, self._fields.get(name))

    def __dir__(self) -> list[str]:
        return [*type(self).__annotations__, "to_dict"]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._fields == self._fields

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._fields.items() if value is not None]
        return f"{type(self).__name__}({', '.join(given)})"


@cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _convert(kind: Any, value: Any) -> Any:
    if value is None or kind in (int, float, str, bool):
        return value
    origin, arguments = _parts_of(kind)
    if origin is Union:
        return _convert(arguments[0], value)
    if origin is list:
        return [_convert(arguments[0], item) for item in value]
    if origin is dict:
        return {name: _convert(arguments[1], item) for name, item in value.items()}
    if kind is datetime:
        return datetime.fromisoformat(value.replace("Z", "+00:00"))
    if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Record):
        return kind(value)
    return value
