"""The table's rows: each feature's inputs, and the check of its result."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import xce
from cluster import CPUS, QUEUES
from interface import FUNCTION, Filter, Interface, Job, run
from via_python import graph_of

T = TypeVar("T")
NAMES = [f"{verb}-{letter}" for verb in ("align", "train", "render", "fold") for letter in "abcde"]
BULK_LIMIT = 10_000
SAMPLES = 5


def expect(is_right: object) -> None:
    if not is_right:
        raise AssertionError("a wrong result")


@cache
def collatz(number: int) -> int:
    return 0 if number == 1 else 1 + collatz(3 * number + 1 if number % 2 else number // 2)


def feature(title: str, size: int) -> Callable[[T], T]:
    """Makes a method a row. It gets an interface, and `size` or ten times that."""

    def mark(method: Any) -> Any:
        method.title, method.size = title.format(f"{size:,}"), size
        return method

    return mark


class Scenario:
    """A cluster in some state, with the features that are timed in that state."""

    def __init__(self, client: xce.Client, scaled: Callable[[int], int]) -> None:
        self.client, self.random, self.times = client, Random(1), list[float]()
        self.prepare(scaled)

    @classmethod
    def hosts(cls, scaled: Callable[[int], int]) -> int:
        return 1

    def prepare(self, scaled: Callable[[int], int]) -> None:
        raise NotImplementedError

    def timed(self, operation: Callable[..., T], *arguments: object) -> T:
        began = time.perf_counter()
        result = operation(*arguments)
        self.times.append(time.perf_counter() - began)
        return result

    def rows(self, ids: Iterable[int]) -> list[Any]:
        return list(self.client.jobs(ids, all=True))

    def expect_rows(self, via: Interface, rows: list[str], wanted: Iterable[object]) -> None:
        texts = {str(it) for it in wanted}
        expect(rows and len(rows) == len(set(rows)) and texts.issuperset(rows))
        expect(len(rows) == len(texts) or not via.shows_all)

    def expect_jobs(self, via: Interface, filter: Filter, ids: Iterable[object]) -> None:
        self.expect_rows(via, self.timed(via.jobs, filter), ids)

    def unlike(self, count: int, names: list[str] = NAMES) -> list[Job]:
        pick, between = self.random.choice, self.random.randint
        return [
            Job(pick(names), pick([1, 1, 2, 4]), between(64, 4096), between(1, 600))
            for _ in range(count)
        ]

    def add(self, jobs: list[Job], program: str = "true") -> dict[int, Job]:
        specs = [xce.JobSpec([program], **job.options()) for job in jobs]
        parts = [specs[first : first + BULK_LIMIT] for first in range(0, len(specs), BULK_LIMIT)]
        ids = [job.id for part in parts for job in self.client.submit_bulk(part)]
        return dict(zip(ids, jobs, strict=True))

    def drain(self) -> None:
        while (counts := self.client.queues()[0].counts).pending or counts.running:
            time.sleep(0.005)

    def occupy(self, **options: Any) -> int:
        job = self.client.submit(["sh", "-c", "echo; exec sleep 3600"], time="1h", **options)
        next(job.follow())
        return int(job.id)

    def dependencies(self, count: int) -> list[list[int]]:
        """Each step follows up to three of the 50 before it, and the last follows all."""
        recent = [range(max(0, step - 50), step) for step in range(count - 1)]
        steps = [self.random.sample(it, min(len(it), self.random.randint(0, 3))) for it in recent]
        return [*steps, sorted(set(range(count - 1)).difference(*steps))]


class Idle(Scenario):
    ELEMENTS, STEPS, MEGABYTES = 10_000, 1_000, 10

    def prepare(self, scaled: Callable[[int], int]) -> None:
        submit, indexes = self.client.submit, range(1, scaled(self.ELEMENTS) + 1)
        self.held = submit(["true"], array=indexes, hold=True).id
        self.ended = submit(function=FUNCTION, array=indexes).wait().id
        steps = self.dependencies(scaled(self.STEPS))
        self.flow = self.client.submit_graph(graph_of(steps, hold=True))[0].id
        self.output = self.random.randbytes(scaled(self.MEGABYTES * 500_000)).hex("\n", 40)
        Path("output").write_text(self.output)
        self.talker = submit(["cat", "output"]).wait().id

    @feature("Run an array of {}", 200)
    def array(self, via: Interface, size: int) -> None:
        (job,) = self.rows([self.timed(via.array, size)])
        expect(job.counts.done == size)

    @feature("Run {} jobs that are all unlike", 200)
    def unlike_jobs(self, via: Interface, size: int) -> None:
        def work(jobs: list[Job]) -> list[int]:
            ids = via.bulk(jobs)
            self.drain()
            return ids

        ids = self.timed(work, [job._replace(cpus=1) for job in self.unlike(size)])
        expect([job.state for job in self.rows(ids)] == ["done"] * size)

    @feature("Run a graph of {} steps", 100)
    def graph(self, via: Interface, size: int) -> None:
        steps = self.dependencies(size)
        first = self.timed(via.graph, steps)
        jobs = {job.name: job for job in self.rows(range(first, first + size))}
        for step, after in enumerate(steps):
            job = jobs[f"step{step}"]
            expect(job.state == "done")
            expect(all(jobs[f"step{it}"].ended_at <= job.started_at for it in after))

    @feature("Call a function {} times, and read the results", 10_000)
    def calls(self, via: Interface, size: int) -> None:
        numbers = [self.random.randint(1, 5000) for _ in range(size)]
        results = self.timed(via.calls, [str(it) for it in numbers])
        expect(results == [str(collatz(it)) for it in numbers])

    @feature("List {} waiting elements", ELEMENTS)
    def elements(self, via: Interface, size: int) -> None:
        wanted = [f"{self.held}_{index + 1}" for index in range(size)]
        self.expect_jobs(via, {"id": str(self.held), "elements": "true"}, wanted)

    @feature("List {} ended elements", ELEMENTS)
    def ended_elements(self, via: Interface, size: int) -> None:
        wanted = [f"{self.ended}_{index + 1}" for index in range(size)]
        self.expect_jobs(via, {"id": str(self.ended), "elements": "true", "all": "true"}, wanted)

    @feature("Show a graph of {} steps", STEPS)
    def steps(self, via: Interface, size: int) -> None:
        self.expect_rows(via, self.timed(via.steps, self.flow), [f"step{it}" for it in range(size)])

    @feature("Read {} MB of output", MEGABYTES)
    def logs(self, via: Interface, size: int) -> None:
        text = self.timed(via.logs, self.talker)
        expect(text == self.output if via.shows_all else text and text in self.output)


class Backlog(Scenario):
    """The host is full, and jobs wait that ask for different CPUs, memory and times."""

    JOBS = 5_000

    def prepare(self, scaled: Callable[[int], int]) -> None:
        self.occupy(cpus=CPUS)
        self.waiting = self.add(self.unlike(scaled(self.JOBS)))

    def check_submitted(self, submit: Callable[[list[Job]], list[int]], size: int) -> None:
        jobs = self.unlike(size, ["extra"])
        rows = self.rows(self.timed(submit, jobs))
        expect([Job(it.name, it.cpus, it.mem >> 20, it.time_limit // 60) for it in rows] == jobs)
        run("xcectl", "cancel", "--name", "extra")

    @feature("List {} waiting jobs", JOBS)
    def waiting_jobs(self, via: Interface, size: int) -> None:
        self.expect_jobs(via, {"state": "pending"}, self.waiting)

    @feature("Show one of {} waiting jobs", JOBS)
    def show(self, via: Interface, size: int) -> None:
        for id in self.random.sample(list(self.waiting), SAMPLES):
            expect(self.waiting[id].name in self.timed(via.show, id))

    @feature("Say why one of {} jobs waits", JOBS)
    def why(self, via: Interface, size: int) -> None:
        for id in self.random.sample(list(self.waiting), SAMPLES):
            expect(re.search(r"CPU|\((Resources|Priority)\)", self.timed(via.why, id)))

    @feature("List the queues, or the overview, with {} jobs", JOBS)
    def queues(self, via: Interface, size: int) -> None:
        self.expect_rows(via, self.timed(via.names, "queues"), QUEUES)

    @feature("Submit {} jobs one by one", 50)
    def submit(self, via: Interface, size: int) -> None:
        self.check_submitted(via.submit, size)

    @feature("Submit {} jobs at once", 1_000)
    def bulk(self, via: Interface, size: int) -> None:
        self.check_submitted(via.bulk, size)

    @feature("Hold {} jobs, or release them", 100)
    def hold(self, via: Interface, size: int) -> None:
        ids = self.random.sample(list(self.waiting), size)
        for verb, state in [("hold", "held"), ("release", "pending")]:
            self.timed(via.control, verb, ids)
            expect([job.state for job in self.rows(ids)] == [state] * size)

    @feature("Update {} jobs", 100)
    def update(self, via: Interface, size: int) -> None:
        ids, minutes = self.random.sample(list(self.waiting), size), self.random.randint(601, 9999)
        self.timed(via.update, ids, minutes)
        expect([job.time_limit for job in self.rows(ids)] == [minutes * 60] * size)

    @feature("Cancel one name in twenty among {} jobs", JOBS)
    def cancel(self, via: Interface, size: int) -> None:
        name = self.waiting[min(self.waiting)].name
        ids = [id for id, job in self.waiting.items() if job.name == name]
        self.timed(via.cancel, name)
        expect([job.state for job in self.rows(ids)] == ["cancelled"] * len(ids))
        self.waiting |= self.add([self.waiting.pop(id) for id in ids])
        expect(self.client.queues()[0].counts.pending == size)


class History(Scenario):
    """Jobs have run, and one in fifty has failed."""

    JOBS = 2_000

    def prepare(self, scaled: Callable[[int], int]) -> None:
        self.ended, self.failed = dict[int, Job](), dict[int, Job]()
        for _ in range(10):
            jobs = self.unlike(scaled(self.JOBS) // 10)
            failures = 1 + len(jobs) // 50
            self.failed |= self.add(jobs[:failures], "false")
            self.ended |= self.failed | self.add(jobs[failures:])
            self.drain()

    @feature("List {} ended jobs", JOBS)
    def history(self, via: Interface, size: int) -> None:
        self.expect_jobs(via, {"all": "true"}, self.ended)

    @feature("Find the failures of one name among {}", JOBS)
    def search(self, via: Interface, size: int) -> None:
        name = self.failed[min(self.failed)].name
        wanted = [id for id, job in self.failed.items() if job.name == name]
        self.expect_jobs(via, {"all": "true", "name": name, "state": "failed"}, wanted)

    @feature("Show what one of {} ended jobs used", JOBS)
    def used(self, via: Interface, size: int) -> None:
        for id in self.random.sample(list(self.ended), SAMPLES):
            peak = self.timed(via.peak_mem, id)
            recorded = self.client.job(id).show().attempts[0].peak_mem
            # seff rounds to a hundredth of a mebibyte.
            expect(recorded is not None and abs(peak - recorded) < 2**20 / 100)

    @feature("Read the events of {} jobs", JOBS)
    def events(self, via: Interface, size: int) -> None:
        last = int(run("xcectl", "events").splitlines()[-1].split()[0])
        expect(last > 3 * len(self.ended))
        expect(self.timed(via.events, last) == list(range(1, last + 1)))

    @feature("Sum up the usage of {} jobs", JOBS)
    def usage(self, via: Interface, size: int) -> None:
        expect(self.timed(via.usage, "user") == [len(self.ended)])

    @feature("List the usage of each of {} jobs", JOBS)
    def usage_by_job(self, via: Interface, size: int) -> None:
        attempts = self.timed(via.usage, "job")
        expect(set(attempts) == {1} and (len(attempts) == len(self.ended) or not via.shows_all))


class Hosts(Scenario):
    """One parallel job holds every CPU of many workers."""

    HOSTS = 10

    @classmethod
    def hosts(cls, scaled: Callable[[int], int]) -> int:
        return scaled(cls.HOSTS)

    def prepare(self, scaled: Callable[[int], int]) -> None:
        self.job = self.occupy(nodes=self.hosts(scaled), tasks_per_node=CPUS)

    @feature("List {} hosts", HOSTS)
    def host_list(self, via: Interface, size: int) -> None:
        self.expect_rows(via, self.timed(via.names, "hosts"), [f"n{it}" for it in range(size)])

    @feature(f"Run {CPUS} tasks on each of {{}} hosts", HOSTS)
    def tasks(self, via: Interface, size: int) -> None:
        self.expect_rows(via, self.timed(via.tasks, self.job), range(size * CPUS))


SCENARIOS = [Idle, Backlog, History, Hosts]
FEATURES = {
    name: (scenario, method)
    for scenario in SCENARIOS
    for name, method in vars(scenario).items()
    if hasattr(method, "size")
}
