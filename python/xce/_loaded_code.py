"""Noticing that the code which an interpreter has imported is no longer the code on disk."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from importlib.util import cache_from_source
from typing import Optional

Stamp = Optional[tuple[int, int, int]]


PACKAGE_FOLDERS = ("/site-packages", "/dist-packages")
NOT_OWN = (os.path.dirname(os.__file__) + "/", os.path.dirname(__file__) + "/")


class LoadedCode:
    """Watches each of the user's own modules, and each folder of installed packages as a whole."""

    def __init__(self) -> None:
        self._began = time.time_ns()
        packages = [path for path in sys.path if path.endswith(PACKAGE_FOLDERS)]
        archives = [path for path in sys.path if os.path.isfile(path)]
        self._stamps: dict[str, Stamp] = {path: stamp_of(path) for path in packages + archives}
        self._seen = set(sys.modules)

    def note_imports(self) -> None:
        if len(sys.modules) == len(self._seen):
            return
        modules = dict(sys.modules)
        for name in modules.keys() - self._seen:
            if path := own_file(modules[name]):
                stamp = stamp_of(path)
                # A file that was saved while this interpreter ran may be newer than its import.
                if stamp is not None and self._began <= stamp[0] <= time.time_ns():
                    stamp = (0, 0, 0)
                self._stamps.setdefault(path, stamp)
        self._seen = set(modules)

    def has_changed(self) -> bool:
        changed = [path for path, stamp in self._stamps.items() if stamp_of(path) != stamp]
        for path in changed:
            # Python's own check of compiled code misses an edit in the same second.
            with suppress(OSError):
                os.unlink(cache_from_source(path))
        return bool(changed)


def own_file(module: object) -> str | None:
    """A module's file, unless the module is Python's, XCE's or an installed package's."""
    path = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(path, str) or path.startswith(NOT_OWN):
        return None
    return None if any(f"{folder}/" in path for folder in PACKAGE_FOLDERS) else path


def stamp_of(path: str) -> Stamp:
    # Opening a file makes NFS ask its server, whereas `stat` may answer from a cache.
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    found = os.fstat(descriptor)
    os.close(descriptor)
    return found.st_ctime_ns, found.st_size, found.st_ino
