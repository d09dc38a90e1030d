"""A call on its way from an executor to the cluster and back."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import _native
from ._folder import Folder, Pickled
from ._wire import Outcome


@dataclass(frozen=True, eq=False)
class Context:
    """What the calls of one submission share: the submitter's surroundings when they were made."""

    spec: _native.Spec
    environment: _native.Environment
    cwd: str
    # The options that a call can see, which under a key are part of its identity.
    visible_options: bytes
    path: list[str]

    def is_current(self) -> bool:
        return self.path == sys.path and self.cwd == os.getcwd() and self.environment.is_current()


class Work:
    """What a call needs in order to run, which is let go when the call has ended."""

    __slots__ = ("arguments", "context", "dependencies", "function", "modules", "name", "sources")

    def __init__(
        self,
        context: Context,
        name: str,
        function: Pickled,
        arguments: Pickled,
        dependencies: Sequence[Call],
    ) -> None:
        self.context, self.name, self.dependencies = context, name, dependencies
        self.function, self.arguments = function, arguments
        self.modules = function.modules | arguments.modules
        self.sources: Pickled | None = None


class Call:
    """Its dispatcher's lock guards every field."""

    __slots__ = (
        "__weakref__",
        "dependants",
        "folder",
        "identity",
        "index",
        "is_new",
        "is_only_watched",
        "is_taken",
        "job",
        "on_end",
        "outcome",
        "stored",
        "unsent",
        "work",
    )

    def __init__(self, folder: Folder, work: Work | None) -> None:
        self.folder, self.work = folder, work
        # Under a key, what makes this the same call as one of an earlier process.
        self.identity: bytes | None = None
        self.is_new = True
        self.is_only_watched = False
        # The call is the element `index` of `job`, once the controller has accepted it.
        self.index = 0
        self.job: int | None = None
        self.is_taken = False
        # A call is sent once the calls that it depends on have their jobs.
        self.unsent = 0
        self.dependants: list[Call] | None = None
        self.outcome: Outcome | None = None
        self.stored: Pickled | None = None
        self.on_end: Callable[[Outcome], object] | None = None

    @property
    def is_unsent(self) -> bool:
        return self.job is None and self.outcome is None
