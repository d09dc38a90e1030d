"""One member of an elastic job: keeps a torchrun going for the job's present generation.

    xcectl submit --nodes 1:8 -- python3 member.py train.py [ARG]...

The ranks and the rendezvous come from XCE, so the job can lose any member, the first included.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

FIRST_PORT = 29500
PORTS = 2000
POLL_SECONDS = 0.1
# Training also fails when a peer vanishes, and by default XCE gives a host up after five minutes.
SECONDS_TO_BLAME_A_PEER = 330
FINISHED = Path(os.environ["XCE_CHECKPOINT_DIR"], "finished")


def read_roster() -> Any:
    return json.loads(Path(os.environ["XCE_MEMBERS_FILE"]).read_text())


def start_torchrun(roster: Any) -> "subprocess.Popen[bytes]":
    # A port for each generation keeps a slow member from joining the wrong one.
    port = FIRST_PORT + (int(os.environ["XCE_JOB_ID"]) * 100 + roster["generation"]) % PORTS
    options = {
        "nnodes": roster["size"],
        "node-rank": roster["rank"],
        "nproc-per-node": roster["members"][roster["rank"]]["slots"],
        "master-addr": roster["members"][0]["address"],
        "master-port": port,
    }
    print(
        f"generation {roster['generation']}: rank {roster['rank']} of {roster['size']}", flush=True
    )
    flags = [f"--{name}={value}" for name, value in options.items()]
    return subprocess.Popen(["torchrun", *flags, *sys.argv[1:]])


def run_generation(roster: Any) -> int | None:
    """Returns the member's exit code, or None once there is another generation."""
    torchrun = start_torchrun(roster)
    give_up_at = None
    try:
        while read_roster()["generation"] == roster["generation"]:
            code = torchrun.poll()
            if code is not None:
                give_up_at = give_up_at or time.monotonic() + SECONDS_TO_BLAME_A_PEER
                if code == 0 or roster["size"] == 1 or give_up_at <= time.monotonic():
                    return code
            time.sleep(POLL_SECONDS)
        return None
    finally:
        torchrun.terminate()
        torchrun.wait()


def main() -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A peer that finishes leaves, which is a new generation too.
    while not FINISHED.exists() and (roster := read_roster())["rank"] is not None:
        if (code := run_generation(roster)) is not None:
            return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
