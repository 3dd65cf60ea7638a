"""`sweep`: one stage entry becomes several, and so does every stage that depends on it.

A reference may settle some of the swept fields, and its stage is then made once for each value of the others:

    model                   once for each variant
    model[seed=0]           once for each rate, with the model of that seed
    model[seed=*]           once for each rate, with the models of all seeds
    model[*]                once, with all variants
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pipeline.catalog import tree as trees
from pipeline.catalog.tree import Items, Table, Tree
from pipeline.errors import ConfigError, Location

MOST_VARIANTS = 1000
_ALL = "*"
_NEXT_FIELD = re.compile(r",\s*(?=[\w.-]+\s*=|\*$)")

Choice = dict[tuple[str, str], str]
"""For each swept (stage, field), the label of the value chosen."""


@dataclass(frozen=True)
class Reference:
    """A stage's name, with whatever follows it in brackets."""

    text: str
    stage: str
    fields: tuple[tuple[str, str], ...] = ()
    """Each swept field that it names, with its value or a star. A star alone stands for all other fields."""

    @classmethod
    def of(cls, text: str) -> Reference:
        stage, bracket, inside = text.partition("[")
        if not bracket or not inside.endswith("]"):
            return cls(text, text)
        parts = [part.partition("=") for part in _NEXT_FIELD.split(inside[:-1])]
        return cls(text, stage, tuple((path.strip(), value.strip()) for path, _, value in parts))

    @property
    def gathers(self) -> bool:
        return any(_ALL in pair for pair in self.fields)

    def matches(self, choices: Sequence[Choice]) -> list[tuple[int, Choice]]:
        """The number of each variant that it names, with the part of its choice that is left open."""
        if not self.fields:
            return list(enumerate(choices))
        names = [variant_name(self.stage, choice) for choice in choices]
        if self.text in names:
            return [(names.index(self.text), {})]
        found = [(n, left) for n, choice in enumerate(choices) if (left := self._left_open(choice)) is not None]
        if not found:
            listed = ", ".join(names[:20]) + (", ..." if names[20:] else "")
            hint = f"its variants are {listed}" if any(choices) else f"nothing is swept there: write '{self.stage}'"
            raise ConfigError(f"there is no variant '{self.text}'", hint=hint)
        return found

    def _left_open(self, choice: Choice) -> Choice | None:
        left = dict(choice)
        for path, value in self.fields:
            keys = [key for key in choice if path in (key[1], ".".join(key))]
            if path != _ALL and not (keys and all(_is_label(value, choice[key]) for key in keys)):
                return None
            left = {key: label for key, label in left.items() if path != _ALL and key not in keys}
        return left


def _is_label(written: str, label: str) -> bool:
    """`1e-3` names the variant that is labelled 0.001."""
    if written in (_ALL, label):
        return True
    return _label(trees.parse(written, Location("a variant's name"), Path(), [])) == label


def _label(value: Tree) -> str:
    return json.dumps(trees.plain(value), separators=(",", ":"), ensure_ascii=False).replace('"', "")


def variants(stage: str, entry: Table) -> list[tuple[Choice, Table]]:
    """The entry once for each combination of its swept values."""
    sweep = entry.entries.get("sweep", Table({}, {}, entry.at))
    columns = list(sweep.entries.values()) if isinstance(sweep, Table) else [sweep]
    lists = [column.items for column in columns if isinstance(column, Items) and column.items]
    if not isinstance(sweep, Table) or len(lists) != len(columns):
        hint = "write sweep: {optimizer.lr: [1e-3, 1e-4]}"
        raise ConfigError("`sweep` maps each field to a list of values", hint=hint, at=sweep.at)
    if math.prod(map(len, lists)) > MOST_VARIANTS:
        raise ConfigError(f"a sweep has at most {MOST_VARIANTS} combinations", at=sweep.at)
    made: list[tuple[Choice, Table]] = []
    for values in itertools.product(*lists):
        by_path = dict(zip(sweep.entries, values, strict=True))
        choice = {(stage, path): _label(value) for path, value in by_path.items()}
        changed = entry.without("sweep")
        # `optimizer` is set before `optimizer.lr`, which it would otherwise replace.
        for path in sorted(by_path, key=lambda path: _owners(path, by_path)):
            changed = cast("Table", trees.assign(changed, path.split("."), by_path[path]))
        if any(choice == earlier for earlier, _ in made):
            raise ConfigError("the sweep lists a value twice", hint="remove the repeat", at=sweep.at)
        made.append((choice, changed))
    return made


def _owners(path: str, paths: Iterable[str]) -> int:
    """How many of the `paths` name something that holds this one."""
    return sum(path.startswith(f"{other}.") for other in paths)


def combine(swept: Choice, inputs: Iterable[list[Choice]]) -> Iterator[Choice]:
    """Every way to pick a variant of each input, where inputs that share a sweep pick alike."""
    for picks in itertools.product(*inputs):
        merged = {key: label for pick in (*picks, swept) for key, label in pick.items()}
        if all(agrees(pick, merged) for pick in picks):
            yield merged


def agrees(part: Choice, whole: Choice) -> bool:
    return part.items() <= whole.items()


def variant_name(stage: str, choice: Choice) -> str:
    labels = ",".join(f"{path}={label}" for (_, path), label in choice.items())
    return f"{stage}[{labels}]" if choice else stage
