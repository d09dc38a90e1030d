"""The future of a call."""

from __future__ import annotations

import concurrent.futures
from contextvars import ContextVar
from typing import Any, TypeVar

from . import _wire
from ._call import Call
from ._dispatcher import Dispatcher
from ._job import Job

T = TypeVar("T")

# While a call is pickled, the futures that have been found in it.
found_futures: ContextVar[list[Future[Any]]] = ContextVar("found_futures")


class Future(concurrent.futures.Future[T]):
    """A future that can also be an argument of another call, at any depth."""

    def __init__(self, dispatcher: Dispatcher, call: Call) -> None:
        super().__init__()
        self._dispatcher, self._call = dispatcher, call
        call.on_end = self._end

    @property
    def job(self) -> Job | None:
        """The element that makes the call, or None if the call never reached the controller."""
        self._dispatcher.await_acceptance([self._call])
        job = self._call.job
        return None if job is None else Job(self._dispatcher.connection, job, self._call.index)

    def running(self) -> bool:
        return not self.done() and self._job_state() in ("running", "suspended")

    def cancel(self) -> bool:
        """Cancels the call unless it has started."""
        has_asked = not self.done() and self._dispatcher.cancel([self._call], even_running=False)
        # A worker may have made the call just before it heard of this.
        if has_asked and self._job_state() == "cancelled":
            super().cancel()
        return self.cancelled()

    def terminate(self) -> None:
        """Cancels the call even if it is running. The future is cancelled once it has stopped."""
        self._dispatcher.cancel([self._call], even_running=True)

    def __reduce__(self) -> tuple[Any, ...]:
        found = found_futures.get(None)
        if found is None:
            raise TypeError("a future can be pickled only as part of a call")
        found.append(self)
        return _wire.future_value, (len(found) - 1,)

    def _job_state(self) -> str | None:
        job = None if self._call.job is None else self.job
        return None if job is None else job.why().state

    def _end(self, outcome: _wire.Outcome) -> None:
        if _wire.is_cancellation(outcome):
            super().cancel()
        if not self.set_running_or_notify_cancel():
            return
        has_returned, value = _wire.unpack(outcome)
        if has_returned:
            self.set_result(value)
        else:
            self.set_exception(value)
