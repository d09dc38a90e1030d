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
            if self._is_submitter:
                _own_classes.add(obj)
            make, arguments, state, _, _, set_state = reduced
            return make, arguments, (set_state, state), None, None, _fill_class
        return reduced


def is_by_value(reduced: object) -> bool:
    return isinstance(reduced, tuple) and len(reduced) == 6


def _fill_class(cls: type, filling: tuple[Callable[[type, object], None], object]) -> None:
    """A class that comes back must not get the copies of its methods, whose globals are frozen."""
    if cls not in _own_classes:
        set_state, state = filling
        set_state(cls, state)
