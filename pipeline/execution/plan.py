"""Planning: which stages will run, and why. A dry run and a real one read the same plan."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.arrays.schema import Schema
from pipeline.cache.cache import Cache, unique_name
from pipeline.errors import ConfigError
from pipeline.execution import reasons
from pipeline.execution.node import DataNode, JobNode, Node, blaming
from pipeline.execution.resolver import Resolver
from pipeline.execution.result import Result
from pipeline.graph.data import DataStage
from pipeline.graph.job import Job
from pipeline.graph.stage import Stage, name_of
from pipeline.zarr.chunking import Chunking, partitions


@dataclass(frozen=True)
class Plan:
    """The stages that a run touches, each after its inputs."""

    cache: Cache
    nodes: list[Node]
    stored: set[Node]
    """Those that have or will get a result of their own. The others are fused."""
    forced: set[Node]
    targets: list[Node]
    resolver: Resolver
    results: Mapping[Node, Result]
    """What is expected of each."""


def make_plan(targets: Iterable[Stage], cache: Cache, *, force: Collection[Stage] = (), complete: bool = False) -> Plan:
    """Plan to store `targets`. With `complete`, also every stage before them that is not fused.

    It lists sources and reads their headers, and raises for any mistake that those reveal.
    """
    cache.check_format()
    graph = _Graph(cache, force)
    wanted = list(dict.fromkeys(graph.add(stage) for stage in targets))
    nodes = graph.nodes
    if missed := [stage for stage in force if not graph.has(stage)]:
        raise ConfigError(
            f"'{name_of(missed[0])}' is forced, but the stages asked for do not depend on it",
            hint="name it as a stage to run too",
        )
    feeding = {source for node in nodes if isinstance(node, JobNode) for source in node.data_inputs.values()}
    stored = {node for node in nodes if node in wanted or node in feeding or node.manifest or not _fuses(node)}
    needed = {*wanted, *graph.forced, *(stored if complete else ())}
    for node in reversed(nodes):
        if node in needed and not node.manifest:
            needed.update(node.inputs.values())
    # A store that is gone is not rebuilt for the sake of results that are still there.
    nodes = [node for node in nodes if node in needed or node.manifest or node not in stored]
    plan = Plan(cache, nodes, stored, graph.forced, wanted, Resolver(), {})
    return replace(plan, results={node: _expect(plan, node, node in needed) for node in nodes})


class _Graph:
    def __init__(self, cache: Cache, force: Collection[Stage]) -> None:
        self.cache = cache
        self.nodes: list[Node] = []
        self.by_stage: dict[int, Node] = {}
        self.forced: set[Node] = set()
        self._force = force
        self._twins: list[Stage] = []
        """Stages that equal a node's own. They are kept, since `by_stage` has their ids."""
        self._generations: dict[str, str] = {}

    def has(self, stage: Stage) -> bool:
        return id(stage) in self.by_stage or (stage._origin is None and any(n.stage == stage for n in self.nodes))

    def add(self, stage: Stage, consumer: str = "") -> Node:
        if id(stage) in self.by_stage:
            return self.by_stage[id(stage)]
        name = name_of(stage) if stage._origin or not consumer else f"{consumer}.{name_of(stage)}"
        with blaming(stage, name):
            sources = stage.inputs()
        prefix = name if stage._origin else consumer
        inputs = {field: self.add(source, prefix) for field, source in sources.items()}
        if stage._origin is None and (twin := next((node for node in self.nodes if node.stage == stage), None)):
            self.by_stage[id(stage)] = twin
            self._twins.append(stage)
            return twin
        taken, base = {node.name for node in self.nodes}, name
        name = next(n for n in (base, *(f"{base}_{i + 2}" for i in range(len(taken)))) if n not in taken)
        with blaming(stage, name):
            node = self._node(stage, name, inputs)
        self.by_stage[id(stage)] = node
        self.nodes.append(node)
        return node

    def _node(self, stage: Stage, name: str, inputs: Mapping[str, Node]) -> Node:
        node: Node
        # Equal stages are one node, unless a catalog has named each of them.
        forced = any(other is stage or (other._origin is None and other == stage) for other in self._force)
        if isinstance(stage, DataStage):
            node = DataNode(stage, name, inputs, self.cache, forced)
        elif isinstance(stage, Job):
            node = JobNode(stage, name, inputs, self.cache)
        else:
            raise ConfigError(f"{type(stage).__name__} cannot run", hint="derive it from Transform, DataStage or Job")
        if forced:
            node.generation = self._generations.setdefault(node.force_scope, unique_name())
            self.forced.add(node)
        _ = node.key  # here, so that a failure to make it names this stage
        return node


def _fuses(node: Node) -> bool:
    if not isinstance(node, DataNode):
        return False
    return node.stage.cheap if node.stage.cache is None else not node.stage.cache


def _expect(plan: Plan, node: Node, needed: bool) -> Result:
    if node.manifest:
        return Result.of(node, "cached", plan.resolver)
    if isinstance(node, JobNode):
        check_job(node, plan.resolver)
    schema = plan.resolver.schema(node) if isinstance(node, DataNode) and needed else None
    details: dict[str, Any] = {"advice": advice} if needed and (advice := reasons.advise(node)) else {}
    if node not in plan.stored:
        refit = needed and isinstance(node, DataNode) and plan.resolver.needs_fit(node)
        reason = reasons.explain(node, plan.forced) if refit else None
        return Result.of(node, "fused", plan.resolver, reason=reason, details=details)
    details |= reasons.changed_sources(node)
    result = Result.of(node, "run", plan.resolver, reason=reasons.explain(node, plan.forced), details=details)
    if not isinstance(node, DataNode):
        return result
    return _estimate(node, schema, result) if schema else _guess(node, plan.resolver, result)


def check_job(node: JobNode, resolver: Resolver) -> None:
    schemas = {name: resolver.schema(source) for name, source in node.data_inputs.items()}
    if all(schemas.values()):
        with node.blame():
            node.stage.check({name: schema for name, schema in schemas.items() if schema})


def _estimate(node: DataNode, schema: Schema, result: Result) -> Result:
    with node.blame():
        parts = partitions(node.index.size, Chunking.of(schema).partition_rows)
        marked = node.cache.marked(node.family) if node.settled else set()
        reused = [rows for rows in parts if marked and node.fingerprint(rows) in marked]
    reused_bytes = sum(map(len, reused)) * schema.row_bytes
    work = {"compute": node.index.size * schema.row_bytes - reused_bytes, "copy": reused_bytes}
    counts = {"computed": len(parts) - len(reused), "reused": len(reused)}
    return replace(result, partitions=counts, details={**result.details, "estimated_bytes": work})


def _guess(node: DataNode, resolver: Resolver, result: Result) -> Result:
    """A stage whose template is not known yet is taken to have rows as large as its input's."""
    source: DataNode | None = node
    schema = None
    while source and not (schema := resolver.schema(source)):
        source = next(iter(source.data_inputs.values()), None)
    if not schema:
        return result
    work = {"compute": node.index.size * schema.row_bytes, "copy": 0}
    return replace(result, details={**result.details, "estimated_bytes": work})
