"""What an executor and its helpers say to each other, as the inputs and results of jobs."""

from __future__ import annotations

import pickle
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import Any, Optional, Union

from . import _payloads
from .errors import CallFailedError

# How many seconds calls wait for a controller to come back, before their futures fail.
PATIENCE = 3600

# How a call ended: the payload of `(has_returned, value or exception)`, or XCE's own exception.
Outcome = Union[bytes, BaseException]
# A future among a call's arguments: its outcome if that is known, or else its job and index.
Source = Union[Outcome, tuple[int, int]]
# An element's input: the call's identity under a key, the function unless it is the job's, the
# arguments, and the list of sources.
Request = tuple[Optional[bytes], Optional[bytes], bytes, Optional[bytes]]

# In a helper, the values of the futures among the arguments that are being unpickled.
future_values: ContextVar[list[Any]] = ContextVar("future_values")


def future_value(position: int) -> Any:
    """A future is pickled as a call of this function."""
    return future_values.get()[position]


def encode(request: Request) -> bytes:
    return pickle.dumps(request)


def decode(data: bytes) -> Request:
    request: Request = pickle.loads(data)
    return request


def outcome_of(job: int, index: int, ended: bytes | tuple[str, str]) -> Outcome:
    return ended if isinstance(ended, bytes) else CallFailedError(f"{job}_{index}", *ended)


def is_cancellation(outcome: Outcome) -> bool:
    is_by_controller = isinstance(outcome, CallFailedError) and outcome.reason == "cancelled"
    return is_by_controller or isinstance(outcome, CancelledError)


def unpack(outcome: Outcome) -> tuple[bool, Any]:
    """Whether the call returned, and its value or else its exception."""
    if isinstance(outcome, BaseException):
        return False, outcome
    try:
        has_returned, value = _payloads.load(outcome)
    except Exception as error:
        return False, error
    return has_returned, value
