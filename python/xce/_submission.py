"""Packing calls into the arrays of one submission."""

from __future__ import annotations

import pickle
from collections import deque

from . import _native, _payloads, _wire
from ._call import Call, Context, Work
from ._folder import Folder

# A `map` starts to run while the rest of it is still being pickled.
MOST_CALLS = 10_000
MOST_JOBS = 1_000
MOST_BYTES = 2 << 20
# This leaves room for the dependencies among the executor's own options.
MOST_AWAITED = _native.MOST_DEPENDENCIES * 9 // 10


class Array:
    """Calls that have one name and wait for the same calls. They share the first one's function."""

    def __init__(self, work: Work, after: str) -> None:
        self.name, self.function, self.after = work.name, work.function.payload, after
        self.modules = work.modules
        self.calls: list[Call] = []
        self.inputs: list[bytes] = []

    def spec(self, context: Context, folder: Folder) -> _native.Spec:
        options: list[tuple[str, bytes | str]] = [
            ("function", self.name.encode(errors="replace")),
            ("input", pickle.dumps((folder.path, self.function, self.modules))),
            ("array", ",".join([str(call.index) for call in self.calls]).encode()),
        ]
        if self.after:
            options.append(("after-any", self.after.encode()))
        return context.spec.amended(options, self.inputs)


def take(queue: deque[Call]) -> list[tuple[Call, Work]]:
    """Takes as many calls from the queue as one submission may hold. It needs the queue's lock."""
    taken: list[tuple[Call, Work]] = []
    size = dependants = 0
    while queue and len(taken) < MOST_CALLS and dependants < MOST_JOBS and size < MOST_BYTES:
        call, work = queue[0], queue[0].work
        if work is not None:
            if taken and work.context is not taken[0][1].context:
                break
            size += len(work.arguments.payload)
            if not taken or work.function is not taken[0][1].function:
                size += len(work.function.payload)
            if work.dependencies:
                dependants += 1
                size += _size_of_sources(work)
            call.is_taken = True
            taken.append((call, work))
        queue.popleft()
    return taken


def _size_of_sources(work: Work) -> int:
    outcomes = [other.outcome for other in work.dependencies]
    size = sum(len(outcome) for outcome in outcomes if isinstance(outcome, bytes))
    return min(size, _payloads.LARGEST_INLINE) + 32 * len(outcomes)


def pack(taken: list[tuple[Call, Work]], folder: Folder) -> list[Array]:
    arrays: dict[object, Array] = {}
    # An array's inputs go in the order of its indexes.
    for call, work in sorted(taken, key=lambda pair: pair[0].index):
        after = _resolve_dependencies(work, folder) if work.dependencies else ""
        array = arrays.get((work.name, after, work.modules))
        if array is None:
            array = arrays[work.name, after, work.modules] = Array(work, after)
        function = work.function.payload
        own_function = None if function == array.function else function
        sources = None if work.sources is None else work.sources.payload
        array.calls.append(call)
        array.inputs.append(
            _wire.encode((call.identity, own_function, work.arguments.payload, sources))
        )
    return list(arrays.values())


def _resolve_dependencies(work: Work, folder: Folder) -> str:
    """Says where the call's futures get their values, and returns the jobs to wait for."""
    sources: list[_wire.Source] = []
    for other in work.dependencies:
        outcome = other.outcome
        if outcome is not None:
            sources.append(outcome)
        elif other.job is not None:
            sources.append((other.job, other.index))
    work.sources = folder.store(sources)
    running = sorted(source for source in sources if isinstance(source, tuple))
    if len(running) <= MOST_AWAITED // 10:
        return ",".join(f"{job}_{index}" for job, index in running)
    return ",".join(map(str, sorted({job for job, _ in running})))
