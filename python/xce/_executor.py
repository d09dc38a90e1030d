"""Python's calls as function tasks."""

from __future__ import annotations

import atexit
import concurrent.futures
import hashlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from ._call import Call, Context, Work
from ._client import Client
from ._digest import digest_of
from ._dispatcher import Dispatcher
from ._earlier_calls import EarlierCalls, job_name
from ._folder import Folder, Pickled
from ._future import Future, found_futures
from ._map import Mapping
from ._submission import MOST_AWAITED
from ._values import spelt
from ._wire import PATIENCE
from .errors import InvalidError

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .options import Options

T = TypeVar("T")

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
START_SCRIPT = str(Path(__file__).absolute().with_name("_start.py"))

# A dispatcher's threads keep it alive for as long as it has work.
_live: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """Runs calls on a cluster, in warm interpreters. Each call gets what the job options ask for.

    Under a `key`, a call that an earlier process has made with that key is not made again, and
    `futures` gives all of them. Large arguments and results go through a new folder in `data_dir`,
    by default the jobs' own folder, which the hosts must share.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(client, (Client, type(None))):
            raise TypeError("an executor takes a client and job options, and has no max_workers")
        self._client = client or Client()
        self._options: dict[str, Any] = {n: it for n, it in options.items() if it is not None}
        for name in {"array", "function", "input"} & self._options.keys():
            raise InvalidError(f"an executor sets the option {name} itself")
        name, self._earlier = os.urandom(8).hex(), None
        self._options.setdefault("pool", name)
        if (key := self._options.pop("key", None)) is not None:
            if "name" in self._options:
                raise InvalidError("a key also names the jobs, so it cannot go with a name")
            self._options["name"] = job_name(key)
            self._earlier = EarlierCalls(self._client, key)
            name = hashlib.blake2b(f"{os.geteuid()} {key}".encode(), digest_size=8).hexdigest()
        if "cwd" in self._options:
            self._options["cwd"] = os.path.abspath(self._options["cwd"])
        self._context = self._capture_context()
        self._check_options()

        parent = os.fspath(data_dir or self._options.get("cwd", "."))
        self._folder = Folder(parent, name, is_kept=key is not None)
        if "stdout" not in self._options:
            for stream in self._folder.streams:
                self._options.setdefault(stream.name, stream.path.replace("%", "%%"))
        self._context = self._capture_context()
        patient = _native.Connection(self._client._connection.access, PATIENCE)
        self._dispatcher = Dispatcher(self._client._connection, patient, self._folder)
        self._dispatcher.next_index = self._earlier.next_index if self._earlier else 0
        _live.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.shut_down, False).atexit = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Starts a call. Under a key, this returns once the call is on the controller's disk."""
        call = next(self._calls(fn, [args], kwargs))
        future: Future[T] = Future(self._dispatcher, call)
        self._start([call])
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """Starts all the calls, or `buffersize` of them at a time, and yields results in order.

        `chunksize` changes nothing, since workers batch short calls by themselves.
        """
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = self._calls(fn, zip(*iterables), {})
        mapping = Mapping(
            self._dispatcher, calls, self._start, buffersize=buffersize, progress=progress
        )
        return mapping.results(deadline)

    def put(self, value: T) -> Future[T]:
        """Stores a value once, as a future that any number of calls can take as an argument."""
        return self._settled((True, value))

    def futures(self) -> list[Future[Any]]:
        """The futures of the calls that earlier processes made under this key, in their order."""
        if self._earlier is None:
            raise InvalidError("only an executor with a key has earlier calls")
        calls = self._earlier.calls(self._folder)
        futures: list[Future[Any]] = [Future(self._dispatcher, call) for call in calls]
        self._start(calls)
        return futures

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._dispatcher.shut_down(wait, cancel_futures)

    def terminate(self) -> None:
        """Cancels every call that has not ended, running or not, and shuts the executor down."""
        self._dispatcher.terminate(spare_watched=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _finish(self._dispatcher, has_failed=kind is not None)

    def _capture_context(self) -> Context:
        cwd = os.getcwd()
        path = [os.path.join(cwd, entry) for entry in sys.path]
        command = [os.fsencode(word) for word in (sys.executable, START_SCRIPT, PYTHON, *path)]
        options = spelt({"cwd": cwd, "append": True, **self._options})
        spec = _native.Spec(command, is_helper=True).amended(options)
        visible = repr(sorted(it for it in options if it[0] in ("cwd", "env"))).encode()
        return Context(spec, _native.Environment(), cwd, visible, list(sys.path))

    def _check_options(self) -> None:
        """A wrong queue or an absent cluster should show here, and not in the first future."""
        spec = self._context.spec.amended([("function", b"python:call"), ("array", b"0")])
        self._client._connection.dry_run(spec)

    def _calls(
        self, fn: Callable[..., Any], each_args: Iterable[tuple[Any, ...]], kwargs: dict[str, Any]
    ) -> Iterator[Call]:
        if os.getpid() != self._dispatcher.pid:
            raise RuntimeError("an executor cannot be used across fork; make one in the child")
        if self._dispatcher.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if not self._context.is_current():
            self._context = self._capture_context()
        context, name = self._context, _name_of(fn)
        in_function: list[Future[Any]] = []
        function = self._pickle(fn, in_function)
        for args in each_args:
            found = in_function.copy()
            arguments = self._pickle((args, kwargs), found)
            dependencies = [self._dependency(future) for future in found] if found else []
            if len(dependencies) > MOST_AWAITED:
                self._dispatcher.await_all_but(dependencies, MOST_AWAITED)
            work = Work(context, name, function, arguments, dependencies)
            call = Call(self._folder, work)
            if self._earlier is not None:
                self._earlier.recognise(call, work)
                if not call.is_new:
                    self._folder.remove(arguments.payload)
            yield call

    def _pickle(self, value: object, found: list[Future[Any]]) -> Pickled:
        token = found_futures.set(found.copy())
        try:
            description = None if self._earlier is None else digest_of(value)
            found_futures.set(found)
            pickled = self._folder.store(value)
            if description is not None:
                pickled.digest, pickled.modules = description
            return pickled
        finally:
            found_futures.reset(token)

    def _dependency(self, future: Future[Any]) -> Call:
        """The call that gives a future's value. The files of another executor are kept for it."""
        call, dispatcher = future._call, future._dispatcher
        if dispatcher is self._dispatcher:
            return call
        dispatcher.await_acceptance([call])
        if (
            dispatcher.connection.access == self._client._connection.access
            and call.folder.acquire()
        ):
            return call
        # This cluster cannot read the result, so it has to come through here.
        error = concurrent.futures.CancelledError() if future.cancelled() else future.exception()
        return self._settled((False, error) if error else (True, future.result()))._call

    def _settled(self, outcome: tuple[bool, Any]) -> Future[Any]:
        found: list[Future[Any]] = []
        stored = self._pickle(outcome, found)
        if found:
            raise TypeError("a stored value cannot hold a future")
        call = Call(self._folder, None)
        call.outcome, call.stored = stored.payload, stored
        call.identity, call.is_new = stored.digest, self._earlier is None
        future: Future[Any] = Future(self._dispatcher, call)
        call.on_end = None
        (future.set_result if outcome[0] else future.set_exception)(outcome[1])
        return future

    def _start(self, calls: list[Call]) -> None:
        self._dispatcher.add(calls)
        if self._earlier is not None:
            self._dispatcher.await_acceptance(calls)


def _name_of(fn: object) -> str:
    """What `--function` shows, as MODULE:NAME."""
    while isinstance(fn, partial):
        fn = fn.func
    name = getattr(fn, "__name__", None) or type(fn).__name__
    return f"{getattr(fn, '__module__', None) or 'python'}:{name}"


def _finish(dispatcher: Dispatcher, has_failed: bool) -> None:
    try:
        if not has_failed:
            dispatcher.shut_down(wait=True)
    finally:
        dispatcher.terminate(spare_watched=True)


def stop_executors_of(access: Path) -> None:
    for dispatcher in list(_live):
        if dispatcher.connection.access == access:
            dispatcher.terminate(spare_watched=False)


@atexit.register
def end_executors() -> None:
    """Calls under a key go on without this process. Others are awaited, unless it has failed."""
    for dispatcher in list(_live):
        if not dispatcher.folder.is_kept:
            _finish(dispatcher, has_failed=hasattr(sys, "last_type"))
