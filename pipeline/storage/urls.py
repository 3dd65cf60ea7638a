"""URLs as plain strings: an absolute path for a local file, `scheme://...` for anything else."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

_REMOTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")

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


def is_hub_model(url: str) -> bool:
    """Whether it names a model on the Hugging Face hub, which has versions of its own and is no folder to list."""
    return url.startswith("hf://") and not url.startswith(("hf://datasets/", "hf://spaces/", "hf://buckets/"))


def absolute(url: str | os.PathLike[str], base: str | Path = ".") -> str:
    """The canonical spelling of a URL. A relative path starts at `base`."""
    text = os.fspath(url).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.join(base, os.path.expanduser(text)))
    return text if text.endswith("://") else text.rstrip("/")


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
