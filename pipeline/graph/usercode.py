"""Users' own modules: telling them from installed ones, loading them, and shipping them to other processes."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pipeline.errors import ConfigError

_PREFIX = "_chunkline_user_"
_lock = threading.RLock()
_loaded: dict[str, tuple[Path, bytes]] = {}
"""The modules imported from catalogs' folders, and the source that each was run from."""
hashed_files: set[Path] = set()
"""Files that some key depends on. They travel by value, since a worker may not have them."""


def is_builtin(path: Path) -> bool:
    root = Path(__file__).resolve().parents[2]
    return any(path.resolve().is_relative_to(root / package) for package in ("pipeline", "stages"))


@functools.cache
def is_users(path: Path) -> bool:
    """Whether a file is neither ours, nor Python's, nor an installed package's."""
    paths = sysconfig.get_paths()
    roots = [*(paths[key] for key in ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    if {"site-packages", "dist-packages"} & set(path.parts) or is_builtin(path):
        return False
    return not any(path.resolve().is_relative_to(Path(root).resolve()) for root in roots)


def file_of(module: ModuleType | None) -> Path | None:
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name) if isinstance(name, str) and os.path.isabs(name) else None


def load(source: str, folder: Path) -> ModuleType:
    """Import `file.py` or `package.module`, as the files are now, with `folder` on the path."""
    with _lock:
        path = Path(os.path.abspath(folder / source)) if source.endswith(".py") else None
        if path and not path.is_file():
            raise ConfigError(f"there is no file {path}", hint="a relative path starts at the catalog's folder")
        _enter([path.parent, folder] if path else [folder])
        if path is None:
            return importlib.import_module(source)
        # A package of its own keeps `stages.py` or `model.py` from clashing, and lets it import relatively.
        package = _PREFIX + hashlib.sha256(os.fsencode(path.parent)).hexdigest()[:12]
        if package not in sys.modules:
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [str(path.parent)]
            sys.modules[package] = importlib.util.module_from_spec(spec)
        return importlib.import_module(f"{package}.{path.stem}")


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Compiles the source every time: bytecode files miss an edit of equal length within one second."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _loaded[fullname] = Path(self.path), source
        return compile(source, self.path, "exec", dont_inherit=True)


class _Finder(importlib.abc.MetaPathFinder):
    """Finds modules in the current catalog's folders, after everything installed."""

    folders: Sequence[Path] = ()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        top = name.partition(".")[0]
        if not (path is None or top.startswith(_PREFIX) or top in _loaded):
            return None
        if path is None and not any(_holds(folder, name) for folder in self.folders):
            return None
        if path is None and _is_installed(name):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path or list(map(str, self.folders)))
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _FreshLoader(name, spec.origin)
        elif spec and spec.submodule_search_locations:  # a folder without __init__.py
            spec.submodule_search_locations = list(spec.submodule_search_locations)
            _loaded[name] = Path(spec.submodule_search_locations[0]), b""
        return spec


_finder = _Finder()


def search_folders() -> Sequence[Path]:
    return _finder.folders


def use_folders(folders: Sequence[Path]) -> None:
    """Make the modules in some folders importable."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _finder)
    _finder.folders = list(dict.fromkeys(folders))


def _holds(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or (folder / name).is_dir()


def _is_installed(name: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name)
    return bool(spec and spec.origin and not is_users(Path(spec.origin)))


def _enter(folders: Sequence[Path]) -> None:
    """Switch to a catalog's folders, forgetting modules that were edited or that another folder supplied."""

    def stale(name: str, path: Path, source: bytes) -> bool:
        if not path.exists() or (path.is_file() and path.read_bytes() != source):
            return True
        top = name.partition(".")[0]
        home = next((folder for folder in folders if _holds(folder, top)), None)
        return home is not None and not path.is_relative_to(home)

    if any(stale(name, *origin) for name, origin in _loaded.items()):
        for name in _loaded:
            sys.modules.pop(name, None)
        _loaded.clear()
    use_folders(folders)
    importlib.invalidate_caches()


def dumps(value: Any) -> bytes:
    """Pickle for a worker or a rank, with users' code by value. Never for storage."""
    import cloudpickle

    with _lock:
        known = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in list(sys.modules.items())
            if name not in known
            and name != "__main__"
            and (name.startswith(_PREFIX) or file_of(module) in hashed_files)
            and module.__name__ == name
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(value))
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def describe(error: BaseException) -> str:
    """An exception in a line, with the last place in the user's own code that it passed through."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}:{error.lineno})"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.endswith(".py") and is_users(Path(frame.filename))
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
