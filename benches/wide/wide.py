"""Times every feature through every interface, at a usual size and at ten times that.

A cell has the two median times in ms, and a wrong result ends the run. The package `xce` must be
installed, and the page needs Chromium and `npm ci --prefix tests/web`.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from cluster import cluster
from features import FEATURES, SCENARIOS, Scenario
from interface import Interface, run
from via_c import C
from via_page import Page
from via_python import Python
from via_rest import Rest
from via_slurm import Slurm
from via_xcectl import Xcectl

HERE = Path(__file__).absolute().parent
INTERFACES: dict[str, type[Interface]] = {
    it.__name__.lower(): it for it in (Xcectl, C, Python, Rest, Page, Slurm)
}
GROWTH = (1, 10)
# The seconds of each round, by feature, interface and growth.
times: dict[tuple[str, str, int], list[float]] = defaultdict(list)


def build(folder: Path, programs: Path) -> None:
    """Makes the C client, the function and Slurm's commands, and puts the programs on PATH."""
    os.environ["PATH"] = os.pathsep.join([str(folder / "slurm"), str(programs), os.environ["PATH"]])
    run("xcectl", "compat", folder / "slurm")
    library = folder / "libxceclient.so.0"
    library.symlink_to(programs / "libxceclient.so")
    cc = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{HERE}/../../include"]
    run(*cc, HERE / "client.c", library, f"-Wl,-rpath,{folder}", "-o", folder / "client")
    function = HERE / "../../examples/functions/collatz.c"
    run(*cc, "-shared", "-fPIC", function, "-o", folder / "libcollatz.so")


def measure(kind: type[Scenario], growth: int, arguments: argparse.Namespace) -> None:
    def scaled(size: int) -> int:
        return max(1, round(size * growth * float(arguments.scale)))

    rows = [row for row in arguments.rows if FEATURES[row][0] is kind]
    if not rows:
        return
    with cluster(kind.hosts(scaled)) as client:
        scenario = kind(client, scaled)
        for name in arguments.interfaces:
            with closing(INTERFACES[name]()) as via:
                for row in rows:
                    print(f"{row} through {name}, at {growth} N", file=sys.stderr)
                    method = FEATURES[row][1]
                    scenario.times.clear()
                    with suppress(NotImplementedError):
                        method(scenario, via, scaled(method.size))
                        times[row, name, growth].append(statistics.mean(scenario.times))


def cell(row: str, name: str) -> str:
    medians = [
        1000 * statistics.median(it) for growth in GROWTH if (it := times[row, name, growth])
    ]
    return " / ".join(f"{it:,.0f}" if it >= 10 else f"{it:.1f}" for it in medians) or "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    help = "the folder of the programs and libxceclient.so (default: that of xced on PATH)"
    parser.add_argument("--programs", type=Path, help=help)
    arguments = parser.parse_args()
    programs = (arguments.programs or Path(shutil.which("xced") or "xced").parent).absolute()
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder), programs)
        for kind in SCENARIOS * arguments.rounds:
            for growth in GROWTH:
                with tempfile.TemporaryDirectory(dir=folder) as own:
                    os.chdir(own)
                    measure(kind, growth, arguments)
                    os.chdir(folder)
    print("| Feature, in ms at this size / at ten times |", " | ".join(arguments.interfaces), "|")
    print("|---" * (1 + len(arguments.interfaces)) + "|")
    for row in arguments.rows:
        cells = [cell(row, name) for name in arguments.interfaces]
        print("|", FEATURES[row][1].title, "|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
