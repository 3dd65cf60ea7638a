"""From patterns to files, and what their names tell."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from pipeline import ConfigError, DataError, Entry, Storage, urls

SPLIT_ORDER = ("train", "val", "test")
_ZARR_MARKERS = ("zarr.json", ".zgroup")
_OTHER_MARKERS = {
    "repo": ("icechunk", "ICE\N{ICE CUBE}CHUNK".encode()),
    "refs/branch.main/ref.json": ("icechunk", b'"snapshot"'),
    ".zmetadata": ("kerchunk", b'"record_size"'),
}
"""A file in the folder, with the format that it shows if it holds these bytes."""
_STORE_ENDINGS = (".zarr", ".icechunk", ".parq", ".parquet")
_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX|readme|licen[cs]e)|\.(md|rst|pdf|html|py|ipynb|sh|log|md5|sha\d*)$|grib.*\.idx$"
    r"|\.(aux\.xml|ovr)$|/thumbs\.db$",
    re.I,
)
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"test": "test", "testing": "test", "t10k": "test"}


def match(storage: Storage, pattern: str) -> list[Entry]:
    web = urls.scheme(pattern) in ("http", "https")
    if web and not glob.has_magic(pattern) and pattern.endswith(_STORE_ENDINGS) and _is_store(storage, pattern):
        return [Entry(pattern, 0, "", is_folder=True)]  # a web server need not admit to having folders
    if entries := storage.glob(pattern):
        return entries
    hint = "check the path; in a catalog a relative one starts at its folder, in --set at the working directory"
    raise ConfigError(f"nothing matches {urls.redact(pattern)}", hint=hint, field="url")


def expand(storage: Storage, found: Sequence[Entry]) -> list[Entry]:
    """A folder stands for the files and zarr groups below it, but for hidden files and documents."""
    entries = []
    for entry in found:
        if not entry.is_folder or _is_store(storage, entry.url):
            entries.append(entry)
            continue
        below = storage.walk(entry.url)
        groups = {e.url.rpartition("/")[0] for e in below if e.url.endswith(_ZARR_MARKERS)}
        marked = {e.url.removesuffix(f"/{m}") for e in below for m in _OTHER_MARKERS if e.url.endswith(f"/{m}")}
        groups |= {folder for folder in marked - groups if other_store(storage, folder)}
        inside = [e for e in below if not _lies_in(e.url, groups) and not _NOT_DATA.search(e.url[len(entry.url) :])]
        inside += [Entry(group, 0, "", is_folder=True) for group in groups if not _lies_in(group, groups)]
        if not inside:
            raise DataError(f"the folder {urls.redact(entry.url)} holds no data", field="url")
        entries += sorted(inside, key=lambda e: urls.natural_key(e.url))
    names = {entry.url for entry in entries}
    # Downloaders leave an archive beside what they unpacked from it.
    return [entry for entry in entries if not (entry.url.endswith(".gz") and entry.url[:-3] in names)]


def file_name(url: str) -> str:
    return urls.redact(url).partition("::")[0].rpartition("/")[2]


def beside(url: str, path: str) -> str:
    """The URL of a path that starts in a file's folder, which may lie in an archive."""
    if urls.is_local(url):
        return os.path.normpath(os.path.join(os.path.dirname(url), path))
    inner, chained, archive = url.partition("::")
    scheme, _, rest = inner.partition("://")
    place, mark, query = rest.partition("?") if scheme in ("http", "https") else (rest, "", "")
    place = posixpath.normpath(posixpath.join(posixpath.dirname(place), path))
    return f"{scheme}://{place}{mark}{query}{chained}{archive}"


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
    names = [urls.redact(url).partition("::")[0] for url in files]
    pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    found = [split_in(name.split("/", shared)[-1])[0] or "" for name in names]
    return found if all(found) and len(set(found)) > 1 else [""] * len(files)


def variable_of(url: str, whole_file_is_a_row: bool) -> str:
    """The name for a file's only array: the file's, without numbers and splits, or else its folder's."""
    parts = urls.redact(url).partition("::")[0].split("/")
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
        path = f"{url}/{marker}"
        is_file = os.path.isfile(path) if urls.is_local(url) else storage.exists(path)
        # `repo` may be any file of a user's, and of any size.
        with contextlib.suppress(FileNotFoundError):
            if is_file and sign in storage.read(path, 0, 64 if marker == "repo" else None):
                return form
    return None


def _is_store(storage: Storage, url: str) -> bool:
    return is_zarr(storage, url) or other_store(storage, url) is not None


def is_zarr(storage: Storage, url: str) -> bool:
    return any(storage.read_if_present(f"{url}/{name}") for name in _ZARR_MARKERS)


def _lies_in(url: str, folders: set[str]) -> bool:
    while url := url.rpartition("/")[0]:
        if url in folders:
            return True
    return False
