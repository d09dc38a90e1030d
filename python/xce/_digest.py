"""A digest of a value that is the same in every process which makes an equal value."""

from __future__ import annotations

import hashlib
import pickle
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from ._loaded_code import own_file, stamp_of
from ._pickler import is_by_value

# What a code object does, as against where it stands.
CODE_FIELDS = ["argcount", "posonlyargcount", "kwonlyargcount", "flags", "code", "exceptiontable"]
CODE_FIELDS += ["consts", "name", "names", "varnames", "freevars", "cellvars"]
# Cloudpickle gives each class that it sends by value a random id.
CLASS_ID = re.compile("[0-9a-f]{32}")


# The user's own modules that a value refers to, as the path and the digest of each file.
Modules = frozenset[tuple[str, bytes]]


def digest_of(value: object) -> tuple[bytes, Modules]:
    digest = hashlib.blake2b(digest_size=16)

    def write(piece: bytes | pickle.PickleBuffer) -> None:
        digest.update(piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece)

    describer = _Describer(SimpleNamespace(write=write))
    describer.dump(value)
    modules = frozenset((path, digest_of_file(path)) for path in describer.paths)
    digest.update(repr(sorted(modules)).encode())
    return digest.digest(), modules


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Its pickles cannot be loaded."""

    def __init__(self, file: object) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.paths: set[str] = set()

    def persistent_id(self, obj: object) -> object:
        # Which equal strings are one object, and the order of a set of them, differ by process.
        if type(obj) is str:
            return obj.encode(errors="surrogatepass")
        if isinstance(obj, (set, frozenset)) and all(type(item) in (str, bytes) for item in obj):
            return (type(obj), *sorted(map(repr, obj)))
        return None

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            return list, (tuple(getattr(obj, f"co_{name}", None) for name in CODE_FIELDS),)
        self._add_module_of(obj)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and is_by_value(reduced):
            make, arguments, (members, _), *rest = reduced
            known = [it for it in arguments if not (isinstance(it, str) and CLASS_ID.fullmatch(it))]
            members = {name: it for name, it in members.items() if name != "__firstlineno__"}
            return make, tuple(known), members, *rest
        return reduced

    def _add_module_of(self, obj: object) -> None:
        """What is pickled by name has changed if its module has, or one that its module uses."""
        module = obj if isinstance(obj, ModuleType) else None
        if module is None:
            with suppress(Exception):
                module = sys.modules.get(obj.__module__)
        path = own_file(module)
        if path is not None and path not in self.paths and module is not sys.modules["__main__"]:
            self.paths.add(path)
            for member in list(vars(module).values()):
                self._add_module_of(member)


def digest_of_file(path: str) -> bytes:
    stamp = stamp_of(path)
    if stamp is None:
        # A module in an archive has no file of its own.
        archive = next((it for it in Path(path).parents if it.is_file()), None)
        return b"" if archive is None else digest_of_file(str(archive))
    return _digest_of_version(path, stamp)


@cache
def _digest_of_version(path: str, stamp: object) -> bytes:
    return hashlib.blake2b(Path(path).read_bytes(), digest_size=16).digest()
