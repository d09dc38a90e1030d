"""The calls that earlier processes have made under a key.

The controller is the only record. A key's jobs have its name, and each element's input holds the
call's *identity*: a digest of the function, the arguments, and how many equal calls came before.
"""

from __future__ import annotations

import hashlib
import threading
from collections import Counter
from typing import NamedTuple

from . import _wire
from ._call import Call, Work
from ._client import Client
from ._folder import Folder


def job_name(key: str) -> str:
    return f"python:{key}"


class Element(NamedTuple):
    job: int
    number: int
    has_failed: bool


class EarlierCalls:
    def __init__(self, client: Client, key: str) -> None:
        connection, name = client._connection, job_name(key)
        user = connection.user()
        jobs = [row.id for row in client.jobs(all=True, user=user, name=name)]
        rows = client.jobs(
            all=True, user=user, name=name, elements=True, state=["failed", "cancelled"]
        )
        failed = {(row.id, row.index) for row in rows}
        found = sorted(
            (index, job, _wire.decode(request)[0])
            for job in jobs
            for index, request in connection.inputs(job).items()
        )
        self.next_index = found[-1][0] + 1 if found else 0
        # A call that was made again keeps its first place, and has its latest element.
        self.elements = {
            identity: Element(job, index, (job, index) in failed)
            for index, job, identity in found
            if identity is not None
        }
        self._key = hashlib.blake2b(key.encode()).digest()
        self._counts: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def calls(self, folder: Folder) -> list[Call]:
        calls = []
        for identity, element in self.elements.items():
            call = Call(folder, None)
            call.identity, call.is_new = identity, element.has_failed
            call.job, call.index = element.job, element.number
            call.is_only_watched = True
            calls.append(call)
        return calls

    def recognise(self, call: Call, work: Work) -> None:
        """Gives a call its identity, and the element that has made it already if there is one."""
        parts = [
            self._key,
            work.context.visible_options,
            work.function.digest,
            work.arguments.digest,
        ]
        parts += [other.identity or b"" for other in work.dependencies]
        digest = hashlib.blake2b(b"".join(parts), digest_size=16).digest()
        with self._lock:
            self._counts[digest] += 1
            call.identity = digest + str(self._counts[digest]).encode()
        element = self.elements.get(call.identity)
        # An earlier element would have had the earlier outcome of a call that is made again.
        if element and not element.has_failed and not any(it.is_new for it in work.dependencies):
            call.job, call.index, call.is_new = element.job, element.number, False
