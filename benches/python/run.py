"""Times the Python package beside its peers, on the same two slots, and checks every result.

    benches/python/run.py [--rounds N] [SYSTEM...]

Each system gets a new process in each round, in a network namespace that has only loopback.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from systems import SYSTEMS, System

NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1"}
LARGE = 100_000_000
# These start an interpreter for each call, and so get this many calls in place of thousands.
FEW_CALLS = {"hyperqueue": 100, "submitit": 10}


def increment(number: int) -> int:
    return number + 1


def seconds(work: Callable[[], object], expected: object) -> float:
    began = time.perf_counter()
    result = work()
    took = time.perf_counter() - began
    if result != expected:
        raise SystemExit("a wrong result")
    return took


def chain(system: System, length: int) -> object:
    value = 0
    for _ in range(length):
        future = system.submit(increment, value)
        value = future if system.chains else system.gather([future])[0]
    return system.gather([value])[0] if system.chains else value


def measure(name: str) -> dict[str, float]:
    began, figures = time.perf_counter(), {}
    mapped, separate = FEW_CALLS.get(name, 100_000), FEW_CALLS.get(name, 10_000)
    hops = 3 if name in FEW_CALLS else 200
    with SYSTEMS[name]() as system:

        def call(function: Callable[..., object], item: object) -> object:
            return system.gather([system.submit(function, item)])[0]

        seconds(lambda: call(increment, 0), 1)
        figures["From nothing to a first result, s"] = time.perf_counter() - began
        system.map(increment, range(hops))
        times = [seconds(lambda: call(increment, 1), 2) for _ in range(hops)]
        figures["One call on a warm pool, p50 in ms"] = 1000 * statistics.median(times)
        took = seconds(lambda: chain(system, hops), hops)
        figures["A chain of 200 futures, ms a hop"] = 1000 * took / hops
        took = seconds(
            lambda: system.gather([system.submit(increment, n) for n in range(separate)]),
            list(range(1, separate + 1)),
        )
        figures["10,000 separate `submit` calls, calls/s"] = separate / took
        data = os.urandom(LARGE)
        if name != "hyperqueue":
            figures["A 100 MB argument, s"] = seconds(lambda: call(length_of, data), LARGE)
        figures["A 100 MB result, s"] = seconds(lambda: call(filled, LARGE), filled(LARGE))
        took = seconds(lambda: system.map(increment, range(mapped)), list(range(1, mapped + 1)))
        figures["`map` of 100,000 calls, calls/s"] = mapped / took
    return figures


def length_of(data: bytes) -> int:
    return len(data)


def filled(length: int) -> bytes:
    return b"x" * length


def measure_apart(name: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        isolate = ["unshare", "--net", "--map-current-user", "--keep-caps", "sh", "-c"]
        command = [sys.executable, str(Path(__file__).absolute()), "--one", name]
        subprocess.run(
            [*isolate, 'ip link set lo up && exec "$@"', "sh", *command],
            cwd=folder,
            env={**os.environ, **NO_TELEMETRY},
            stdout=sys.stderr,
            check=True,
        )
        figures: dict[str, float] = json.loads(Path(folder, "figures").read_text())
        return figures


def spread(values: list[float]) -> str:
    if not values:
        return "Not measured"
    figures = (statistics.median(values), min(values), max(values))
    middle, least, most = (f"{it:,.0f}" if it >= 1000 else f"{it:.3g}" for it in figures)
    return f"{middle} ({least} to {most})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=list(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        Path("figures").write_text(json.dumps(measure(arguments.one)))
        return
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for name in arguments.systems:
            for work, figure in measure_apart(name).items():
                table[work][name].append(figure)
    print("| Work |", " | ".join(arguments.systems), "|")
    for work, row in table.items():
        print("|", work, "|", " | ".join(spread(row[name]) for name in arguments.systems), "|")


if __name__ == "__main__":
    main()
