"""A warning for what a user's stage seems to read beside its fields: settings files and environment variables.

What they hold is noted when the stage first runs, and compared at every later plan. That it reads them is a guess, so
they stay out of the key: a wrong guess would train a model again, or keep a requeued job from its checkpoints.
"""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from pipeline.arrays import serial
from pipeline.cache.cache import Record
from pipeline.execution.jobs import checkpoint_folder
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.execution.resolver import Resolver
from pipeline.graph.component import Component, Role
from pipeline.graph.recipe import holds_urls
from pipeline.graph.stage import Stage, settings_of
from pipeline.usercode import modules
from pipeline.usercode.owners import is_users_own
from pipeline.usercode.settings import Facts, HiddenSettings
from pipeline.usercode.texts import texts_of


@dataclass(frozen=True, eq=False)
class Watch:
    node: Node
    settings: HiddenSettings
    facts: Facts
    """What the settings held when the run was planned."""
    noted: Record | None
    """The `facts` that its results were made with, and those names that have proved to be `outputs`."""

    def begin(self) -> None:
        if self.noted is None:
            self.node.cache.put(record_name(self.node), {"facts": self.facts, "outputs": []})

    def end(self) -> None:
        noted = self.noted or {"facts": self.facts, "outputs": []}
        if outputs := [name for name in self.settings.written_since(self.facts) if name not in noted["outputs"]]:
            self.node.cache.put(record_name(self.node), {**noted, "outputs": [*noted["outputs"], *outputs]})


def record_name(node: Node) -> str:
    return f"notes/{serial.digest(['unkeyed', node.force_scope, node.generation])}.json"


def watch(nodes: Sequence[Node], resolver: Resolver) -> list[Watch]:
    """Warn of each stage whose results were made with other settings than there are now."""
    code_of, facts_of = functools.cache(texts_of), functools.cache(HiddenSettings.facts)
    behind_results = functools.cache(lambda: _behind_results(nodes, resolver))
    watches = []
    for node in nodes:
        targets, given = _parts(node.stage)
        if not targets:
            continue
        code = functools.reduce(operator.or_, map(code_of, targets))
        settings = HiddenSettings(code, frozenset(given), settings_of(node.stage).folder, node.cache.url)
        at_import = replace(settings, given=frozenset())
        modules.reload_after_change(targets, at_import, facts_of(at_import))
        facts, noted = facts_of(settings), node.cache.get(record_name(node))
        changed = _changed(noted, facts) if noted else []
        if changed and node in behind_results():
            warnings.warn(_complaint(node, changed), stacklevel=1)
        elif changed:
            noted = None
        watches.append(Watch(node, settings, facts, noted))
    return watches


def _changed(noted: Record, now: Facts) -> list[str]:
    before = noted["facts"]
    return [name for name in {**before, **now} if before.get(name) != now.get(name) and name not in noted["outputs"]]


def _complaint(node: Node, changed: Sequence[str]) -> str:
    names = [f"the environment variable {name[1:]}" if name.startswith("$") else name for name in changed[:3]]
    remedy = "give the file to a field of type `Path`"
    if changed[0].startswith("$"):
        remedy = f"give it to a field, in a catalog as `${{env:{changed[0][1:]}}}`"
    return (
        f"'{node.name}' seems to read {' and '.join(names)}, which changed since it ran, so its cached results may be "
        f"stale. Run it again with --force '{node.name}'; to have that happen by itself, {remedy}"
    )


def _behind_results(nodes: Sequence[Node], resolver: Resolver) -> set[Node]:
    """The stages that something in the cache, finished or not, was made with."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in found or node.manifest or _has_begun(node, resolver):
            found |= {node, *node.inputs.values()}
    return found


def _has_begun(node: Node, resolver: Resolver) -> bool:
    cache = node.cache
    if isinstance(node, JobNode):
        return node.settled and bool(cache.storage.folders(f"{cache.url}/{checkpoint_folder(node)}"))
    return bool(cache.marked(node.family)) or (isinstance(node, DataNode) and resolver.state(node) is not None)


def _parts(stage: Stage) -> tuple[list[Any], set[str]]:
    """The user's classes and functions in a stage, and the texts in their fields that are in no key as paths."""
    targets, texts = list[Any](), set[str]()

    def visit(value: Any, is_users: bool) -> None:
        if isinstance(value, str):
            texts.update([value] if is_users else [])
        elif isinstance(value, BaseModel) and (value is stage or not isinstance(value, Stage)):
            target, fields = value.definition() if isinstance(value, Component) else (type(value), value)
            visit(target, is_users)
            for name, own in fields:
                info = type(fields).model_fields.get(name)
                if not info or not (holds_urls(info) or Role.OPERATIONAL in info.metadata):
                    visit(own, is_users_own(target))
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item, is_users)
        elif (inspect.isclass(value) or inspect.isfunction(value)) and is_users_own(value):
            targets.append(value)

    visit(stage, False)
    return targets, texts
