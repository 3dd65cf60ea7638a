"""Loading the modules in a catalog's folder, and loading them anew after an edit."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pipeline.errors import ConfigError
from pipeline.usercode import shadowing
from pipeline.usercode.owners import HOME, is_builtin, is_installed

PREFIX = "_chunkline_user_"
_lock = threading.RLock()
_loaded: dict[str, tuple[Path, bytes]] = {}
"""The modules imported from catalogs' folders, and the source that each was run from."""
_settings: dict[Any, Any] = {}
"""The `HiddenSettings` that those modules may have read as they were imported, with their facts then."""
hashed_files: dict[Path, bytes] = {}
"""Files that some key depends on, as they were hashed. This is what runs, here and on workers."""
hashed_roots: dict[Path, None] = {}
"""The folders in which their top-level names were found, oldest first."""
packages: dict[str, Path] = {}
"""The folder of each private package."""


def load(source: str, folder: Path, more: Sequence[Path] = ()) -> ModuleType:
    """Import `file.py` or `package.module`, as the files are now, with `folder` and any `more` on the path."""
    with _lock:
        path = Path(os.path.abspath(folder / source)) if source.endswith(".py") else None
        if path and not path.is_file():
            raise ConfigError(f"there is no file {path}", hint="a relative path starts at the catalog's folder")
        _enter([path.parent, folder, *more] if path else [folder, *more])
        name = f"{package_of(path.parent)}.{path.stem}" if path else source
        if not path and shadowing.holds(folder, source) and not is_builtin(folder / shadowing.NAME):
            name = f"{package_of(folder)}.{source}"
        try:
            return importlib.import_module(name)
        except SystemExit as error:
            hint = 'put what it does as a script under `if __name__ == "__main__":`'
            raise ConfigError(f"{source} exits when it is imported", hint=hint) from error


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Load another folder's code inside the block. Where both have a module of one name, the earlier one stays."""
    with _lock:
        folders, loaded = list(search_folders()), dict(_loaded)
        imported = {name: sys.modules[name] for name in [*_loaded, *packages] if name in sys.modules}
        try:
            yield
        finally:
            sys.modules.update(imported)
            _loaded.update(loaded)
            use_folders([*folders, *search_folders()])


def reload_after_change(targets: Sequence[Any], settings: Any, facts: Any) -> None:
    """Have `load` import the modules of some classes or functions anew, once their settings have other facts."""
    if any(target.__module__ in _loaded for target in targets):
        _settings.setdefault(settings, facts)


def loaded_source(module: ModuleType) -> bytes | None:
    """The source that a module from a catalog's folder was run from; None for any other module."""
    loader = module.__spec__ and module.__spec__.loader
    return loader.source if isinstance(loader, _FreshLoader) else None


def package_of(folder: Path) -> str:
    """A package of its own keeps a folder's `stages.py` or `model.py` from clashing, and lets it import relatively."""
    package = PREFIX + hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
    if package not in sys.modules:
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    packages[package] = folder
    return package


def prepared(path: Path, source: bytes) -> bytes:
    """A file's source as it is run, for a process that cannot look at the folders around it."""
    tree = _redirected(path, source)
    return source if tree is None else ast.unparse(tree).encode()


def _redirected(path: Path, source: bytes) -> ast.Module | None:
    """The file with its imports of the user's own `stages` pointed there; None if they have no such thing."""
    homes = (f for f in _finder.folders if shadowing.holds(f, shadowing.NAME) and not is_builtin(f / shadowing.NAME))
    if shadowing.NAME.encode() not in source or (home := next(homes, None)) is None:
        return None
    tree: ast.Module = shadowing.Redirect(home, package_of(home), path).visit(ast.parse(source, path))
    return ast.fix_missing_locations(tree)


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Compiles the source every time: bytecode files miss an edit of equal length within one second."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        # An import inside a function may come hours after the key was made, and after an edit.
        source = hashed_files[path] if path in hashed_files else self.get_data(self.path)
        self.source, _loaded[fullname] = source, (path, source)
        return compile(_redirected(path, source) or source, self.path, "exec", dont_inherit=True)


class _Finder(importlib.abc.MetaPathFinder):
    """Finds modules in the current catalog's folders, after everything installed."""

    folders: Sequence[Path] = ()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        top = name.partition(".")[0]
        if name == shadowing.NAME:  # the installed one, even with the user's folder first on the path
            return importlib.machinery.PathFinder.find_spec(name, [str(HOME)])
        if not (path is None or top.startswith(PREFIX) or top in _loaded):
            return None
        if path is None and not any(_holds(folder, name) for folder in self.folders):
            return None
        if path is None and is_installed(name):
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


def _enter(folders: Sequence[Path]) -> None:
    """Switch to a catalog's folders, forgetting modules that were edited or that another folder supplied."""

    def stale(name: str, path: Path, source: bytes) -> bool:
        if not path.exists() or (path.is_file() and path.read_bytes() != source):
            return True
        top = name.partition(".")[0]
        home = next((folder for folder in folders if _holds(folder, top)), None)
        return home is not None and not path.is_relative_to(home)

    edited = [path for path, source in hashed_files.items() if not path.is_file() or path.read_bytes() != source]
    has_other_settings = any(settings.facts() != facts for settings, facts in _settings.items())
    if edited or has_other_settings or any(stale(name, *origin) for name, origin in _loaded.items()):
        for name in [*_loaded, *packages]:
            sys.modules.pop(name, None)
        _loaded.clear()
        _settings.clear()
    for path in edited:
        del hashed_files[path]
    use_folders(folders)
    importlib.invalidate_caches()
