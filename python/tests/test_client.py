import os
import signal
import subprocess
import threading
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from conftest import output_of, program, until

import xce

REPOSITORY = Path(__file__).parents[2]


def test_a_job_runs_with_its_options_and_gives_typed_answers(client):
    job = client.submit(
        ["sh", "-c", 'echo "$A $XCE_CPUS $0"; exit 3', Path("a b")],
        cpus=2,
        mem="100M",
        time=timedelta(minutes=1),
        env={"A": True},
        retry_on=[75, 143],
        retries=1,
        begin=timedelta(milliseconds=5),
    )
    ended = job.wait()
    assert (ended.state, ended.exit_code, ended.mem) == ("failed", 3, 100 << 20)
    assert (ended.reason.code, ended.time_limit) == ("exit", 60)
    assert abs(datetime.now(timezone.utc) - ended.ended_at) < timedelta(hours=1)
    assert job.logs() == "".join(job.follow()) == "True 2 a b\n"
    assert job.show().attempts[0].host == client.hosts()[0].name
    assert "75,143" in str(job.show().options)
    assert job.resubmit(cpus=1).wait().cpus == 1
    with pytest.raises(AttributeError, match="no field 'exitcode'"):
        _ = ended.exitcode


def test_a_script_brings_its_directives(client):
    Path("job.sh").write_text("\ufeff#!/bin/sh\r\n#XCE --name from-script\r\necho $1\r\n")
    job = client.submit(["hello"], script="job.sh")
    assert (job.wait().name, job.logs()) == ("from-script", "hello\n")


def test_an_array_is_controlled_and_listed(client):
    job = client.submit(["true"], array=range(10, 0, -3), hold=True, name="listed")
    assert [row.index for row in client.jobs(job, elements=True)] == [1, 4, 7, 10]
    with pytest.raises(TimeoutError):
        job.wait(timeout=0)
    with pytest.raises(xce.InvalidError, match="matches nothing"):
        job.cancel(state=[])
    assert list(client.jobs([])) == []
    assert job.element(4).cancel() == 1
    assert job.update(priority=-5) == 3
    assert job.why().state == "held"
    assert job.release(state="held") == 3
    assert job.wait().counts.done == 3
    listed = client.jobs(since=timedelta(hours=1), name="listed", elements=True, state="cancelled")
    assert [client.job(f"{row.id}_{row.index}") for row in listed] == [job.element(4)]


def test_one_verb_acts_on_many_jobs(client):
    jobs = [client.submit(["true"], hold=True, name="many") for _ in range(3)]
    array = client.submit(["true"], hold=True, array=range(3))
    assert client.control("update", [*jobs, array.element(1)], priority=-2) == 4
    assert [row.priority for row in client.jobs(jobs)] == [-2] * 3
    with pytest.raises(xce.InvalidError, match="only an update"):
        client.control("cancel", jobs, priority=1)
    with pytest.raises(TypeError):
        client.control("cancel", b"12")
    assert client.control("cancel", []) == 0
    assert client.control("cancel", client.jobs(array, elements=True, limit=2)) == 2
    with pytest.raises(xce.ConflictError, match="is cancelled"):
        client.control("release", [array.element(0), *client.jobs(name="many"), array.element(2)])
    assert [job.wait().state for job in [*jobs, array.element(2)]] == ["done"] * 4


def test_graphs_dependencies_and_events(client):
    events = client.events()
    graph = xce.Graph("pipeline", keep_going=True)
    first = graph.add(["sh", "-c", "echo 1 > a"])
    broken = graph.add(["false"], after=[first])
    graph.add(["true"], after=[broken])
    graph.add(["cat", "a"], after=[first], name="reader")
    jobs = client.submit_graph(graph)
    last = client.submit(["true"], after_any=jobs)
    assert last.wait().state == "done"
    states = [step.state for step in jobs[0].flow().steps]
    assert states == ["done", "failed", "cancelled", "done"] and jobs[3].logs() == "1\n"
    ended = next(it for it in events if it.kind == "ended" and it.id == jobs[1].id)
    assert (ended.exit_code, ended.reason.code) == (1, "exit")


