"""From patterns to files, and what their names tell."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from pipeline import ConfigError, DataError, Entry, Storage, urls

SPLIT_ORDER = ("train", "val", "test")
ICECHUNK = "ICE\N{ICE CUBE}CHUNK".encode()
"""The first bytes of each file of an Icechunk repository."""
_ZARR_MARKERS = ("zarr.json", ".zgroup")
_OTHER_MARKERS = {
    "repo": ("icechunk", ICECHUNK),
    "refs/branch.main/ref.json": ("icechunk", b'"snapshot"'),
    ".zmetadata": ("kerchunk", b'"record_size"'),
}
"""A file in the folder, with the format that it shows if it holds these bytes."""
_STORE_ENDINGS = (".zarr", ".icechunk", ".parq", ".parquet")
_NOT_DATA = re.compile(
    r"""
    /(\.(?!/)|__MACOSX|readme)
    | /licen[cs]e(?![^./]{2,}.*\.(np[yz]|png|jpe?g|tiff?)$)  # but license_plate/1.png is data
    | \.(md|rst|pdf|html|py|ipynb|sh|log|md5|sha\d*|aux\.xml|ovr)$
    | grib.*\.idx$
    | /thumbs\.db$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"test": "test", "testing": "test", "t10k": "test"}


def match(storage: Storage, pattern: str) -> list[Entry]:
    may_be_store = not glob.has_magic(pattern) and pattern.endswith(_STORE_ENDINGS)
    if not urls.can_be_listed(pattern) and may_be_store and _is_store(storage, pattern):
        return [Entry(pattern, 0, "", is_folder=True)]  # a web server need not admit to having folders
    if entries := storage.glob(pattern):
        return entries
    hint = "check the path; in a catalog a relative one starts at its folder, in --set at the working directory"
    raise ConfigError(f"nothing matches {urls.redact(pattern)}", hint=hint, field="url")


def expand(storage: Storage, found: Sequence[Entry]) -> list[Entry]:
    """A folder stands for the files and zarr groups below it, but for hidden files and documents."""
    entries = []
    for entry in found:
        is_plain_folder = entry.is_folder and not _is_store(storage, entry.url)
        entries += _data_in(storage, entry.url) if is_plain_folder else [entry]
    names = {entry.url for entry in entries}
    # Downloaders leave an archive beside what they unpacked from it.
    return [entry for entry in entries if not (entry.url.endswith(".gz") and entry.url[:-3] in names)]


def _data_in(storage: Storage, folder: str) -> list[Entry]:
    below = storage.walk(folder)
    caches, root, archive = urls.split_chain(folder)
    found = {urls.split_chain(entry.url)[1]: entry for entry in below}
    stores = _marked(found, _ZARR_MARKERS)
    stores |= {
        path for path in _marked(found, _OTHER_MARKERS) - stores if other_store(storage, caches + path + archive)
    }
    found |= {path: Entry(caches + path + archive, 0, "", is_folder=True) for path in stores}
    outermost = [path for path in found if not _lies_in(path, stores)]
    data = [found[path] for path in outermost if not _NOT_DATA.search(f"/{path[len(root) :]}")]
    if not data:
        raise DataError(f"the folder {urls.redact(folder)} holds no data", field="url")
    return sorted(data, key=lambda entry: urls.natural_key(entry.url))


def _marked(paths: Collection[str], markers: Iterable[str]) -> set[str]:
    """The folders that hold one of the markers."""
    endings = [f"/{marker}" for marker in markers]
    return {path.removesuffix(ending) for ending in endings for path in paths if path.endswith(ending)}


def path_of(url: str) -> str:
    """A URL without its secrets, its caches, and the archive that it may lie in."""
    return urls.split_chain(urls.redact(url))[1]


def file_name(url: str) -> str:
    return path_of(url).rpartition("/")[2]


def beside(url: str, path: str) -> str:
    """The URL of a path that starts in a file's folder, which may lie in an archive."""
    caches, inner, archive = urls.split_chain(url)
    if urls.is_local(inner):
        return caches + os.path.normpath(os.path.join(os.path.dirname(inner), path))
    scheme, _, rest = inner.partition("://")
    place, mark, query = rest.partition("?") if urls.is_web(inner) else (rest, "", "")
    place = posixpath.normpath(posixpath.join(posixpath.dirname(place), path))
    return f"{caches}{scheme}://{place}{mark}{query}{archive}"


def stem(name: str) -> str:
    """A file's name without its folder and extensions."""
    return re.sub(r"(\.[A-Za-z][A-Za-z0-9]{0,4})?(\.gz)?$", "", name.replace("\\", "/").rpartition("/")[2])


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, if just one, and the name without it."""
    words = re.split(r"[-_./ ]", name)
    found = {_SPLITS[word.lower()] for word in words if word.lower() in _SPLITS}
    return found.pop() if len(found) == 1 else None, "_".join(word for word in words if word.lower() not in _SPLITS)


def splits_by_name(files: Sequence[str]) -> list[str]:
    """The split of each file, if every name or folder gives one and they are not all the same."""
    names = [path_of(url) for url in files]
    pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    found = [split_in(name.split("/", shared)[-1])[0] or "" for name in names]
    return found if all(found) and len(set(found)) > 1 else [""] * len(files)


def variable_of(url: str, whole_file_is_a_row: bool) -> str:
    """The name for a file's only array: the file's, without numbers and splits, or else its folder's."""
    parts = path_of(url).split("/")
    for part in [*([] if whole_file_is_a_row else [stem(parts[-1])]), *reversed(parts[:-1])]:
        if name := "_".join(word for word in split_in(part)[1].split("_") if word and not word.isdigit()):
            return name
    return "data"


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Put the file's name before any complaint about it."""
    try:
        yield
    except (DataError, ConfigError) as error:
        name, error.field = urls.redact(entry.url), error.field or "url"
        error.message = error.message if name in error.message else f"{name}: {error.message}"
        raise
    except FileNotFoundError as error:
        raise DataError(f"{urls.redact(entry.url)} has gone since the run was planned", hint="run again") from error


def other_store(storage: Storage, url: str) -> str | None:
    """The format of a folder that stands for a zarr group, though it is none."""
    for marker, (form, sign) in _OTHER_MARKERS.items():
        path = urls.join(url, marker)
        is_file = os.path.isfile(path) if urls.is_local(url) else storage.exists(path)
        # `repo` may be any file of a user's, and of any size.
        with contextlib.suppress(FileNotFoundError):
            if is_file and sign in storage.read(path, 0, 64 if marker == "repo" else None):
                return form
    return None


def _is_store(storage: Storage, url: str) -> bool:
    return is_zarr(storage, url) or other_store(storage, url) is not None


def is_zarr(storage: Storage, url: str) -> bool:
    return any(storage.read_if_present(urls.join(url, marker)) for marker in _ZARR_MARKERS)


def zarr_attrs(storage: Storage, url: str) -> dict[str, Any]:
    """Those of a zarr group, without opening it; none if there is no such group. Damage raises ValueError."""
    if text := storage.read_if_present(urls.join(url, "zarr.json")):
        document = json.loads(text)
        attrs = document.get("attributes", {}) if isinstance(document, dict) else None
    else:
        attrs = json.loads(storage.read_if_present(urls.join(url, ".zattrs")) or "{}")
    if not isinstance(attrs, dict):
        raise ValueError("its attributes are no mapping")
    return attrs


def _lies_in(url: str, folders: set[str]) -> bool:
    while url := url.rpartition("/")[0]:
        if url in folders:
            return True
    return False
