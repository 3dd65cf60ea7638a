"""`Importer`: turns another program's input file into a catalog. Packages add theirs as entry points."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveInt

from pipeline.graph.component import Component, Url

_WIDTH = 120
_PLAIN = re.compile(r"[A-Za-z_./][\w./-]*")
_SPECIAL = {"null", "true", "false", "yes", "no", "on", "off", "y", "n", ".inf", ".nan"}


@dataclass(frozen=True)
class Imported:
    vars: Mapping[str, Any]
    stages: Mapping[str, Mapping[str, Any]]
    not_honoured: Mapping[str, str] = field(default_factory=dict)
    """Every key of the input that the catalog does not follow, by its dotted path, with what happens instead."""
    notes: Sequence[str] = ()
    """Whatever else a user should know."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Text to write beside the catalog, by name."""

    def text(self, title: str) -> str:
        """The catalog as YAML, under comments that keep the notes."""
        keys = [f"Not honoured: {key}: {reason}" for key, reason in self.not_honoured.items()]
        comments = [
            line
            for note in (title, *self.notes, *keys)
            for line in textwrap.wrap(
                note,
                _WIDTH,
                initial_indent="# ",
                subsequent_indent="#   ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        ]
        sections = [["vars:", *_block(self.vars, "  ")], ["stages:", *_block(self.stages, "  ")]]
        return "\n\n".join("\n".join(lines) for lines in [comments, *sections[not self.vars :]]) + "\n"


class Importer(Component):
    """What `pipeline import NAME` runs. Its fields are the command's options. Define `convert`."""

    entry_points: ClassVar[str] = "importers"

    data: Url | None = None
    """Where the data lies, if not where the input says."""
    ranks: PositiveInt = 1
    """Match the other program on this many workers."""

    def convert(self, file: Path) -> Imported:
        """Raise `ConfigError` for an input that no catalog stands for. Paths in the result are absolute."""
        raise NotImplementedError(f"{type(self).__name__} must define convert(self, file)")


def _block(entries: Mapping[str, Any], indent: str) -> list[str]:
    """Each entry on one line, if it fits there."""
    lines = []
    for key, value in entries.items():
        head = f"{indent}{_flow(key)}:"
        if len(line := f"{head} {_flow(value)}") <= _WIDTH or not isinstance(value, Mapping | list):
            lines.append(line)
        elif isinstance(value, Mapping):
            lines += [head, *_block(value, f"{indent}  ")]
        else:
            lines.append(head)
            for item in value:
                long = isinstance(item, Mapping) and len(f"{indent}  - {_flow(item)}") > _WIDTH
                first, *rest = _block(item, f"{indent}    ") if long else [_flow(item)]
                lines += [f"{indent}  - {first.lstrip()}", *rest]
    return lines


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, float) and math.isfinite(value):
        # Without the rounding that a product leaves, and with the point that YAML 1.1 wants in a number.
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(float(f"{value:.15g}")))
    plain = isinstance(value, str) and _PLAIN.fullmatch(value) and value.lower() not in _SPECIAL
    return value if plain else json.dumps(value, ensure_ascii=False, default=str)
