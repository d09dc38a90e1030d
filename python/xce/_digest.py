"""A digest of a value that is the same in every process which makes an equal value."""

from __future__ import annotations

import hashlib
import pickle
import re
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from ._loaded_code import own_file, stamp_of
from ._pickler import is_by_value

# What a code object does, as against where it stands.
CODE_FIELDS = ["argcount", "posonlyargcount", "kwonlyargcount", "flags", "code", "exceptiontable"]
CODE_FIELDS += ["consts", "name", "names", "varnames", "freevars", "cellvars"]
# Cloudpickle gives each class that it sends by value a random id.
CLASS_ID = re.compile("[0-9a-f]{32}")


def digest_of(value: object) -> bytes:
    digest = hashlib.blake2b(digest_size=16)

    def write(piece: bytes | pickle.PickleBuffer) -> None:
        digest.update(piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece)

    _Describer(SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL).dump(value)
    return digest.digest()


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Its pickles cannot be loaded."""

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
        if isinstance(obj, ModuleType) and (source := _source_of(obj)):
            return list, (obj.__name__, source)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and is_by_value(reduced):
            make, arguments, (members, _), *rest = reduced
            known = [it for it in arguments if not (isinstance(it, str) and CLASS_ID.fullmatch(it))]
            members = {name: it for name, it in members.items() if name != "__firstlineno__"}
            return make, tuple(known), members, *rest
        # What is pickled by name has changed if its module has.
        is_by_name = reduced is NotImplemented and isinstance(obj, (type, FunctionType))
        if is_by_name and (source := _source_of(sys.modules.get(obj.__module__))):
            return list, (obj.__module__, getattr(obj, "__qualname__", ""), source)
        return reduced


def _source_of(module: ModuleType | None) -> bytes | None:
    path = own_file(module)
    stamp = path and stamp_of(path)
    return _digest_of_file(path, stamp) if stamp else None


@cache
def _digest_of_file(path: str, stamp: object) -> bytes:
    return hashlib.blake2b(Path(path).read_bytes(), digest_size=16).digest()
