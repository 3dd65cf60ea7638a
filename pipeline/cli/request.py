"""The options that commands share, and the catalog, cache and plan that they name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.cache.cache import Cache
from pipeline.catalog.catalog import Catalog
from pipeline.errors import ConfigError, PipelineError
from pipeline.execution.api import DEFAULT_CACHE
from pipeline.execution.node import Node
from pipeline.execution.plan import Plan, make_plan
from pipeline.graph.stage import Settings
from pipeline.storage.access import Storage


@dataclass(frozen=True)
class Request:
    catalog: str | None = None
    stages: Sequence[str] = ()
    settings: Sequence[str] = ()
    cache: str | None = None
    force: Sequence[str] = ()
    scheduler: str | None = None
    workers: int | None = None
    as_json: bool = False
    debug: bool = False

    def load(self) -> Catalog:
        assert self.catalog is not None
        return Catalog.load(self.catalog, pairs(self.settings))

    def open_cache(self, catalog: Catalog | None) -> Cache:
        settings = catalog.settings if catalog else Settings()
        return Cache(self.cache or settings.cache or DEFAULT_CACHE, Storage(settings.storage))

    def plan(self, catalog: Catalog) -> Plan:
        force = [stage for name in self.force for stage in catalog.select(name)]
        return make_plan(catalog.targets(self.stages), self.open_cache(catalog), force=force, complete=not self.stages)


def pairs(texts: Sequence[str], option: str = "--set") -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text[1:]]:
        raise ConfigError(f"{option} {bad[0]} is not KEY=VALUE", hint=f"write it like {option} name=value")
    return dict(text.split("=", 1) for text in texts)


def only_target(plan: Plan) -> Node:
    if len(plan.targets) > 1:
        names = ", ".join(f"'{node.name}'" for node in plan.targets)
        raise ConfigError("a sweep makes several stages of that name", hint=f"name one of {names}")
    return plan.targets[0]


def not_stored(node: Node, plan: Plan) -> PipelineError:
    return PipelineError(
        f"'{node.name}' has no current result ({plan.results[node].reason})",
        hint=f"store it with: pipeline run CATALOG '{node.name}'",
    )
