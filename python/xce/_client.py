"""What `xcectl` does, from Python."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from . import _native, records
from ._job import Job, state_names, submitted
from ._spec import Graph, JobSpec
from ._values import Word
from .errors import InvalidError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._job import States
    from .options import Options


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
        ids: Job | int | str | Iterable[Job | int | str] | None = None,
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
        chosen = [ids] if isinstance(ids, (Job, int, str)) else list(ids or ())
        if ids is not None and not chosen:
            return iter(())
        if isinstance(since, timedelta):
            since = datetime.now().astimezone() - since
        if isinstance(since, datetime):
            since = since.astimezone().isoformat()
        selection = {
            "ids": [id.reference if isinstance(id, Job) else str(id) for id in chosen],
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
