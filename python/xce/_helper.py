"""The warm interpreter that makes an executor's calls on a host."""

from __future__ import annotations

import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from . import _native, _payloads, _variables, _wire
from ._digest import digest_of_file
from ._exceptions import Carrier, described
from ._loaded_code import LoadedCode
from .errors import Error

RETURNED, RAISED = 0, 1
# How calls have ended, by job and index.
Outcomes = dict[tuple[int, int], _wire.Outcome]


def serve(command: list[str]) -> None:
    helper, code = _native.Helper(), LoadedCode()
    environment, cwd = dict(os.environ), os.getcwd()
    _variables.watch()
    # A crash or a time limit would otherwise lose the last lines that a call has printed.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def load(
        shared: bytes, variables: list[str], results: list[tuple[int, _native._CallRow]]
    ) -> Callable[[bytes], tuple[int, bytes]]:
        for entry in variables:
            name, _, value = entry.partition("=")
            os.environ[name] = value
        _variables.keep()
        folder, function, modules = pickle.loads(shared)
        for path, digest in modules:
            if digest_of_file(path) != digest:
                raise Error(f"{path} has been edited since the call was made under its key")
        known = {(job, index): _wire.outcome_of(job, index, end) for job, (index, end) in results}
        return partial(_call, cwd, folder, function, known)

    while (is_new_job := helper.wait()) is not None:
        if is_new_job and code.has_changed():
            helper.hand_over()
            os.chdir(cwd)
            os.execve(command[0], command, environment)
        helper.run(load)
        code.note_imports()


def refuse(why: str) -> None:
    def load(*job: object) -> NoReturn:
        raise Error(why)

    helper = _native.Helper()
    while helper.wait() is not None:
        helper.run(load)


def _call(
    cwd: str, folder: str, shared_function: bytes, known: Outcomes, request: bytes
) -> tuple[int, bytes]:
    try:
        os.chdir(cwd)
        _, own_function, arguments, sources = _wire.decode(request)
        if sources is not None:
            _wire.future_values.set(_values_of(_payloads.load(sources), known))
        # Each call gets a function of its own, or a closure's state would depend on the batches.
        function = _payloads.load(own_function or shared_function)
        args, kwargs = _payloads.load(arguments)
        _wire.future_values.set([])
        return RETURNED, _payloads.dump((True, function(*args, **kwargs)), folder)
    except BaseException as error:
        return RAISED, _dump_exception(error, folder)
    finally:
        _variables.restore()
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()


def _values_of(sources: list[_wire.Source], known: Outcomes) -> list[Any]:
    """The values of the futures among a call's arguments. The first that has failed is raised."""
    wanted = defaultdict(set)
    for source in sources:
        if isinstance(source, tuple) and source not in known:
            wanted[source[0]].add(source[1])
    fetched = dict(known)
    # The connection bears the present job's token, and so cannot be kept for the next job.
    connection = _native.Connection(connect_timeout=_wire.PATIENCE) if wanted else None
    for job, indexes in wanted.items():
        while connection and indexes:
            for index, ended in connection.ended_calls(job, list(indexes)):
                fetched[job, index] = _wire.outcome_of(job, index, ended)
                indexes.remove(index)
    values = []
    for source in sources:
        has_returned, value = _wire.unpack(fetched[source] if isinstance(source, tuple) else source)
        if not has_returned:
            raise value
        values.append(value)
    return values


def _dump_exception(error: BaseException, folder: str) -> bytes:
    frames = error.__traceback__
    while frames is not None and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    try:
        return _payloads.dump((False, Carrier(error, frames)), folder)
    except Exception:
        # The cause may be a full disk, so this payload must need no file.
        return pickle.dumps((False, described(error)))
