"""The results of a `map`, in order. A future for each would cost more than a short call does."""

from __future__ import annotations

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, TimeoutError
from itertools import islice
from typing import Any

from . import _wire
from ._call import Call
from ._dispatcher import Dispatcher

# The calls that are handed to the dispatcher at a time.
CHUNK = 500


class Mapping:
    def __init__(
        self,
        dispatcher: Dispatcher,
        calls: Iterator[Call],
        start: Callable[[list[Call]], None],
        *,
        buffersize: int | None,
        progress: bool,
    ) -> None:
        self._dispatcher, self._unstarted, self._start = dispatcher, calls, start
        self._started: deque[Call] = deque()
        self._buffersize = buffersize or sys.maxsize
        self._bar: Any = None
        # The results may be read after the executor has been shut down.
        folder = dispatcher.folder
        self._release = weakref.finalize(self, folder.release) if folder.acquire() else None
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=0, unit="call")
        try:
            self._fill()
        except BaseException:
            self._abandon()
            raise

    def results(self, deadline: float | None) -> Iterator[Any]:
        try:
            while self._started:
                outcome = self._started[0].outcome or self._await_first(deadline)
                if _wire.is_cancellation(outcome):
                    raise CancelledError
                has_returned, value = _wire.unpack(outcome)
                self._started.popleft()
                if not has_returned:
                    raise value
                if self._buffersize < sys.maxsize:
                    self._fill()
                yield value
        finally:
            self._abandon()

    def _fill(self) -> None:
        room = self._buffersize - len(self._started)
        while chunk := list(islice(self._unstarted, min(CHUNK, room))):
            room -= len(chunk)
            if self._bar is not None:
                self._bar.total += len(chunk)
                for call in chunk:
                    call.on_end = self._count
            self._started.extend(chunk)
            self._start(chunk)

    def _count(self, outcome: _wire.Outcome) -> None:
        self._bar.update()

    def _await_first(self, deadline: float | None) -> _wire.Outcome:
        call, changed = self._started[0], self._dispatcher.changed
        with changed:
            while call.outcome is None:
                left = None if deadline is None else deadline - time.monotonic()
                if not changed.wait(left) and call.outcome is None:
                    raise TimeoutError
        return call.outcome

    def _abandon(self) -> None:
        if self._release is not None:
            self._release()
        if self._bar is not None:
            self._bar.n = self._bar.total - sum(call.outcome is None for call in self._started)
            self._bar.close()
        if self._started and not sys.is_finalizing():
            self._dispatcher.cancel(list(self._started), even_running=False)
