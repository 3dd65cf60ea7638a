"""Sending users' code to workers and ranks that may not have its files.

Classes and functions travel by value. The sources that keys were made from travel too, for the imports that run
later, inside functions.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pipeline.usercode import modules, owners, shadowing

_PROCESS = uuid.uuid4().hex
_lock = threading.RLock()


class _Parcel(tuple[Any, ...]):
    """The arguments of `_unpack`, which runs when the parcel is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, tuple(self)


def dumps(value: Any) -> bytes:
    """Pickle for a worker or a rank, with users' code. Never for storage."""
    import cloudpickle

    with _lock:
        known = cloudpickle.list_registry_pickle_by_value()
        by_value = [
            module
            for name, module in list(sys.modules.items())
            if name not in known
            and name != "__main__"
            and (name.startswith(modules.PREFIX) or owners.file_of(module) in modules.hashed_files)
            and module.__name__ == name
        ]
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled = bytes(cloudpickle.dumps(value))
        finally:
            for module in by_value:
                cloudpickle.unregister_pickle_by_value(module)
    sources = {path: modules.prepared(path, source) for path, source in list(modules.hashed_files.items())}
    folders = list(dict.fromkeys([*modules.search_folders(), *reversed(modules.hashed_roots)]))
    return pickle.dumps(_Parcel([(_PROCESS, os.getpid()), folders, list(modules.packages.values()), sources, pickled]))


class _Received(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    """Imports from the last parcel, rather than from a disk whose files may be absent or newer."""

    def __init__(self) -> None:
        self.folders: Sequence[Path] = ()
        self.sources: Mapping[Path, bytes] = {}
        self.served: dict[str, Path] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        for folder in self.folders if path is None else map(Path, path):
            stem = folder / name.rpartition(".")[2]
            file = next((f for f in (stem / "__init__.py", Path(f"{stem}.py")) if f in self.sources), None)
            if file is None and not any(source.is_relative_to(stem) for source in self.sources):
                continue
            if path is None and (name == shadowing.NAME or owners.is_installed(name)):
                return None
            self.served[name] = file or stem
            spec = importlib.machinery.ModuleSpec(name, self if file else None, origin=str(file or stem))
            spec.has_location = file is not None
            if file is None or file.name == "__init__.py":
                spec.submodule_search_locations = [str(stem)]
            return spec
        return None

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self.sources[self.served[fullname]])

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_source(fullname), str(self.served[fullname]), "exec", dont_inherit=True)


_received = _Received()


def _unpack(
    sender: tuple[str, int], folders: list[Path], packages: list[Path], sources: dict[Path, bytes], value: bytes
) -> Any:
    """Make the sender's code importable, and then unpickle `value`.

    Top-level modules were found in `folders`. `packages` are the folders that a `file.py` was loaded from, each
    as a private package. `sources` are ready to compile.
    """
    if sender != (_PROCESS, os.getpid()):
        with _lock:
            if (folders, sources) != (_received.folders, _received.sources):  # a worker outlives edits
                for name in _received.served:
                    sys.modules.pop(name, None)
                _received.folders, _received.sources, _received.served = folders, sources, {}
            modules.use_folders(folders)
            for folder in packages:
                sys.modules.pop(modules.package_of(folder))  # with the submodules that it holds as attributes
                modules.package_of(folder)
            if _received not in sys.meta_path:
                sys.meta_path.insert(0, _received)
    return pickle.loads(value)
