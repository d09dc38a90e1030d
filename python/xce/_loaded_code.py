"""Noticing that the code which an interpreter has imported is no longer the code on disk."""

from __future__ import annotations

import os
import sys
import time
from importlib.util import cache_from_source
from typing import Optional

Stamp = Optional[tuple[int, int, int]]


class LoadedCode:
    """Watches each of the user's own modules, and each folder of installed packages as a whole."""

    def __init__(self) -> None:
        self._began = time.time_ns()
        packages = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        self._installed = tuple(f"{path}/" for path in [os.path.dirname(os.__file__), *packages])
        self._stamps: dict[str, Stamp] = {path: _stamp(path) for path in packages}
        self._seen = set(sys.modules)

    def note_imports(self) -> None:
        if len(sys.modules) == len(self._seen):
            return
        modules = dict(sys.modules)
        for name in modules.keys() - self._seen:
            path = getattr(modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str) and not path.startswith(self._installed):
                stamp = _stamp(path)
                # A file that was saved while this interpreter ran may be newer than its import.
                if stamp is not None and self._began <= stamp[0] <= time.time_ns():
                    stamp = (0, 0, 0)
                self._stamps.setdefault(path, stamp)
        self._seen = set(modules)

    def has_changed(self) -> bool:
        changed = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        for path in changed:
            # Python's own check of compiled code misses an edit in the same second.
            try:
                os.unlink(cache_from_source(path))
            except OSError:
                pass
        return bool(changed)


def _stamp(path: str) -> Stamp:
    # Opening a file makes NFS ask its server, whereas `stat` may answer from a cache.
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    found = os.fstat(descriptor)
    os.close(descriptor)
    return found.st_ctime_ns, found.st_size, found.st_ino
