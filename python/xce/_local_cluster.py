"""A throw-away cluster on this machine."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ._executor import end_executors, stop_executors_of
from .errors import Error

if TYPE_CHECKING:
    from typing_extensions import Self

ACCESS = "XCE_ACCESS"
# The cluster lives as long as this command, whose input ends however this process does.
KEEP_OPEN = f'echo "${ACCESS}" && read -r line'


class LocalCluster:
    """Starts a controller and a worker, which clients and `xcectl` then find by default.

    The arguments are the worker's settings, such as `cpus=4`, `mem="8G"` or `gpus=[0]`. The cluster
    and its jobs end with `close`, with the `with` block, or with this process.
    """

    def __init__(self, **settings: object) -> None:
        self._pid = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="xce-"))
        self._earlier_access = os.environ.get(ACCESS)
        lines = ['listen = "127.0.0.1:0"', "[local_worker]", "enabled = true"]
        lines += [f"{name} = {_toml(it)}" for name, it in settings.items() if it is not None]
        conf, log = self._folder / "controller.conf", self._folder / "xced.log"
        conf.write_text("\n".join(lines))
        command = [_find("xced"), "-c", str(conf), "--state-dir", str(self._folder / "state")]
        # The shell outlives a killed Python, and so can still remove the folder.
        then_remove = ['"$@"; cat "$0/xced.log"; rm -rf "$0"', str(self._folder)]
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", *then_remove, *command, "--", "/bin/sh", "-c", KEEP_OPEN],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                # Ctrl-C in a terminal or a notebook is meant for Python alone.
                start_new_session=True,
            )
        assert self._process.stdout is not None
        first_line = self._process.stdout.readline()
        if not first_line.startswith(str(self._folder)):
            complaint = first_line + self._process.stdout.read()
            self._process.communicate()
            raise Error(f"cannot start a local cluster: {complaint.strip()}")
        self.access = Path(first_line.removesuffix("\n"))
        os.environ[ACCESS] = str(self.access)
        atexit.register(self._close_at_exit)

    def close(self) -> None:
        if os.getpid() != self._pid or self._process.returncode is not None:
            return
        atexit.unregister(self._close_at_exit)
        stop_executors_of(self.access)
        if os.environ.get(ACCESS) == str(self.access):
            del os.environ[ACCESS]
            if self._earlier_access is not None:
                os.environ[ACCESS] = self._earlier_access
        self._process.communicate("\n")

    def _close_at_exit(self) -> None:
        end_executors()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = [f"{json.dumps(name)} = {_toml(item)}" for name, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=os.fspath)


def _find(program: str) -> str:
    """Looks where pip puts the wheel's programs, which need not be on PATH, and then there."""
    site = Path(__file__).parent.parent
    folders = [site / "bin", site / "../../../bin", sysconfig.get_path("scripts")]
    path = os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    found = shutil.which(program, path=path)
    if found is None:
        raise Error(f"{program} is neither beside the package nor on PATH")
    return found
