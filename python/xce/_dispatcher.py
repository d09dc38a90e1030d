"""The two threads that send an executor's calls and receive their outcomes."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import suppress

from . import _native, _submission, _wire
from ._call import Call, Work
from ._folder import Folder
from .errors import ConflictError, Error

ECHO_INTERVAL = 0.25
WAITING_STATES = ["pending", "held"]


class Dispatcher:
    """Calls that are made while a submission is on its way go into the next one together."""

    def __init__(
        self, connection: _native.Connection, patient: _native.Connection, folder: Folder
    ) -> None:
        """The threads use `patient`, which waits long for a controller. Callers should not."""
        self.connection, self._patient, self.folder = connection, patient, folder
        lock = threading.RLock()
        # This is notified whenever calls have been accepted or have ended.
        self.changed = threading.Condition(lock)
        self._has_work = threading.Condition(lock)
        self._queue: deque[Call] = deque()
        self._open: set[Call] = set()
        # Under a key, several calls may stand for one element.
        self._sent: dict[int, dict[int, list[Call]]] = {}
        self._announcing = 0
        self.pid = os.getpid()
        self._has_warned = False
        self.next_index = 0
        self.is_closing = False
        self._finished = threading.Event()
        self._watch = patient.watch()
        self._sender = threading.Thread(target=self._send, name="xce-send", daemon=True)
        self._sender.start()
        threading.Thread(target=self._receive, name="xce-receive", daemon=True).start()

    def add(self, calls: list[Call]) -> None:
        """Sends the calls that have no job, and watches those of an earlier process."""
        with self.changed:
            if self.is_closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._open.update(calls)
            earlier = defaultdict(list)
            for call in calls:
                if call.job is None:
                    self._enqueue(call)
                else:
                    earlier[call.job].append(call)
            for job, some in earlier.items():
                self._follow(job, some)
            self._has_work.notify()

    def await_acceptance(self, calls: Iterable[Call]) -> None:
        with self.changed:
            for call in calls:
                while call.is_unsent and self._may_await_sender():
                    self.changed.wait()

    def await_all_but(self, calls: list[Call], most_jobs: int) -> None:
        """Waits until the calls that have not ended lie in no more than this many jobs."""
        self.await_acceptance(calls)
        jobs = sorted({call.job for call in calls if call.job is not None})
        oldest = set(jobs[:-most_jobs])
        with self.changed:
            for call in calls:
                while call.job in oldest and call.outcome is None:
                    # The end of another executor's call notifies only that executor.
                    self.changed.wait(ECHO_INTERVAL)

    def cancel(self, calls: list[Call], even_running: bool) -> int:
        """Returns how many calls it has cancelled. Those that were sent end a little later."""
        with self.changed:
            # A submission that is on its way cannot be called back.
            while self._may_await_sender() and any(it.is_taken and it.is_unsent for it in calls):
                self.changed.wait()
            unsent = [call for call in calls if call.is_unsent and not call.is_taken]
            ended = self._record([(call, CancelledError()) for call in unsent])
            by_job = defaultdict(list)
            for call in calls:
                if call.job is not None and call.outcome is None:
                    by_job[call.job].append(call.index)
            targets = []
            for job, indexes in by_job.items():
                is_whole = len(indexes) == len(self._sent[job]) and not self.folder.is_kept
                targets += [str(job)] if is_whole else [f"{job}_{index}" for index in indexes]
        self._announce(ended)
        count, states = len(unsent), [] if even_running else WAITING_STATES
        # The newest go first, or a call could start because the one that it waits for is cancelled.
        targets.sort(key=lambda target: int(target.partition("_")[0]), reverse=True)
        if targets:
            count += self.connection.control(_native.Verb("cancel"), targets, states)[0]
        return count

    def shut_down(self, wait: bool, cancel_waiting: bool = False) -> None:
        """Takes no more calls. The threads end once every call has."""
        if os.getpid() != self.pid:
            return
        with self.changed:
            self.is_closing = True
            self._has_work.notify()
            calls = list(self._open)
        if cancel_waiting:
            self.cancel(calls, even_running=False)
        if wait:
            self._finished.wait()

    def terminate(self, spare_watched: bool) -> None:
        if os.getpid() != self.pid:
            return
        self.shut_down(wait=False)
        if spare_watched:
            self._let_go(CancelledError(), only_watched=True)
        with self.changed:
            calls = list(self._open)
        try:
            self.cancel(calls, even_running=True)
        except Error as error:
            self._let_go(error, only_watched=False)
            warnings.warn(f"cannot cancel the remaining calls: {error}", stacklevel=3)
        else:
            self._finished.wait()

    def _let_go(self, error: Exception, only_watched: bool) -> None:
        """Ends calls in this process alone, whatever becomes of them on the cluster."""
        with self.changed:
            calls = [call for call in self._open if call.is_only_watched or not only_watched]
            ended = self._record([(call, error) for call in calls])
        self._announce(ended)

    def _may_await_sender(self) -> bool:
        return threading.current_thread() is not self._sender

    def _follow(self, job: int, calls: list[Call]) -> None:
        by_index = self._sent.setdefault(job, {})
        for call in calls:
            by_index.setdefault(call.index, []).append(call)
        self._watch.add(job, [call.index for call in calls])

    def _enqueue(self, call: Call) -> None:
        call.index, self.next_index = self.next_index, self.next_index + 1
        for other in call.work.dependencies if call.work else ():
            if other.is_unsent:
                call.unsent += 1
                other.dependants = other.dependants or []
                other.dependants.append(call)
        if call.unsent == 0:
            self._queue.append(call)

    def _release_dependants(self, call: Call) -> None:
        for dependant in call.dependants or ():
            dependant.unsent -= 1
            if dependant.unsent == 0:
                self._queue.append(dependant)
        call.dependants = None

    def _send(self) -> None:
        echoed_at = time.monotonic()
        while True:
            with self.changed:
                if self.is_closing and not self._open and self._announcing == 0:
                    break
                if not self._queue:
                    self._has_work.wait(ECHO_INTERVAL if self._open else None)
                taken = _submission.take(self._queue)
            if taken:
                self._submit(taken)
            del taken
            if time.monotonic() - echoed_at >= ECHO_INTERVAL:
                self.folder.echo_output()
                echoed_at = time.monotonic()
        self._watch.close()
        self.folder.echo_output()
        self.folder.release()
        self._finished.set()

    def _submit(self, taken: list[tuple[Call, Work]]) -> None:
        context = taken[0][1].context
        try:
            arrays = _submission.pack(taken, self.folder)
            specs = [array.spec(context, self.folder) for array in arrays]
            ids, cautions = self._patient.submit(specs, context.environment)
        except Exception as error:
            return self._handle_refusal([call for call, _ in taken], error)
        with self.changed:
            for job, array in zip(ids, arrays):
                self._follow(job, array.calls)
                for call in array.calls:
                    call.job = job
                    if call.dependants:
                        self._release_dependants(call)
            self.changed.notify_all()
        if cautions and not self._has_warned:
            self._has_warned = True
            # A filter that turns warnings into errors must not end this thread.
            with suppress(Warning):
                warnings.warn(cautions[0], stacklevel=1)

    def _handle_refusal(self, calls: list[Call], error: Exception) -> None:
        with self.changed:
            # The user's quota may be full of this executor's own jobs, which will make room.
            if isinstance(error, ConflictError) and self._sent:
                for call in calls:
                    call.is_taken = False
                self._queue.extendleft(reversed(calls))
                self.changed.notify_all()
                self.changed.wait(1)
                return
            ended = self._record([(call, error) for call in calls])
        self._announce(ended)

    def _receive(self) -> None:
        while self._receive_some():
            pass

    def _receive_some(self) -> bool:
        answer = self._watch.next()
        if answer is None:
            return False
        job, rows, error = answer
        self.folder.echo_output()
        with self.changed:
            calls = self._sent.get(job, {})
            outcomes: list[tuple[Call, _wire.Outcome]] = [
                (call, _wire.outcome_of(job, index, ended))
                for index, ended in rows
                for call in calls.pop(index, ())
            ]
            if error is not None:
                outcomes = [(call, error) for index in list(calls) for call in calls.pop(index)]
            if not calls:
                self._sent.pop(job, None)
            ended = self._record(outcomes)
        self._announce(ended)
        return True

    def _record(self, outcomes: list[tuple[Call, _wire.Outcome]]) -> list[Call]:
        """Ends calls, under the lock. `_announce` must follow, without the lock."""
        outcomes = [(call, outcome) for call, outcome in outcomes if call.outcome is None]
        for call, outcome in outcomes:
            call.outcome = outcome
            if isinstance(outcome, bytes):
                self.folder.remove_with(call, outcome)
            for other in call.work.dependencies if call.work else ():
                if other.folder is not self.folder:
                    other.folder.release()
            call.work = None
            self._open.discard(call)
            if call.dependants:
                self._release_dependants(call)
        self._announcing += 1
        self.changed.notify_all()
        return [call for call, _ in outcomes]

    def _announce(self, calls: list[Call]) -> None:
        try:
            for call in calls:
                on_end, call.on_end = call.on_end, None
                if on_end is not None and call.outcome is not None:
                    on_end(call.outcome)
        finally:
            with self.changed:
                self._announcing -= 1
                if self.is_closing or self._queue:
                    self._has_work.notify()
