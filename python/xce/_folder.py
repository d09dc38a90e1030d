"""An executor's folder, which holds its large pickles and what its calls print."""

from __future__ import annotations

import codecs
import os
import shutil
import sys
import threading
import weakref
from contextlib import suppress

from . import _payloads
from ._digest import Modules
from .errors import DeniedError


class Pickled:
    """A payload, and under a key the digest of its value."""

    __slots__ = ("__weakref__", "digest", "modules", "payload")

    def __init__(self, payload: bytes) -> None:
        self.payload = payload
        self.digest = b""
        self.modules: Modules = frozenset()


class Echo:
    """A file that calls print to, in place of one of this process's streams."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with open(self.path, "ab") as file:
            self._echoed = file.tell()

    def catch_up(self) -> None:
        with suppress(OSError, ValueError), open(self.path, "rb", 0) as file:
            file.seek(self._echoed)
            while chunk := file.read(1 << 16):
                self._echoed += len(chunk)
                print(self._decoder.decode(chunk), end="", file=getattr(sys, self.name), flush=True)


class Folder:
    """A file lasts as long as the object that needs it, and the folder as long as its last user.

    Under a key both are kept, since what the controller has recorded must outlast this process.
    """

    def __init__(self, parent: str, name: str, is_kept: bool) -> None:
        self.path = os.path.join(os.path.abspath(parent), f".xce-calls-{name}")
        self.is_kept = is_kept
        self._pid, self._users, self._lock = os.getpid(), 1, threading.RLock()
        with suppress(FileExistsError):
            os.mkdir(self.path, mode=0o700)
        # Others can guess the name of a key's folder, and a pickle in it runs as this user.
        if is_kept and os.lstat(self.path).st_uid != os.geteuid():
            raise DeniedError(f"{self.path} belongs to another user")
        self.streams = [Echo(self.path, "stdout"), Echo(self.path, "stderr")]

    def store(self, value: object) -> Pickled:
        pickled = Pickled(_payloads.dump(value, self.path, is_submitter=True))
        self.remove_with(pickled, pickled.payload)
        return pickled

    def remove_with(self, owner: object, payload: bytes) -> None:
        """Removes a payload's file, if it has one, once `owner` is gone."""
        if _payloads.is_file(payload) and not self.is_kept:
            weakref.finalize(owner, self.remove, payload).atexit = False

    def remove(self, payload: bytes) -> None:
        if _payloads.is_file(payload) and os.getpid() == self._pid:
            with suppress(OSError):
                os.unlink(payload)

    def echo_output(self) -> None:
        """Prints what the calls have printed since the last time."""
        with self._lock:
            for stream in self.streams:
                stream.catch_up()

    def acquire(self) -> bool:
        """Keeps the files for one more user, unless they are gone already."""
        with self._lock:
            if self._users > 0:
                self._users += 1
            return self._users > 0

    def release(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._users -= 1
            if self._users == 0 and not self.is_kept:
                shutil.rmtree(self.path, ignore_errors=True)
