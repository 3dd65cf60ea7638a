"""URLs as plain strings: an absolute path for a local file, `scheme://...` for anything else."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from pathlib import Path

from pipeline.errors import DataError

_REMOTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_CACHE = r"(?:simplecache|filecache|blockcache|cached)(?:://)?::"
_CACHE_LINK = re.compile(rf"(?:^|(?<=::)){_CACHE}")
_CHAIN = re.compile(rf"((?:{_CACHE})*)(.*?)(::.*|)", re.DOTALL)

# The parts of a query that authorise a request (S3, Google, Azure, CloudFront, API keys), and change with each signing.
_CREDENTIAL = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id|sig(nature)?"
    r"|.*(token|secret|password|api_?key)|s(e|p|pr|r|rt|s|t|v|k(e|oid|s|t|tid|v))",
    re.IGNORECASE,
)


def is_local(url: str) -> bool:
    return not _REMOTE.match(url)


def scheme(url: str) -> str:
    return "file" if is_local(url) else url.partition(":")[0]


def is_s3(url: str) -> bool:
    return scheme(url) in ("s3", "s3a")


def is_web(url: str) -> bool:
    return scheme(url) in ("http", "https")


def can_be_listed(url: str) -> bool:
    """A web server has no listings, and a cache before it adds none."""
    return not is_web(split_chain(url)[1])


def is_hub_model(url: str) -> bool:
    """Whether it names a model on the Hugging Face hub, which has versions of its own and is no folder to list."""
    return url.startswith("hf://") and not url.startswith(("hf://datasets/", "hf://spaces/", "hf://buckets/"))


def absolute(url: str | os.PathLike[str], base: str | Path = ".") -> str:
    """The canonical spelling of a URL. A relative path starts at `base`."""
    text = os.fspath(url).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.join(base, os.path.expanduser(text)))
    caches, path, archive = split_chain(text)
    if caches:
        return caches + absolute(path + archive)
    return text if text.endswith("://") else text.rstrip("/")


def _is_chain(url: str) -> bool:
    """The name of a file or an object may hold `::` too."""
    return "::" in url and not is_local(url) and scheme(url) not in ("s3", "s3a", "gs", "gcs", "http", "https")


def split_chain(url: str) -> tuple[str, str, str]:
    """The caches before the link that has a URL's path, that link, and the archive that it lies in.

    `simplecache::zip://a.nc::s3://b/all.zip` gives `simplecache::`, `zip://a.nc` and `::s3://b/all.zip`.
    """
    if not _is_chain(url) or not (parts := _CHAIN.fullmatch(url)):
        return "", url, ""
    caches, path, archive = parts.groups()
    if archive and "://" not in path:  # `zip::all.zip` is the archive's top folder
        path += "://"
    return caches, path, archive


def without_caches(url: str) -> str:
    """fsspec's caches miss changes to the source, and let one thread read what another has half written.

    So they are passed over, but before a web server: one that refuses range requests can be read in no other way.
    """
    if not _is_chain(url) or is_web(url.rpartition("::")[2]):
        return url
    return _CACHE_LINK.sub("", url)


def has_caches(url: str) -> bool:
    return _is_chain(url) and bool(_CACHE_LINK.search(url))


def join(folder: str, name: str) -> str:
    """The URL of something below a folder, which may lie in an archive."""
    caches, path, archive = split_chain(folder)
    if archive and "::" in name:
        raise DataError(
            f"'{name}' in {redact(folder)} cannot be read there, since `::` separates the links of a URL",
            hint="unpack the archive",
        )
    slash = "/" if name and not path.endswith("/") else ""
    return f"{caches}{path}{slash}{name}{archive}"


def below(folder: str, url: str) -> str:
    """The name that `join` would add to a folder to give a URL."""
    return split_chain(url)[1][len(split_chain(folder)[1]) :].removeprefix("/")


def unpacked_name(member: str) -> str:
    """Where an archive's member is unpacked. Some tools write `./a/b` or `/a/b`, and some write backslashes."""
    return posixpath.normpath("/" + member.replace("\\", "/")).lstrip("/")


def contains(folder: str, url: str) -> bool:
    """Whether `url` is `folder` or lies below it."""
    return url == folder or url.startswith(folder if folder.endswith("/") else folder + "/")


def redact(url: str) -> str:
    """A URL fit for messages and manifests: without its password or signed query."""
    if is_local(url):
        return url
    url = re.sub(r"(?<=://)[^/?]*@", "", url)
    return re.sub(r"(https?://[^?]*)\?.*", r"\1", url)


def identity(url: str) -> str:
    """A URL fit for keys. Signing it anew changes nothing; the rest of its query counts, as a digest."""
    if is_local(url) or not (query := re.search(r"https?://[^?]*\?(.*)", url)):
        return redact(url)
    parts = [(part.partition("=")[0], part) for part in query[1].split("&")]
    azure = any(name == "sig" for name, _ in parts)  # its short names mean other things elsewhere
    kept = [part for name, part in parts if not _CREDENTIAL.fullmatch(name) or (len(name) < 4 and not azure)]
    return redact(url) + (f"?{hashlib.sha256('&'.join(kept).encode()).hexdigest()[:16]}" if kept else "")


def natural_key(url: str) -> list[tuple[str, int]]:
    """Sorts `run_2` before `run_10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", url)]
