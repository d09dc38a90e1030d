"""A throw-away cluster of real processes, in the current folder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import xce
from interface import run

CPUS = 4
QUEUES = ["normal", "long", "short"]
SETTINGS = """
listen = "127.0.0.1:0"
apiserver.listen = "127.0.0.1:0"
local_worker.enabled = false
""" + "".join(f'[[queue]]\nname = "{name}"\n' for name in QUEUES)


@contextmanager
def cluster(hosts: int) -> Iterator[xce.Client]:
    """Sets XCE_ACCESS and WEB_LINK, by which the interfaces find the cluster."""
    Path("controller.conf").write_text(SETTINGS)
    command = ["xced", "-c", "controller.conf", "--state-dir", "state", "--"]
    with ExitStack() as stack:
        # The controller lasts until its input is closed.
        command += ["sh", "-c", 'echo "$XCE_ACCESS"; cat']
        xced = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True))
        assert xced.stdout
        os.environ["XCE_ACCESS"] = xced.stdout.readline().strip()
        os.environ["WEB_LINK"] = run("xcectl", "web").strip()
        run("xcectl", "access", "issue", "--role", "worker", "-o", "worker.access")
        workers = []
        for host in range(hosts):
            own = [f"--name=n{host}", f"--state-dir=n{host}", f"--cpus={CPUS}", "--mem=16G"]
            worker = Popen(["xce-worker", "--access=worker.access", *own], stderr=DEVNULL)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.terminate)
        client = xce.Client()
        while len(client.hosts()) < hosts:
            if any(worker.poll() is not None for worker in workers):
                raise SystemExit("a worker could not start")
            time.sleep(0.02)
        yield client
