"""Pickles on their way between hosts.

A *payload* is a pickle, or the path of a file that holds one. Small pickles travel through the
controller. Large ones lie in a folder that the hosts share, and so stay out of its log.
"""

from __future__ import annotations

import os
import pickle
from typing import Any, BinaryIO

from ._pickler import Pickler
from .errors import Error

LARGEST_INLINE = 16 * 1024


def is_file(payload: bytes) -> bool:
    # No pickle starts with a slash.
    return payload.startswith(b"/")


def dump(value: object, folder: str, is_submitter: bool = False) -> bytes:
    spool = _Spool(folder)
    try:
        Pickler(spool, is_submitter).dump(value)
        return spool.finish()
    except BaseException:
        spool.discard()
        raise


def load(payload: bytes) -> Any:
    if not is_file(payload):
        return pickle.loads(payload)
    try:
        file = open(payload, "rb")
    except FileNotFoundError:
        raise Error(
            f"{os.uname().nodename} has no {os.fsdecode(payload)}; the executor's folder must be "
            "shared by all hosts, and be kept for as long as its key is used"
        ) from None
    with file:
        return pickle.load(file)


class _Spool:
    """Keeps a pickle in memory until it is large, so that a large value is never held twice."""

    __slots__ = ("file", "folder", "start")

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.start = b""
        self.file: BinaryIO | None = None

    def write(self, piece: bytes | pickle.PickleBuffer) -> None:
        data = piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece
        if self.file is None:
            if len(self.start) + len(data) <= LARGEST_INLINE:
                self.start += data
                return
            self.file = open(os.path.join(self.folder, os.urandom(16).hex()), "xb")
            self.file.write(self.start)
        self.file.write(data)

    def finish(self) -> bytes:
        if self.file is None:
            return self.start
        # The controller is about to record the path for good, so a crash must not lose the file.
        with self.file:
            self.file.flush()
            os.fsync(self.file.fileno())
        return os.fsencode(self.file.name)

    def discard(self) -> None:
        if self.file is not None:
            os.unlink(self.file.name)
            self.file.close()
