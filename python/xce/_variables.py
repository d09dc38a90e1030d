"""Undoing what a call has done to the variables of its interpreter."""

from __future__ import annotations

import inspect
import os

# The earlier value of each variable that the present call has changed.
_earlier: dict[str, str | None] = {}


class _Watched(type(os.environ)):  # type: ignore[misc]
    """Comparing all variables after each call would cost more than a short call does."""

    def __setitem__(self, name: str, value: str) -> None:
        _note(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        _note(name)
        super().__delitem__(name)


def watch() -> None:
    os.environ.__class__ = _Watched


def keep() -> None:
    _earlier.clear()


def restore() -> None:
    for name, value in list(_earlier.items()):
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _earlier.clear()


def _note(name: str) -> None:
    """What a module sets as it is imported stays, since the module is not imported again."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return
        frame = frame.f_back
    _earlier.setdefault(name, os.environ.get(name))
