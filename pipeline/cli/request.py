"""The options that commands share, and the catalog, cache and plan that they name."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import click

from pipeline.errors import ConfigError, PipelineError

if TYPE_CHECKING:
    from pipeline.cache.cache import Cache, Record
    from pipeline.catalog.catalog import Catalog
    from pipeline.execution.node import Node
    from pipeline.execution.past import Past
    from pipeline.execution.plan import Plan

CATALOG = click.Argument(["catalog"], type=click.Path())
OPTIONAL_CATALOG = click.Argument(["catalog"], type=click.Path(), required=False)
STAGES = click.Argument(["stages"], nargs=-1, metavar="[STAGE]...")
STAGE = click.Argument(["stages"], metavar="STAGE", callback=lambda _context, _option, name: (name,))
SET = click.Option(
    ["--set", "settings"], multiple=True, metavar="K=V", help="Set a var, or a field: stages.model.epochs=1."
)
CACHE = click.Option(
    ["--cache"], metavar="URL", help="Where results are kept.  [default: .pipeline beside the catalog]"
)
JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object instead.")
DEBUG = click.Option(["--debug"], is_flag=True, help="Show the traceback of an error.")
COMMON = (SET, CACHE, JSON, DEBUG)
RUNNING = (
    click.Option(["--force"], multiple=True, metavar="STAGE", help="Run this stage and its dependents again."),
    click.Option(
        ["--scheduler"], metavar="NAME", help="threads, local (a Dask cluster), slurm, or a scheduler's address."
    ),
    click.Option(
        ["--workers"], type=click.IntRange(min=1), help="Threads or local processes (one a core), or SLURM jobs."
    ),
    click.Option(["--jobs", "-j"], type=click.IntRange(min=1), default=1, help="Stages to run side by side."),
)


@dataclass(frozen=True)
class Request:
    """The values of those options."""

    catalog: str | None = None
    stages: Sequence[str] = ()
    settings: Sequence[str] = ()
    cache: str | None = None
    force: Sequence[str] = ()
    scheduler: str | None = None
    workers: int | None = None
    jobs: int = 1
    as_json: bool = False
    debug: bool = False

    @cached_property
    def loaded(self) -> Catalog:
        """The catalog, with `--set` applied."""
        from pipeline.catalog.catalog import Catalog

        assert self.catalog is not None
        return Catalog.load(self.catalog, pairs(self.settings))

    def open_cache(self) -> Cache:
        from pipeline.execution.api import open_cache
        from pipeline.graph.stage import Settings

        return open_cache(self.loaded.settings if self.catalog else Settings(), self.cache)

    def plan(self, to_run: bool = False) -> Plan:
        """A run tries again what has failed. Any other command takes the results as the last run left them."""
        from pipeline.execution.history import failed_keys
        from pipeline.execution.plan import make_plan

        force = [stage for name in self.force for stage in self.loaded.select(name)]
        targets, cache = self.loaded.targets(self.stages), self.open_cache()
        failed = () if to_run else failed_keys(cache)
        return make_plan(targets, cache, force=force, complete=not self.stages, failed=failed)

    @property
    def names_past(self) -> bool:
        """Whether its one stage is given as `stage@id` or `stage@tag`."""
        return is_past(self.stages[0]) and self.stages[0] not in self.loaded

    def past(self, current: Collection[str] = ()) -> list[Past]:
        from pipeline.execution.past import past_results
        from pipeline.graph.stage import unswept

        stages = {unswept(name) for name in self.loaded}
        return past_results(self.open_cache(), self.loaded.settings.name, stages, current)

    def result(self) -> Past:
        """Of its one stage: the result that is named, or else the current one."""
        from pipeline.execution.past import Past, find

        if self.names_past:
            return find(self.past(), self.stages[0])
        plan = self.plan()
        node = only_target(plan)
        return Past(plan.cache, node.folder if node.settled else "", {**require_stored(node, plan), "name": node.name})


def is_past(name: str) -> bool:
    return "@" in name.rpartition("]")[2]


def pairs(texts: Sequence[str], option: str = "--set") -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text[1:]]:
        raise ConfigError(f"{option} {bad[0]} is not KEY=VALUE", hint=f"write it like {option} name=value")
    return dict(text.split("=", 1) for text in texts)


def planned_targets(plan: Plan) -> list[Node]:
    for item in plan.deferred:
        if any(item.stage is stage for stage in plan.graph.targets):
            raise _no_result(item.name, item.reason)
    return plan.targets


def only_target(plan: Plan) -> Node:
    if len(planned_targets(plan)) > 1:
        names = ", ".join(f"'{node.name}'" for node in plan.targets)
        raise ConfigError("a sweep makes several stages of that name", hint=f"name one of {names}")
    return plan.targets[0]


def require_stored(node: Node, plan: Plan) -> Record:
    """The manifest of a stage's current result."""
    from pipeline.execution.node import DataNode

    if not node.manifest and isinstance(node, DataNode) and node.rows_in_place:
        hint = "a `write` stage copies it to a file or a zarr group of your choice"
        raise PipelineError(f"'{node.name}' is read in place, and so is stored nowhere", hint=hint)
    if not node.manifest:
        raise _no_result(node.name, plan.results[node].reason)
    return node.manifest


def _no_result(name: str, reason: str | None) -> PipelineError:
    hint = f"if it has run, give the same --set and --cache as then; else store it with: pipeline run CATALOG '{name}'"
    return PipelineError(f"'{name}' has no current result ({reason})", hint=hint)
