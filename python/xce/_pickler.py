"""Cloudpickle, with true tracebacks, and with results that leave the submitter's classes alone."""

from __future__ import annotations

import marshal
import pickle
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

# The classes that this process has sent by value with its calls.
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
# The classes that have come from another process, with the members that each had while empty.
_copies: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: object, is_submitter: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._is_submitter = is_submitter

    def reducer_override(self, obj: object) -> Any:
        # Cloudpickle drops the name of the file, without which a traceback shows no source.
        if type(obj) is CodeType:
            return marshal.loads, (marshal.dumps(obj),)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and is_by_value(reduced):
            if self._is_submitter and obj not in _copies:
                _own_classes.add(obj)
            make, arguments, state, _, _, set_state = reduced
            return make, arguments, (set_state, state), None, None, _fill_class
        return reduced


def is_by_value(reduced: object) -> bool:
    return isinstance(reduced, tuple) and len(reduced) == 6


def _fill_class(cls: type, filling: tuple[Callable[[type, object], None], Any]) -> None:
    """A class that comes back must not get the copies of its methods, whose globals are frozen."""
    if cls in _own_classes:
        return
    set_state, state = filling
    # Cloudpickle reuses a copy, which has whatever earlier calls have added to it.
    for name in vars(cls).keys() - _copies.setdefault(cls, set(vars(cls))) - state[0].keys():
        delattr(cls, name)
    set_state(cls, state)
