"""What `fetch` knows of a source before it reads any values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline import Schema
from stages.fetch.file import File
from stages.fetch.reading import Reading


@dataclass(frozen=True)
class Survey:
    files: Sequence[File]
    reading: Reading
    schema: Schema
    layout: str
    """A digest of all that decides a row's values besides its files."""
