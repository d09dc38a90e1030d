"""Jobs and graphs of jobs, before they are submitted."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import _native
from ._values import Word, spelt
from .errors import InvalidError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import Options


class JobSpec:
    """A command, a script or a function, with any job options of `xcectl submit`.

    With `script`, the path of a file that is read now, `command` is the script's arguments. With
    `function`, `inputs` makes an array whose elements each get one of the inputs.
    """

    def __init__(
        self,
        command: Sequence[Word] = (),
        *,
        script: str | os.PathLike[str] | None = None,
        inputs: Iterable[bytes | str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if isinstance(command, (str, bytes)):
            raise InvalidError("a command is a list of words; for a shell, use ['sh', '-c', LINE]")
        words = [os.fsencode(word) for word in command]
        if script is None:
            program = _native.Spec(words)
        else:
            program = _native.Spec([os.fsencode(script), *words], Path(script).read_bytes())
        each = None if inputs is None else [os.fsencode(item) for item in inputs]
        self._spec = program.amended(spelt(options), each)


@dataclass(frozen=True)
class Step:
    """A job in a graph. `position` is its place in what `Client.submit_graph` returns."""

    graph: Graph
    position: int


class Graph:
    """Jobs that wait for each other.

    The first failure cancels every step that has not started. With `keep_going`, it cancels only
    the steps that depend on the failed one.
    """

    def __init__(self, name: str = "graph", *, keep_going: bool = False) -> None:
        self.name, self.keep_going = name, keep_going
        self._steps: list[tuple[_native.Spec, list[int]]] = []

    def add(
        self,
        job: JobSpec | Sequence[Word],
        *,
        after: Iterable[Step] = (),
        **options: Unpack[Options],
    ) -> Step:
        """Adds a job that starts once the steps in `after` are done."""
        earlier = list(after)
        if any(step.graph is not self for step in earlier):
            raise InvalidError("a step can wait only for steps of its own graph")
        spec = job if isinstance(job, JobSpec) else JobSpec(job)
        self._steps.append((spec._spec.amended(spelt(options)), [it.position for it in earlier]))
        return Step(self, len(self._steps) - 1)
