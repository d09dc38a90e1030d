import asyncio
import concurrent.futures
import ctypes
import dataclasses
import importlib
import itertools
import os
import sys
import threading
import time
import traceback
import zipfile
from functools import partial
from pathlib import Path

import joblib
import numpy
import pytest
from conftest import gated, output_of, started, until

import xce
import xce.joblib


def test_the_example_of_the_manual():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    example = manual.split("```python\n")[1].split("```")[0]
    assert output_of(example) == "333283335000 3\n"
    assert not list(Path().glob(".xce*"))


def test_map_keeps_order_and_streams(pool):
    offset = 7
    count = 30_000
    assert list(pool.map(lambda a, b: a * b + offset, range(count), itertools.repeat(3))) == [
        3 * n + 7 for n in range(count)
    ]
    results = pool.map(lambda n: gated("gate", n) if n else n, range(2))
    assert next(results) == 0
    Path("gate").touch()
    assert list(results) == [1]
    endless = pool.map(abs, itertools.count(), buffersize=10)
    assert list(itertools.islice(endless, 25)) == list(range(25))


def test_map_can_be_read_after_the_block(client):
    with xce.Executor(client) as pool:
        results = pool.map(bytes, [100_000, 200_000])
    assert [len(result) for result in results] == [100_000, 200_000]
    assert not list(Path().iterdir())


def test_map_shows_progress(pool, capsys):
    assert sum(pool.map(abs, range(1234), progress=True)) == sum(range(1234))
    assert "1234/1234" in capsys.readouterr().err


def test_calls_that_differ_only_in_their_closure_stay_apart(pool):
    futures = [pool.submit(lambda n=n: n) for n in range(2000)]
    assert [future.result() for future in futures] == list(range(2000))


def test_a_function_keeps_no_state_from_call_to_call(pool):
    def count(seen, item):
        seen.append(item)
        return len(seen)

    assert set(pool.map(partial(count, []), range(3000))) == {1}


def test_interpreters_stay_warm_and_serve_one_executor(client, pool):
    pids = {pool.submit(os.getpid).result() for _ in range(10)}
    assert len(pids) == 1
    with xce.Executor(client) as other:
        assert other.submit(os.getpid).result() not in pids
    future = pool.submit(lambda: (os.getpid(), os.environ["XCE_JOB_ID"]))
    assert future.result() == (*pids, str(future.job.id))


def test_a_call_has_the_submitters_present_surroundings(pool, monkeypatch, folder):
    def surroundings():
        return os.environ.get("COLOUR"), os.getcwd()

    before = pool.submit(surroundings)
    monkeypatch.setenv("COLOUR", "red")
    (folder / "below").mkdir()
    monkeypatch.chdir("below")
    assert pool.submit(surroundings).result() == ("red", str(folder / "below"))
    assert before.result() == (None, str(folder))


