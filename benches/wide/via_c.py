"""The C library, through client.c. A figure includes that program's start and its connecting."""

from __future__ import annotations

import json

from interface import FUNCTION, PRINT_RANK, Filter, Interface, Job, flags, run


def client(*words: object, lines: list[str] | None = None) -> str:
    return run("../client", *words, stdin="".join(f"{line}\n" for line in lines or []))


def submit(how: str, jobs: list[Job]) -> list[int]:
    lines = [" ".join(flags(job.options())) for job in jobs]
    return [int(id) for id in client(how, len(jobs), lines=lines).split()]


class C(Interface):
    def submit(self, jobs: list[Job]) -> list[int]:
        return submit("submit", jobs)

    def bulk(self, jobs: list[Job]) -> list[int]:
        return submit("bulk", jobs)

    def array(self, size: int) -> int:
        return int(client("run", 1, lines=[f"array=1-{size} stdout=none"]))

    def graph(self, steps: list[list[int]]) -> int:
        lines = [
            f"name=step{step} stdout=none\n{' '.join(map(str, after))}"
            for step, after in enumerate(steps)
        ]
        return int(client("graph", len(steps), lines=lines))

    def calls(self, inputs: list[str]) -> list[str]:
        return client("calls", len(inputs), FUNCTION, lines=inputs).split()

    def tasks(self, id: int) -> list[str]:
        return client("tasks", id, *PRINT_RANK).split()

    def jobs(self, filter: Filter) -> list[str]:
        return client("jobs", 0, *flags(filter)).split()

    def steps(self, id: int) -> list[str]:
        return [step["name"] for step in json.loads(client("flow", id))["steps"]]

    def show(self, id: int) -> str:
        return client("show", id)

    def why(self, id: int) -> str:
        return str(json.loads(client("why", id))["reason"]["text"])

    def peak_mem(self, id: int) -> float:
        return int(client("peak", id))

    def control(self, verb: str, ids: list[int]) -> None:
        client(verb, len(ids), lines=[str(id) for id in ids])

    def update(self, ids: list[int], minutes: int) -> None:
        client("update", len(ids), f"time={minutes}m", lines=[str(id) for id in ids])

    def logs(self, id: int) -> str:
        return client("logs", id)

    def events(self, count: int) -> list[int]:
        return [int(sequence) for sequence in client("events", count).split()]

    def names(self, subject: str) -> list[str]:
        return [row["name"] for row in json.loads(client("describe", 0, subject))]
