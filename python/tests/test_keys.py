import os
import signal
from pathlib import Path

import pytest
from conftest import gated, output_of, program, started

import xce

PROGRAM = """
    import os, pathlib, time, xce

    def step(name, *inputs):
        with open("ran", "a") as ran:
            print(name, file=ran)
        pathlib.Path(name + ".started").touch()
        while name == "slow" and not os.path.exists("gate"):
            time.sleep(0.01)
        assert name != "flaky" or os.path.exists("mended")
        return name * 20_000 + "".join(inputs)

    with xce.Executor(key={key!r}) as pool:
        same = [pool.submit(step, "same") for _ in range(2)]
        last = pool.submit(step, "last", pool.submit(step, "slow"), *same)
        after_flaky = pool.submit(step, "after", pool.submit(step, "flaky"))
        print("submitted", flush=True)
        print(len(last.result()), after_flaky.exception() is None)
"""


def test_a_new_process_picks_up_the_calls_of_a_killed_one(client):
    process = program(PROGRAM.format(key="killed"))
    assert process.stdout.readline() == "submitted\n"
    started("slow")
    process.send_signal(signal.SIGKILL)
    process.communicate()
    Path("gate").touch()
    with xce.Executor(client, key="killed") as pool:
        futures = pool.futures()
        lengths = [None if it.exception() else len(it.result()) for it in futures]
        assert lengths == [80_000, 80_000, 80_000, 320_000, None, None]
        assert pool.submit(len, futures[3]).result() == 320_000
    assert sorted(Path("ran").read_text().split()) == ["flaky", "last", "same", "same", "slow"]
    with xce.Executor(client, key="another") as pool:
        assert pool.futures() == []


def test_a_program_that_is_run_again_repeats_only_what_failed(cluster):
    Path("gate").touch()
    assert output_of(PROGRAM.format(key="again")) == "submitted\n320000 False\n"
    Path("ran").unlink()
    Path("mended").touch()
    for _ in range(2):
        assert output_of(PROGRAM.format(key="again")) == "submitted\n320000 True\n"
        assert Path("ran").read_text().split() == ["flaky", "after"]


def test_a_changed_call_never_gets_an_earlier_result(client):
    for factor, count in [(2, 100), (3, 100), (2, 150)]:
        with xce.Executor(client, key="changed") as pool:
            results = pool.map(lambda n, factor=factor: n * factor, range(count))
            assert list(results) == [n * factor for n in range(count)]
    with xce.Executor(client, key="changed") as pool:
        assert len(pool.futures()) == 250
    for seed in "12":
        with xce.Executor(client, key="changed", env={"SEED": seed}) as pool:
            assert pool.submit(os.getenv, "SEED").result() == seed


def test_a_scripts_classes_and_sets_are_recognised_and_an_edited_module_is_not(cluster):
    source = """
        import dataclasses, enum, xce, mine

        class Kind(enum.Enum):
            ONE = 1

        @dataclasses.dataclass
        class Settings:
            kind: Kind
            tags: set

        def run(settings):
            open("ran", "a").write("x")
            return mine.FACTOR * len(settings.tags), "a" in {"a", "b", "c", "d"}

        with xce.Executor(key="classes") as pool:
            print(*pool.submit(run, Settings(Kind.ONE, set("abcdefgh"))).result())
    """
    for factor, moved, runs in [(1, "", "x"), (1, "\n\n", "x"), (10, "", "xx")]:
        Path("mine.py").write_text(f"FACTOR = {factor}")
        assert output_of(moved + source) == f"{8 * factor} True\n"
        assert Path("ran").read_text() == runs


def test_an_edit_behind_a_wrapper_or_an_import_makes_a_new_call(cluster):
    Path("outer.py").write_text("from inner import scale\ndef run(n): return scale(n)")
    source = """
        import inner, outer, xce
        with xce.Executor(key="wrapped") as pool:
            print(pool.submit(inner.scale, 1).result(), pool.submit(outer.run, 1).result())
    """
    for factor in [1, 10]:
        cached = f"import functools\n@functools.cache\ndef scale(n): return n * {factor}"
        Path("inner.py").write_text(cached)
        assert output_of(source) == f"{factor} {factor}\n"


def test_a_module_that_is_edited_before_its_call_starts_fails_the_call(cluster):
    Path("late.py").write_text("def run(): return 1")
    said = output_of("""
        import late, pathlib, xce
        with xce.Executor(key="late", hold=True) as pool:
            future = pool.submit(late.run)
            pathlib.Path("late.py").write_text("def run(): return 22")
            future.job.release()
            print(future.exception())
    """)
    assert "late.py has been edited" in said


def test_a_future_of_another_executor_counts_with_its_key_or_value(client):
    for text in ["old", "new"]:
        Path("data").write_text(text)
        with xce.Executor(client, key=f"load-{text}") as loader:
            loader.submit(Path("data").read_text).result()
        with xce.Executor(client, key=f"load-{text}") as loader, xce.Executor(client) as plain:
            inputs = [loader.submit(Path("data").read_text), plain.put(text)]
            with xce.Executor(client, key="upper") as pool:
                assert [pool.submit(str.upper, it).result() for it in inputs] == [text.upper()] * 2


def test_a_reader_that_fails_leaves_the_calls_running(client):
    with xce.Executor(client, key="watched") as owner:
        future = owner.submit(gated, "gate", 1)
        with pytest.raises(KeyError), xce.Executor(client, key="watched") as reader:
            assert len(reader.futures()) == 1
            raise KeyError
        Path("gate").touch()
        assert future.result() == 1
