"""A job that has been submitted."""

from __future__ import annotations

import codecs
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native, records
from ._values import spelt
from .errors import InvalidError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import Options


@dataclass(frozen=True)
class CallResult:
    """What one call of a C function returned. `index` is None unless the job is an array."""

    index: int | None
    exit_code: int
    data: bytes


class Job:
    """A job, a whole array, or one element. The object holds no state, so each method asks anew.

    A verb returns how many elements it acted on, and raises if it could act on none. `state` picks
    among an array's elements.
    """

    def __init__(self, connection: _native.Connection, id: int, index: int | None = None) -> None:
        self._connection, self.id, self.index = connection, id, index

    @property
    def reference(self) -> str:
        """The name that `xcectl` takes, such as `12` or `12_3`."""
        return str(self.id) if self.index is None else f"{self.id}_{self.index}"

    def __repr__(self) -> str:
        return f"<xce.Job {self.reference}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.reference == self.reference

    def __hash__(self) -> int:
        return hash(self.reference)

    def element(self, index: int) -> Job:
        return Job(self._connection, self.id, index)

    def wait(self, timeout: float | None = None) -> records.Job:
        """Waits until the job has ended in any way, or raises `TimeoutError`."""
        row = self._connection.wait(self.reference, math.inf if timeout is None else timeout)
        if row is None:
            raise TimeoutError(f"job {self.reference} has not ended after {timeout} s")
        return records.Job(json.loads(row))

    def show(self) -> records.JobDetail:
        return records.JobDetail(json.loads(self._connection.describe("show", self.reference)))

    def why(self) -> records.Why:
        """Why the job waits, or has ended."""
        return records.Why(json.loads(self._connection.describe("why", self.reference)))

    def usage(self) -> records.Reading:
        """What a running job has used so far."""
        return records.Reading(json.loads(self._connection.describe("usage", self.reference)))

    def flow(self) -> records.Flow:
        """The graph or workflow that the job is a step of."""
        return records.Flow(json.loads(self._connection.describe("flow", self.reference)))

    def logs(self, *, stderr: bool = False) -> str:
        """The job's output so far."""
        return b"".join(self._connection.log(self.reference, stderr, False)).decode(
            errors="replace"
        )

    def follow(self, *, stderr: bool = False) -> Iterator[str]:
        """The job's output in pieces, from its start until the job has ended."""
        chunks = self._connection.log(self.reference, stderr, True)
        return codecs.iterdecode(chunks, "utf-8", errors="replace")

    def results(self) -> Iterator[CallResult]:
        """The results of a function's calls that have returned, by index."""
        after = None
        while True:
            rows, after = self._connection.results(self.reference, after)
            yield from (CallResult(*row) for row in rows)
            if after is None:
                return

    def cancel(self, *, state: States = None) -> int:
        return self._control(_native.Verb("cancel"), state)

    def hold(self, *, state: States = None) -> int:
        return self._control(_native.Verb("hold"), state)

    def release(self, *, state: States = None) -> int:
        return self._control(_native.Verb("release"), state)

    def suspend(self, *, state: States = None) -> int:
        return self._control(_native.Verb("suspend"), state)

    def resume(self, *, state: States = None) -> int:
        return self._control(_native.Verb("resume"), state)

    def requeue(self, *, state: States = None) -> int:
        return self._control(_native.Verb("requeue"), state)

    def checkpoint(self) -> int:
        return self._control(_native.Verb("checkpoint"))

    def signal(self, signal: int | str, *, main: bool = False) -> int:
        """Signals all of the job's processes, or with `main` its first process alone."""
        name = signal if isinstance(signal, str) else str(int(signal))
        return self._control(_native.Verb.signal(name, main))

    def update(self, **options: Unpack[Options]) -> int:
        return self._control(_native.Verb.update(spelt(options)))

    def resize(self, size: int) -> int:
        """Changes how many members an elastic job has."""
        return self._control(_native.Verb.resize(size))

    def resubmit(self, *, state: States = None, **options: Unpack[Options]) -> Job:
        """Submits a new job like this ended one, with changes."""
        answer = self._connection.resubmit(self.reference, state_names(state), spelt(options))
        return submitted(self._connection, answer)[0]

    def _control(self, verb: _native.Verb, state: States = None) -> int:
        return control(self._connection, verb, [self.reference], state)


if TYPE_CHECKING:
    from typing import Union

    States = Union[records.State, Iterable[records.State], None]


def state_names(states: States) -> list[str]:
    names: list[str] = [states] if isinstance(states, str) else list(states or ())
    # To the controller an empty list means every state.
    if states is not None and not names:
        raise InvalidError("the list of states is empty, so it matches nothing")
    return names


def control(
    connection: _native.Connection, verb: _native.Verb, references: list[str], state: States
) -> int:
    affected, refusals = connection.control(verb, references, state_names(state))
    if refusals:
        raise refusals[0]
    return affected


def submitted(connection: _native.Connection, answer: tuple[list[int], list[str]]) -> list[Job]:
    ids, cautions = answer
    for text in cautions:
        warnings.warn(text, stacklevel=3)
    return [Job(connection, id) for id in ids]
