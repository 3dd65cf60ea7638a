"""Each array of a group is a folder. On a disk that ignores case, as macOS's does, `q` and `Q` would be one array."""

from __future__ import annotations

import os
import tempfile
import unicodedata
from collections.abc import Hashable, Iterable

from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.storage.failures import attempt


def check_cases(url: str, names: Iterable[Hashable]) -> None:
    """Refuse names that a group at `url` could not tell apart."""
    if not urls.is_local(url):
        return
    spellings: dict[str, str] = {}
    for name in map(str, names):
        other = spellings.setdefault(unicodedata.normalize("NFD", name.casefold()), name)
        if other != name and _are_one_folder(url, other, name):
            raise ConfigError(
                f"'{other}' and '{name}' differ only in case, which the disk of {url} ignores",
                hint="`rename` one, with `cache: false` on the stages before that; or use a disk that minds case",
            )


def _are_one_folder(url: str, a: str, b: str) -> bool:
    if os.path.exists(f"{url}/{a}") and os.path.exists(f"{url}/{b}"):
        return os.path.samefile(f"{url}/{a}", f"{url}/{b}")
    folder = url
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return attempt("write", folder, lambda: ignores_case(folder))


def ignores_case(folder: str) -> bool:
    with tempfile.NamedTemporaryFile(prefix=".case-", dir=folder) as probe:
        return os.path.exists(os.path.join(folder, os.path.basename(probe.name).upper()))
