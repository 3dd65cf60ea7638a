"""`Importer`: turns another program's input file into a catalog. Packages add theirs as entry points."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import PositiveInt

from pipeline.graph.component import Component, Url

_WIDTH = 120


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
        sections = [{"vars": self.vars}, {"stages": self.stages}] if self.vars else [{"stages": self.stages}]
        dumped = [
            yaml.dump(section, Dumper=_Dumper, default_flow_style=None, sort_keys=False, width=100, allow_unicode=True)
            for section in sections
        ]
        return "\n".join(["\n".join(comments) + "\n", *dumped])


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


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        self.alias_key = None  # a value that occurs twice is written twice, so that each can be edited
        if isinstance(data, Mapping):
            return self.represent_dict(dict(data))
        if isinstance(data, list | tuple):
            return self.represent_list(data)
        if isinstance(data, float):
            return self.represent_float(float(f"{data:.15g}"))  # without the rounding that a product leaves
        if data is None or isinstance(data, int):
            return super().represent_data(data)
        # PyYAML would leave the text `1e-3` bare, which a catalog reads as a number.
        bare = str(data).isidentifier() and str(data).lower() not in ("true", "false")
        return self.represent_scalar("tag:yaml.org,2002:str", str(data), style=None if bare else '"')
