"""What the features ask of an interface."""

from __future__ import annotations

import subprocess
from typing import Any, NamedTuple

FUNCTION = "../libcollatz.so:collatz"
PRINT_RANK = ["printenv", "XCE_RANK"]
# The keys are `id`, `name`, `state`, and the switches `all` and `elements`, whose value is "true".
Filter = dict[str, str]


class Job(NamedTuple):
    """A job that runs `true`."""

    name: str
    cpus: int
    mebibytes: int
    minutes: int

    def options(self) -> dict[str, Any]:
        sizes = {"mem": f"{self.mebibytes}M", "time": f"{self.minutes}m"}
        return {"name": self.name, "cpus": str(self.cpus), **sizes, "stdout": "none"}


def run(*command: object, stdin: str = "") -> str:
    words = [str(word) for word in command]
    ended = subprocess.run(words, input=stdin.encode(), capture_output=True, check=False)
    if ended.returncode:
        raise SystemExit(f"{words[:3]} exited with {ended.returncode}: {ended.stderr.decode()}")
    return ended.stdout.decode()


def flags(options: dict[str, str]) -> list[str]:
    return [name if value == "true" else f"{name}={value}" for name, value in options.items()]


class Interface:
    """A method that an interface leaves out is a feature that it lacks."""

    shows_all = True

    def close(self) -> None:
        pass

    def submit(self, jobs: list[Job]) -> list[int]:
        raise NotImplementedError

    def bulk(self, jobs: list[Job]) -> list[int]:
        raise NotImplementedError

    def array(self, size: int) -> int:
        """Runs an array to its end, and returns its id."""
        raise NotImplementedError

    def graph(self, steps: list[list[int]]) -> int:
        """Runs steps that each follow these earlier ones, and returns the first step's id."""
        raise NotImplementedError

    def calls(self, inputs: list[str]) -> list[str]:
        """Calls FUNCTION with each input, and returns the results."""
        raise NotImplementedError

    def tasks(self, id: int) -> list[str]:
        """Runs PRINT_RANK in each slot of a running job, and returns the lines."""
        raise NotImplementedError

    def jobs(self, filter: Filter) -> list[str]:
        """The ids, such as 12 or 12_3."""
        raise NotImplementedError

    def steps(self, id: int) -> list[str]:
        """The names of a graph's steps."""
        raise NotImplementedError

    def show(self, id: int) -> str:
        raise NotImplementedError

    def why(self, id: int) -> str:
        raise NotImplementedError

    def peak_mem(self, id: int) -> float:
        raise NotImplementedError

    def control(self, verb: str, ids: list[int]) -> None:
        raise NotImplementedError

    def update(self, ids: list[int], minutes: int) -> None:
        raise NotImplementedError

    def cancel(self, name: str) -> None:
        """Where verbs take no filter, a user lists the jobs first."""
        self.control("cancel", [int(id) for id in self.jobs({"name": name, "state": "pending"})])

    def logs(self, id: int) -> str:
        raise NotImplementedError

    def events(self, count: int) -> list[int]:
        """The sequence numbers of the cluster's events, which has this many."""
        raise NotImplementedError

    def usage(self, by: str) -> list[int]:
        """The attempts in each row of the report."""
        raise NotImplementedError

    def names(self, subject: str) -> list[str]:
        """The names of the "hosts" or the "queues"."""
        raise NotImplementedError