def test_an_edited_module_is_imported_again(pool, monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    for version in range(4):
        Path("edited.py").write_text(f"VERSION = {version}")
        future = pool.submit(lambda: importlib.import_module("edited").VERSION)
        assert future.result() == version


def test_an_exception_comes_back_as_itself(pool):
    class Picky(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code

    def fail_deep_down():
        try:
            {}["key"]
        except KeyError as cause:
            raise Picky(code=7) from cause

    error = pool.submit(fail_deep_down).exception()
    assert (type(error), error.code, str(error)) == (Picky, 7, "code 7")
    assert isinstance(error.__cause__, KeyError)
    assert "raise Picky(code=7) from cause" in "".join(traceback.format_tb(error.__traceback__))
    assert isinstance(pool.submit(sys.exit, 3).exception(), SystemExit)


def test_a_result_leaves_the_submitters_class_alone(cluster):
    said = output_of("""
        import xce
        class Model:
            def size(self):
                return SIZE
        with xce.Executor() as pool:
            for SIZE in (1, 2):
                model, size = pool.submit(lambda: (Model(), Model().size())).result()
                print(type(model) is Model, size, model.size())
                nested = pool.submit(lambda: xce.Executor().submit(Model().size).result())
                assert nested.result() == SIZE
    """)
    assert said == "True 1 1\nTrue 2 2\n"


@pytest.mark.parametrize(
    "fail",
    [
        lambda: b"\xff".decode(),
        lambda: compile("1 +", "file", "exec"),
        lambda: numpy.ones(3).sum(axis=2),
        lambda: open("/no/such/file"),
        lambda: sys.exit(3),
    ],
)
def test_an_exception_keeps_its_fields(pool, fail):
    with pytest.raises(BaseException) as here:
        fail()
    there = pool.submit(fail).exception()
    assert (type(there), str(there)) == (here.type, str(here.value))
    for field in ["code", "lineno", "errno", "filename", "start", "axis"]:
        assert getattr(there, field, None) == getattr(here.value, field, None)


def test_awkward_exceptions_come_back_too(pool):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail(error):
        raise error() from ValueError(threading.Lock())

    def recurse():
        return recurse()

    assert pool.submit(fail, lambda: Frozen(7)).exception() == Frozen(7)
    assert "ValueError" in str(pool.submit(fail, KeyError).exception().__cause__)
    assert isinstance(pool.submit(recurse).exception(), RecursionError)


def test_a_call_leaves_no_folder_variable_or_class_attribute_to_the_next(pool, folder, monkeypatch):
    class Settings:
        pass

    def meddle(n):
        found = os.getcwd(), os.environ.setdefault("SEED", str(n)), hasattr(Settings, "seen")
        importlib.import_module("setter")
        os.chdir("/")
        Settings.seen = True
        return (*found, os.environ["SET_ON_IMPORT"])

    Path("setter.py").write_text("import os\nos.environ['SET_ON_IMPORT'] = 'yes'")
    monkeypatch.syspath_prepend(folder)
    expected = [(str(folder), str(n), False, "yes") for n in range(500)]
    assert list(pool.map(meddle, range(500))) == expected


def test_a_rebuilt_archive_is_imported_again(pool, monkeypatch, folder):
    monkeypatch.setattr(sys, "path", [str(folder / "code.zip"), *sys.path])
    for version in [1, 22]:
        with zipfile.ZipFile("code.zip", "w") as archive:
            archive.writestr("zipped.py", f"VERSION = {version}")
        assert pool.submit(lambda: importlib.import_module("zipped").VERSION).result() == version


def test_a_dropped_executor_finishes_its_calls_and_clears_up(client):
    future = xce.Executor(client).submit(gated, "gate", 1)
    Path("gate").touch()
    assert future.result() == 1
    until(lambda: not list(Path().glob(".xce-calls-*")))


def test_what_cannot_be_pickled_is_an_error(pool):
    def fail():
        raise ValueError("the real cause", threading.Lock())

    with pytest.raises(TypeError, match="pickle"):
        pool.submit(abs, threading.Lock())
    assert "pickle" in str(pool.submit(threading.Lock).exception())
    assert "the real cause" in str(pool.submit(fail).exception())


def test_a_crash_fails_only_its_own_future(pool):
    def call(n):
        if n == 1500:
            ctypes.string_at(0)
        return os._exit(0) if n == 2500 else n

    futures = [pool.submit(call, n) for n in range(3000)]
    failed = {n: it.exception().reason for n, it in enumerate(futures) if it.exception()}
    assert failed == {1500: "signal", 2500: "bad_output"}
    assert all(it.result() == n for n, it in enumerate(futures) if n not in failed)


@pytest.mark.parametrize(
    "options, reason", [({"time": "3s"}, "time_limit"), ({"mem": "150M"}, "out_of_memory")]
)
def test_a_limit_fails_the_call_that_breaks_it(client, options, reason):
    def hog():
        hoard = b"x" * (300 << 20)
        time.sleep(600)
        return hoard

    with xce.Executor(client, **options) as pool:
        assert pool.submit(hog).exception().reason == reason
        assert pool.submit(abs, -1).result() == 1


def test_futures_are_arguments_at_any_depth(pool):
    slow = pool.submit(gated, "gate", 1)
    nested = pool.submit(lambda data: data["a"][0] + data["b"], {"a": [slow], "b": pool.put(2)})
    closed = pool.submit(lambda: slow + 10)
    chain = slow
    for _ in range(20):
        chain = pool.submit(lambda n: n + 1, chain)
    many = pool.submit(sum, [pool.submit(lambda a, b: a + b, slow, n) for n in range(1500)])
    Path("gate").touch()
    assert [it.result() for it in (nested, closed, chain)] == [3, 11, 21]
    assert many.result() == sum(range(1, 1501))
    assert pool.submit(abs, chain).result() == 21


def test_a_failure_passes_to_the_calls_that_depend_on_it(pool):
    failing = pool.submit(lambda: gated("gate", 1) / 0)
    early = pool.submit(abs, pool.submit(abs, failing))
    Path("gate").touch()
    assert isinstance(early.exception(), ZeroDivisionError)
    assert isinstance(pool.submit(abs, failing).exception(), ZeroDivisionError)
    assert pool.submit(abs, pool.submit(os._exit, 9)).exception().reason == "exit"


def test_a_future_of_another_executor_is_an_argument_too(client, pool):
    with xce.Executor(client) as other:
        large = other.submit(gated, "gate", bytes(1 << 20))
        length = pool.submit(len, large)
        Path("gate").touch()
    assert length.result() == pool.submit(len, large).result() == 1 << 20


def test_large_values_stay_out_of_the_log_and_are_cleared_away(cluster, pool, folder):
    def stored():
        return sum(it.stat().st_size for it in cluster.access.parent.rglob("*") if it.is_file())

    before = stored()
    matrix = numpy.asfortranarray(numpy.random.default_rng(1).random((2000, 3000)))
    doubled = pool.submit(numpy.multiply, matrix, 2)
    assert pool.submit(numpy.array_equal, doubled, matrix * 2).result()
    assert numpy.array_equal(doubled.result(), matrix * 2)
    assert stored() - before < matrix.nbytes / 2
    del doubled
    until(lambda: len(list(folder.glob(".xce-calls-*/*"))) == len(["stdout", "stderr"]))


def test_cancel_takes_back_only_what_has_not_started(client):
    with xce.Executor(client, cpus=2) as pool:
        running, waiting = pool.submit(gated, "first"), pool.submit(gated, "second")
        started("first")
        until(running.running)
        assert (running.cancel(), waiting.running(), waiting.cancel()) == (False, False, True)
        running.terminate()
        assert not concurrent.futures.wait([running, waiting]).not_done
        assert running.cancelled() and not Path("second.started").exists()


def test_an_exception_in_the_block_cancels_what_is_left(client):
    with pytest.raises(KeyError), xce.Executor(client, name="left") as pool:
        futures = [pool.submit(gated, "never") for _ in range(50)]
        futures.append(pool.submit(len, futures))
        started("never")
        raise KeyError
    assert all(future.cancelled() for future in futures)
    assert not list(client.jobs(name="left", state=["pending", "running"]))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_a_map_that_fails_cancels_the_rest(client):
    with xce.Executor(client, cpus=2) as pool:
        with pytest.raises(ZeroDivisionError):
            list(pool.map(lambda n: gated(f"gate{n}") if n else 1 / 0, range(20)))
        Path("gate1").touch()
    assert not Path("gate2.started").exists()


def test_what_calls_print_is_printed_here(client, capsys):
    with xce.Executor(client) as pool:
        pool.submit(print, "héllo", end="").result()
        pool.submit(os.write, 2, b"error").result()
    assert capsys.readouterr() == ("héllo", "error")


def test_as_completed_asyncio_and_joblib(pool):
    slow, quick = pool.submit(gated, "gate"), pool.submit(abs, -1)
    assert next(concurrent.futures.as_completed([slow, quick])) is quick
    Path("gate").touch()

    async def gather():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, pow, n, 2) for n in range(9)))

    assert asyncio.run(gather()) == [n * n for n in range(9)]
    for backend in ["xce", xce.joblib.Backend(pool)]:
        with joblib.parallel_config(backend):
            calls = (joblib.delayed(lambda n: (n, "XCE_HOST" in os.environ))(n) for n in range(300))
            assert joblib.Parallel()(calls) == [(n, True) for n in range(300)]
            outer = joblib.Parallel(return_as="generator")(map(joblib.delayed(abs), range(8)))
            inner = [joblib.Parallel()([joblib.delayed(abs)(n)]) for n in outer]
            assert inner == [[n] for n in range(8)]
            with pytest.raises(ZeroDivisionError):
                joblib.Parallel()(joblib.delayed(divmod)(1, n) for n in range(5))


def test_another_python_on_the_host_is_named(client, monkeypatch):
    monkeypatch.setattr("xce._executor.PYTHON", "cpython 3.4")
    with xce.Executor(client) as pool:
        error = pool.submit(abs, 1).exception()
    assert error.reason == "launch_failed"
    assert f"is cpython 3.{sys.version_info.minor} on this host" in str(error)
    assert "comes from cpython 3.4" in str(error)


@pytest.mark.parametrize("options", [{"queue": "nowhere"}, {"array": "1-2"}, {"nodes": 2}])
def test_options_that_cannot_work_are_refused_at_once(client, options):
    with pytest.raises(xce.Error):
        xce.Executor(client, **options)
    assert not list(Path().iterdir())
