"""Pickling an exception whole. By itself, pickle drops its frames and causes, and calls its class
with arguments that the class may not take."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

import tblib

from ._pickler import Pickler
from .errors import Error

MOST_FRAMES = 100
MOST_CAUSES = 20


class Carrier:
    """Is unpickled as the exception that it carries."""

    def __init__(
        self, error: BaseException, frames: TracebackType | None, depth: int = MOST_CAUSES
    ) -> None:
        self._error, self._frames, self._depth = error, frames, depth

    def __reduce__(self) -> tuple[Any, ...]:
        error, frames = self._error, self._frames
        for _ in range(len(list(traceback.walk_tb(frames))) - MOST_FRAMES):
            frames = frames and frames.tb_next
        link = "__cause__" if error.__suppress_context__ else "__context__"
        earlier = getattr(error, link) if self._depth > 0 else None
        carried = (
            None if earlier is None else Carrier(earlier, earlier.__traceback__, self._depth - 1)
        )
        return _rebuild, (_bare(error), frames and tblib.Traceback(frames), link, carried)


def described(error: BaseException) -> Error:
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    return Error(f"the call raised what cannot be sent: {text:.3000}")


def _bare(error: BaseException) -> bytes:
    """The pickle of the exception alone, by its own rules if they give it back unchanged."""
    with suppress(Exception):
        data = _dumps(error)
        copy = pickle.loads(data)
        if type(copy) is type(error) and str(copy) == str(error):
            return data
    with suppress(Exception):
        data = _dumps(_Reduction(_without_init, (type(error), error.args, vars(error))))
        pickle.loads(data)
        return data
    return _dumps(described(error))


class _Reduction:
    def __init__(self, make: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._reduced = make, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    Pickler(file, is_submitter=False).dump(value)
    return file.getvalue()


def _without_init(
    kind: type[BaseException], args: tuple[object, ...], fields: dict[str, object]
) -> BaseException:
    error = kind.__new__(kind)
    # A built-in base keeps some of its arguments in fields of its own, such as `errno`.
    next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *args)  # type: ignore[misc]
    vars(error).update(fields)
    return error


def _rebuild(bare: bytes, frames: Any, link: str, earlier: BaseException | None) -> BaseException:
    error: BaseException = pickle.loads(bare)
    # A frozen dataclass refuses a plain assignment.
    object.__setattr__(error, link, earlier)
    return error.with_traceback(frames and frames.as_traceback())
