"""Compares two builds in interleaved rounds: an array's rate, and the cost of pending jobs.

    python3 benches/compare.py OLD/target/release target/release [ROUNDS] [PENDING_JOBS]

Each folder needs xced, xce-worker, xcectl and libxceclient.so.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARRAY_TASKS = 10_000


class Controller:
    """A lone controller of one build, in a folder of its own."""

    def __init__(self, build: Path, folder: Path, worker: str) -> None:
        self.build, self.folder = build, folder
        self.environment = {
            "PATH": f"{build}:/usr/bin:/bin",
            "HOME": str(folder),
            "XCE_ACCESS": str(folder / "state/admin.access"),
        }
        settings = f"state_dir = 'state'\nlisten = '127.0.0.1:0'\n[local_worker]\n{worker}\n"
        (folder / "controller.conf").write_text(settings)
        self.start()

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("w") as output:
            command = ["xced", "-c", "controller.conf"]
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.environment, stderr=output
            )
        while "ready on" not in log.read_text():
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.002)

    def run(self, *command: str) -> bytes:
        return subprocess.check_output(command, cwd=self.folder, env=self.environment)

    def count(self, state: str, query: str) -> int:
        return int(json.loads(self.run("xcectl", "--json", *query.split()))["counts"][state])

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) * 1024

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


def array_rate(build: Path, folder: Path) -> dict[str, float]:
    controller = Controller(build, folder, "cpus = 2")
    try:
        # The local worker joins only after the controller is ready.
        controller.run("xcectl", "submit", "--wait", "--stdout", "none", "--", "/bin/true")
        started = time.monotonic()
        options = f"--wait --array 1-{ARRAY_TASKS} --stdout none -- /bin/true"
        controller.run("xcectl", "submit", *options.split())
        seconds = time.monotonic() - started
        assert controller.count("done", "show 2") == ARRAY_TASKS
    finally:
        controller.stop()
    return {"An array on 2 slots, tasks/s": ARRAY_TASKS / seconds}


def pending_jobs(build: Path, folder: Path, jobs: int) -> dict[str, float]:
    controller, figures = Controller(build, folder, "enabled = false"), {}
    try:
        library, source = folder / "libxceclient.so.0", ROOT / "benches/c/submit.c"
        library.symlink_to(build / "libxceclient.so")
        flags = ["-O2", f"-I{ROOT}/include", "-pthread", "-Wl,-rpath,$ORIGIN", "-o", "submit"]
        # An older library lacks the functions of the program's other modes.
        flags += ["-no-pie", "-Wl,--unresolved-symbols=ignore-in-object-files"]
        controller.run("cc", *flags, str(source), library.name)
        empty, started = controller.resident_bytes(), time.monotonic()
        controller.run("./submit", str(jobs), "1000", "2")
        figures["Submits from C, jobs/s"] = jobs / (time.monotonic() - started)
        # A controller takes its snapshot once it has been quiet for a second.
        time.sleep(3)
        figures["Bytes for each pending job"] = (controller.resident_bytes() - empty) / jobs

        controller.process.kill()
        controller.process.wait()
        started = time.monotonic()
        controller.start()
        figures["A restart after kill -9, ms"] = 1000 * (time.monotonic() - started)
        assert controller.count("pending", "cluster") == jobs
        figures["Bytes for each after it"] = (controller.resident_bytes() - empty) / jobs
    finally:
        controller.stop()
    return figures


def spread(samples: list[float], decimals: int) -> str:
    median, least, most = statistics.median(samples), min(samples), max(samples)
    return f"{median:.{decimals}f} ({least:.{decimals}f} to {most:.{decimals}f})"


def main() -> None:
    old, new = (Path(folder).resolve() for folder in sys.argv[1:3])
    rounds = int(sys.argv[3]) if len(sys.argv) > 3 else 5
    jobs = int(sys.argv[4]) if len(sys.argv) > 4 else 1_000_000
    samples: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        for build in (old, new) if number % 2 else (new, old):
            # The usual temporary folder may be in memory, where a sync is free.
            with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
                figures = array_rate(build, Path(folder))
            with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
                figures |= pending_jobs(build, Path(folder), jobs)
            for name, figure in figures.items():
                samples[name][build].append(figure)
    print("| What | Old | New | New over old |")
    for name, by_build in samples.items():
        before, after = by_build[old], by_build[new]
        ratios = [b / a for a, b in zip(before, after, strict=True)]
        print(f"| {name} | {spread(before, 0)} | {spread(after, 0)} | {spread(ratios, 2)} |")


if __name__ == "__main__":
    main()