def test_a_c_function_gets_an_input_for_each_element(client):
    source = REPOSITORY / "tests/cluster/c/functions.c"
    compile = ["cc", "-shared", "-fPIC", f"-I{REPOSITORY}/include", source, "-o", "libf.so"]
    subprocess.run(compile, check=True)
    inputs = [bytes([n % 256]) * (n % 5) for n in range(20_000)]
    job = client.submit(function="./libf.so:echo", inputs=inputs)
    job.wait()
    assert [(it.index, it.data) for it in job.results()] == list(enumerate(inputs))


@pytest.mark.parametrize(
    "options, kind, text",
    [
        ({"cpu": 1}, xce.InvalidError, "did you mean `cpus`"),
        ({"mem": 4}, xce.InvalidError, "at least 1M"),
        ({"array": []}, xce.InvalidError, "--array"),
        ({"cpus": [1, 2]}, xce.InvalidError, "--cpus"),
        ({"queue": "nowhere"}, xce.Error, "nowhere"),
        ({"cpus": 64, "now": True}, xce.CannotStartError, "64"),
        ({"after_ok": 999_999}, xce.NotFoundError, "999999"),
    ],
)
def test_a_refusal_is_a_typed_exception(client, options, kind, text):
    with pytest.raises(kind, match=text):
        client.submit(["true"], **options)


def test_every_field_of_every_listing_converts(client):
    job = client.submit(["true"])
    records = [job.wait(), job.show(), job.why(), client.cluster(), *client.hosts()]
    for record in [*records, *client.queues(), *job.show().attempts]:
        assert set(record.to_dict()) <= set(dir(record))
        for name in record.to_dict():
            assert (getattr(record, name) is None) == (record.to_dict()[name] is None)


def test_a_wait_lets_other_threads_run(client):
    job = client.submit(["true"], hold=True)
    timer = threading.Timer(0.05, job.release)
    timer.start()
    assert job.wait().state == "done"
    timer.join()


@pytest.mark.parametrize("wait", ["job.wait()", "list(job.follow())", "list(client.events())"])
def test_ctrl_c_ends_a_wait_and_the_client_goes_on(cluster, wait):
    process = program(f"""
        import signal, xce
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = xce.Client()
        job = client.submit(["true"], hold=True)
        try:
            print("waiting", flush=True)
            {wait}
        except KeyboardInterrupt:
            print(job.cancel())
    """)
    assert process.stdout.readline() == "waiting\n"
    until(lambda: Path(f"/proc/{process.pid}/stat").read_text().split()[2] == "S")
    process.send_signal(signal.SIGINT)
    assert process.communicate()[0] == "1\n"


def test_a_client_survives_fork(cluster):
    said = output_of("""
        import os, sys, xce
        client = xce.Client()
        job = client.submit(["true"])
        with xce.Executor() as pool:
            if os.fork() == 0:
                print(job.wait().state, client.submit(["false"]).wait().state)
                sys.exit()
            os.wait()
            print(job.wait().state, pool.submit(len, bytes(100_000)).result())
    """)
    assert said == "done failed\ndone 100000\n"


def test_a_local_cluster_ends_with_its_process(folder):
    process = program(
        """
        import time, xce
        cluster = xce.LocalCluster(cpus=1, labels={"kind": "laptop"})
        job = xce.Client().submit(["sh", "-c", "echo $$; exec sleep 600"], require="kind=laptop")
        print(next(job.follow()), end="", flush=True)
        time.sleep(600)
        """,
        env={**os.environ, "TMPDIR": str(folder)},
    )
    pid = int(process.stdout.readline())
    assert list(folder.glob("xce-*/state"))
    process.kill()
    process.communicate()
    until(lambda: not Path(f"/proc/{pid}").exists() and not list(folder.glob("xce-*/state")))


def test_a_local_cluster_names_a_bad_setting():
    with pytest.raises(xce.Error, match="cpuz"):
        xce.LocalCluster(cpuz=1)
