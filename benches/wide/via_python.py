"""The Python package, with one client that stays connected."""

from __future__ import annotations

from itertools import islice
from typing import Any

import xce
from interface import FUNCTION, Filter, Interface, Job


def graph_of(steps: list[list[int]], **options: Any) -> xce.Graph:
    graph = xce.Graph()
    added: list[xce.Step] = []
    for step, after in enumerate(steps):
        earlier = [added[it] for it in after]
        added.append(
            graph.add(["true"], after=earlier, name=f"step{step}", stdout="none", **options)
        )
    return graph


class Python(Interface):
    def __init__(self) -> None:
        self.client = xce.Client()

    def submit(self, jobs: list[Job]) -> list[int]:
        return [self.client.submit(["true"], **job.options()).id for job in jobs]

    def bulk(self, jobs: list[Job]) -> list[int]:
        specs = [xce.JobSpec(["true"], **job.options()) for job in jobs]
        return [job.id for job in self.client.submit_bulk(specs)]

    def array(self, size: int) -> int:
        return int(self.client.submit(["true"], array=f"1-{size}", stdout="none").wait().id)

    def graph(self, steps: list[list[int]]) -> int:
        jobs = self.client.submit_graph(graph_of(steps))
        jobs[-1].wait()
        return int(jobs[0].id)

    def calls(self, inputs: list[str]) -> list[str]:
        job = self.client.submit(function=FUNCTION, inputs=inputs)
        job.wait()
        return [result.data.decode().strip() for result in job.results()]

    def jobs(self, filter: Filter) -> list[str]:
        named: dict[str, Any] = {key: value == "true" or value for key, value in filter.items()}
        rows = self.client.jobs(named.pop("id", None), **named)
        return [str(row.id) if row.index is None else f"{row.id}_{row.index}" for row in rows]

    def steps(self, id: int) -> list[str]:
        return [step.name for step in self.client.job(id).flow().steps]

    def show(self, id: int) -> str:
        return str(self.client.job(id).show().name)

    def why(self, id: int) -> str:
        return str(self.client.job(id).why().to_dict()["reason"]["text"])

    def peak_mem(self, id: int) -> float:
        return int(self.client.job(id).show().attempts[0].peak_mem or 0)

    def control(self, verb: str, ids: list[int]) -> None:
        self.client.control(verb, ids)

    def update(self, ids: list[int], minutes: int) -> None:
        self.client.control("update", ids, time=f"{minutes}m")

    def logs(self, id: int) -> str:
        return str(self.client.job(id).logs())

    def events(self, count: int) -> list[int]:
        return [event.sequence for event in islice(self.client.events(after=0), count)]

    def names(self, subject: str) -> list[str]:
        return [row.name for row in getattr(self.client, subject)()]
