"""`xcectl`, with the output that people read wherever that can be checked."""

from __future__ import annotations

import json
import re
from pathlib import Path

from interface import FUNCTION, PRINT_RANK, Filter, Interface, Job, flags, run


def first_column(*words: object) -> list[str]:
    return [line.split(maxsplit=1)[0] for line in run("xcectl", *words).splitlines()]


def submit(options: dict[str, str], *command: str, stdin: str = "") -> int:
    return int(
        run("xcectl", "submit", *(f"--{it}" for it in flags(options)), *command, stdin=stdin)
    )


class Xcectl(Interface):
    def submit(self, jobs: list[Job]) -> list[int]:
        return [submit(job.options(), "--", "true") for job in jobs]

    def array(self, size: int) -> int:
        return submit({"array": f"1-{size}", "stdout": "none", "wait": "true"}, "--", "true")

    def graph(self, steps: list[list[int]]) -> int:
        text = '[defaults]\nstdout = "none"\nstderr = "none"\n'
        for step, after in enumerate(steps):
            names = json.dumps([f"step{it}" for it in after])
            text += f'[[step]]\nname = "step{step}"\nrun = "true"\nafter = {names}\n'
        Path("graph.toml").write_text(text)
        return int(json.loads(run("xcectl", "flow", "run", "--json", "graph.toml"))["id"])

    def calls(self, inputs: list[str]) -> list[str]:
        options = {"function": FUNCTION, "input-lines": "-", "wait": "true"}
        return run("xcectl", "results", submit(options, stdin="\n".join(inputs))).split()

    def tasks(self, id: int) -> list[str]:
        return run("xcectl", "tasks", "--job", id, "--", *PRINT_RANK).split()

    def jobs(self, filter: Filter) -> list[str]:
        words = [it[3:] if it.startswith("id=") else f"--{it}" for it in flags(filter)]
        return first_column("jobs", "--no-headings", *words)

    def steps(self, id: int) -> list[str]:
        return re.findall(r"step\d+", run("xcectl", "flow", "status", id))

    def show(self, id: int) -> str:
        return run("xcectl", "show", id)

    def why(self, id: int) -> str:
        return run("xcectl", "why", id)

    def peak_mem(self, id: int) -> float:
        return int(json.loads(run("xcectl", "show", "--json", id))["attempts"][0]["peak_mem"])

    def control(self, verb: str, ids: list[int]) -> None:
        run("xcectl", verb, *ids)

    def update(self, ids: list[int], minutes: int) -> None:
        run("xcectl", "update", *ids, f"--time={minutes}m")

    def cancel(self, name: str) -> None:
        run("xcectl", "cancel", "--name", name)

    def logs(self, id: int) -> str:
        return run("xcectl", "logs", id)

    def events(self, count: int) -> list[int]:
        return [int(it) for it in first_column("events", "--after", 0)]

    def usage(self, by: str) -> list[int]:
        headings, *rows = run("xcectl", "usage", "--by", by).splitlines()
        column = headings.split().index("ATTEMPTS")
        return [int(row.split()[column]) for row in rows]

    def names(self, subject: str) -> list[str]:
        return first_column(subject, "--no-headings")
