"""What `xcectl` does, from Python."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from . import _native, records
from ._job import Job, control, state_names, submitted
from ._spec import Graph, JobSpec
from ._values import Word, spelt
from .errors import InvalidError

if TYPE_CHECKING:
    from typing import Literal, Union

    from typing_extensions import Unpack

    from ._job import States
    from .options import Options

    Id = Union[Job, records.Job, int, str]
    Ids = Union[Id, Iterable[Id]]
    Verb = Literal[
        "cancel", "hold", "release", "suspend", "resume", "requeue", "checkpoint", "update"
    ]


class Client:
    """A connection to a cluster, which threads may share and a forked child may go on using.

    The access file is found as `xcectl` finds it. `connect_timeout` is how many seconds a request
    may go without a controller.
    """

    def __init__(
        self, access: str | os.PathLike[str] | None = None, *, connect_timeout: float | None = None
    ) -> None:
        self._connection = _native.Connection(access, connect_timeout)

    def submit(
        self,
        command: Sequence[Word] = (),
        *,
        script: str | os.PathLike[str] | None = None,
        inputs: Iterable[bytes | str] | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Submits what a `JobSpec` describes, with this process's variables and folder."""
        spec = JobSpec(command, script=script, inputs=inputs, **options)
        return submitted(self._connection, self._connection.submit([spec._spec]))[0]

    def submit_bulk(self, specs: Iterable[JobSpec]) -> list[Job]:
        """Submits all of the jobs or none."""
        jobs = [spec._spec for spec in specs]
        return submitted(self._connection, self._connection.submit(jobs)) if jobs else []

    def submit_graph(self, graph: Graph) -> list[Job]:
        """Submits all of the steps or none, and returns their jobs in the order of the steps."""
        answer = self._connection.submit_graph(graph.name, graph.keep_going, graph._steps)
        return submitted(self._connection, answer)

    def dry_run(self, spec: JobSpec) -> records.Reason | None:
        """Why the job would wait, or None if it could start now. Nothing is submitted."""
        reason = self._connection.dry_run(spec._spec)
        return None if reason is None else records.Reason({"code": reason[0], "text": reason[1]})

    def job(self, id: int | str) -> Job:
        """The job with an id such as 12, or the element with one such as "12_3"."""
        parts = str(id).split("_")
        if len(parts) > 2 or not all(part.isdecimal() for part in parts):
            raise InvalidError(f"{id!r} is not a job's id, such as 12 or '12_3'")
        return Job(self._connection, *map(int, parts))

    def jobs(
        self,
        ids: Ids | None = None,
        *,
        all: bool = False,
        since: str | datetime | timedelta | None = None,
        state: States = None,
        queue: str | None = None,
        user: str | None = None,
        name: str | None = None,
        elements: bool = False,
        newest_first: bool = False,
        limit: int | None = None,
    ) -> Iterator[records.Job]:
        """Lists all users' live jobs and those that have just ended, or with `all` history too."""
        chosen = _references(() if ids is None else ids)
        if ids is not None and not chosen:
            return iter(())
        if isinstance(since, timedelta):
            since = datetime.now().astimezone() - since
        if isinstance(since, datetime):
            since = since.astimezone().isoformat()
        selection = {
            "ids": chosen,
            "all": all,
            "since": since,
            "states": state_names(state),
            "queue": queue,
            "user": user,
            "name": None if name is None else os.fsencode(name),
            "elements": elements,
            "newest_first": newest_first,
            "limit": limit,
        }
        pages = self._connection.jobs(selection)
        return (records.Job(row) for page in pages for row in json.loads(page))

    def control(
        self, verb: Verb, ids: Ids, *, state: States = None, **options: Unpack[Options]
    ) -> int:
        """Applies a verb to many jobs at once, and returns how many elements it has acted on.

        Only "update" takes options. A refusal is raised once the other jobs have had the verb.
        """
        if options and verb != "update":
            raise InvalidError("only an update takes options")
        native = _native.Verb.update(spelt(options)) if verb == "update" else _native.Verb(verb)
        return control(self._connection, native, _references(ids), state)

    def events(self, after: int | None = None) -> Iterator[records.Event]:
        """Every event after the one with this `sequence`, or else from now on. It never ends."""
        pages = self._connection.events(after)
        return (records.Event(row) for page in pages for row in json.loads(page))

    def cluster(self) -> records.Cluster:
        return records.Cluster(self._read("cluster"))

    def hosts(self) -> list[records.Host]:
        return [records.Host(row) for row in self._read("hosts")]

    def gpus(self) -> list[records.Gpu]:
        return [records.Gpu(row) for row in self._read("gpus")]

    def queues(self) -> list[records.Queue]:
        return [records.Queue(row) for row in self._read("queues")]

    def accounts(self) -> list[records.Account]:
        return [records.Account(row) for row in self._read("accounts")]

    def resources(self) -> list[records.Resource]:
        return [records.Resource(row) for row in self._read("resources")]

    def reservations(self) -> list[records.Reservation]:
        return [records.Reservation(row) for row in self._read("reservations")]

    def _read(self, what: str) -> Any:
        return json.loads(self._connection.read(what))


def _references(ids: Ids) -> list[str]:
    # Bytes would pass for a list of numbers.
    if isinstance(ids, (bytes, bytearray)):
        raise TypeError("an id is a number or a string, and not bytes")

    def reference(id: Id) -> str:
        if isinstance(id, records.Job):
            return str(id.id) if id.index is None else f"{id.id}_{id.index}"
        return id.reference if isinstance(id, Job) else str(id)

    return [
        reference(id)
        for id in (ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids])
    ]
