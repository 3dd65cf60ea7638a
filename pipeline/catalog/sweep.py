"""`sweep`: one stage entry becomes several, and so does every stage that depends on it."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import cast

from pipeline.catalog import tree as trees
from pipeline.catalog.tree import Items, Table
from pipeline.errors import ConfigError

MOST_VARIANTS = 1000

Choice = dict[tuple[str, str], str]
"""For each swept (stage, field), the label of the value chosen."""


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
        choice = {}
        changed = entry.without("sweep")
        for path, value in zip(sweep.entries, values, strict=True):
            label = json.dumps(trees.plain(value), separators=(",", ":"), ensure_ascii=False)
            choice[stage, path] = label.replace('"', "")
            changed = cast("Table", trees.assign(changed, path.split("."), value))
        if any(choice == earlier for earlier, _ in made):
            raise ConfigError("the sweep lists a value twice", hint="remove the repeat", at=sweep.at)
        made.append((choice, changed))
    return made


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
