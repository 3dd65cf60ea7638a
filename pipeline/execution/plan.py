"""Planning: which stages will run, and why. A dry run and a real one read the same plan.

What reads a job's store, such as predictions, learns its rows from that store. Such a stage and those after it are
*deferred* until the job has run, and the run then goes on with a further plan.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pipeline.arrays.schema import Schema, as_ranges
from pipeline.cache.cache import Cache, unique_name
from pipeline.cache.sources import Sources
from pipeline.errors import ConfigError, StorageError
from pipeline.execution import reasons, storing, unkeyed
from pipeline.execution.node import DataNode, JobNode, Node, blaming
from pipeline.execution.resolver import Resolver
from pipeline.execution.result import Result
from pipeline.graph.chain import Chain
from pipeline.graph.data import DataStage
from pipeline.graph.job import Job, StoredData
from pipeline.graph.stage import Stage, name_of
from pipeline.graph.walk import inputs_first
from pipeline.storage import urls
from pipeline.units import format_bytes
from pipeline.zarr.cases import check_cases
from pipeline.zarr.chunking import Chunking, partitions

_WORTH_SPARING_BYTES = 10**9
_LONG_FIT_BYTES = 10**11


@dataclass(frozen=True)
class Plan:
    """The stages that a run touches, each after its inputs."""

    cache: Cache
    nodes: list[Node]
    stored: Mapping[Node, str | None]
    """Those that have or will get a result of their own, with the cause if that is a surprise. The others are fused."""
    forced: set[Node]
    targets: list[Node]
    resolver: Resolver
    results: Mapping[Node, Result]
    """What is expected of each."""
    deferred: list[Deferred]
    graph: _Graph
    watches: Sequence[unkeyed.Watch] = ()

    def following(self, failed: Collection[str]) -> Plan:
        """The plan for what is left after this one has run, and the stages of these keys have failed."""
        self.graph.forget_blocked(failed)
        return _plan(self.graph)

    @property
    def expected(self) -> dict[str, Result]:
        """By name, with the deferred stages last."""
        deferred = [Result(item.name, "run", "", reason=item.reason) for item in self.deferred if item.stage._origin]
        return {result.name: result for result in (*self.results.values(), *deferred)}


@dataclass(frozen=True, eq=False)
class Deferred:
    stage: Stage
    name: str
    inputs: Mapping[str, Node | Deferred]
    depth: int

    @property
    def reason(self) -> str:
        first = self
        while later := [source for source in first.inputs.values() if isinstance(source, Deferred)]:
            first = later[0]
        return f"it is planned once '{next(iter(first.inputs.values())).name}' has run"


def is_blocked(node: Node | Deferred, failed: Collection[str]) -> bool:
    """Whether it lacks a result, and either has failed or needs a stage that is blocked.

    `failed` has keys, and the names of stages that could not be planned.
    """

    def lacks_result(link: Node | Deferred) -> bool:
        return isinstance(link, Deferred) or not link.manifest

    if not failed or not lacks_result(node):
        return False
    awaited = inputs_first(node, lambda link: filter(lacks_result, link.inputs.values()))
    return any(link.name in failed or (isinstance(link, Node) and link.key in failed) for link in awaited)


def make_plan(
    targets: Iterable[Stage],
    cache: Cache,
    *,
    force: Collection[Stage] = (),
    complete: bool = False,
    failed: Collection[str] = (),
    for_a_loader: bool = False,
) -> Plan:
    """Plan to store `targets`. With `complete`, also every stage before them that is not fused.

    It lists sources and reads their headers, and raises for any mistake that those reveal. A job that can do without
    some of its inputs is planned without those whose keys have `failed`. Targets that are `for_a_loader` are stored
    only if they cannot be read otherwise.
    """
    cache.check_format()
    graph = _Graph(list(targets), complete, cache, force, failed)
    graph.is_for_a_loader = for_a_loader
    plan = _plan(graph)
    if missed := [stage for stage in force if not graph.has(stage)]:
        raise ConfigError(
            f"'{name_of(missed[0])}' is forced, but the stages asked for do not depend on it",
            hint="name it as a stage to run too",
        )
    return plan


def _plan(graph: _Graph) -> Plan:
    wanted = [node for node in dict.fromkeys(map(graph.add, graph.targets)) if isinstance(node, Node)]
    with contextlib.suppress(StorageError):  # a read-only cache serves all the same; a run that has work tries again
        graph.sources.save()
    nodes, deferred = list(graph.nodes), list(graph.deferred)
    known: list[Node | Deferred] = [*nodes, *deferred]
    jobs = [job for job in known if isinstance(job.stage, Job)]
    _check_destinations(jobs)
    feeds = [
        (source, job.stage, job.name) for job in jobs for source in job.inputs.values() if isinstance(source, Node)
    ]
    stored = storing.choose_stored(nodes, wanted, feeds, wanted if graph.is_for_a_loader else ())
    awaited = [source for item in deferred for source in item.inputs.values() if isinstance(source, Node)]
    needed = {*wanted, *graph.forced, *awaited, *(stored if graph.complete else ())}
    for node in reversed(nodes):
        if node in needed and not node.manifest:
            needed.update(node.inputs.values())
    # A store that is gone is not rebuilt for the sake of results that are still there.
    nodes = [node for node in nodes if node in needed or node.manifest or node not in stored]
    plan = Plan(graph.cache, nodes, stored, set(graph.forced), wanted, Resolver(), {}, deferred, graph)
    for item in deferred:
        if not is_blocked(item, graph.failed):
            _check_deferred(item, plan.resolver)
    results = {node: _expect(plan, node, node in needed, feeds) for node in nodes}
    return replace(plan, results=results, watches=unkeyed.watch(graph.nodes, plan.resolver))


def _check_destinations(jobs: Sequence[Node | Deferred]) -> None:
    """The variants of a sweep would each replace the file of the one before."""
    writers: dict[str, str] = {}
    for job in jobs:
        url = job.stage.destination if isinstance(job.stage, Job) else None
        if url and (other := writers.setdefault(urls.identity(url), job.name)) != job.name:
            hint = 'give each a place of its own; of a sweep, take one variant: input: "ahead[seed=0]"'
            with blaming(job.stage, job.name):
                raise ConfigError(f"'{other}' writes to {urls.redact(url)} too", hint=hint)


@dataclass(frozen=True, eq=False)
class _Visit:
    """A stage as it is reached from a `consumer`, the nearest after it that a catalog has named."""

    stage: Stage
    consumer: str

    @property
    def name(self) -> str:
        is_named = self.stage._origin or not self.consumer
        return name_of(self.stage) if is_named else f"{self.consumer}.{name_of(self.stage)}"

    @cached_property
    def sources(self) -> Mapping[str, Stage]:
        """Asked for once, since a stage may make its inputs anew each time."""
        with blaming(self.stage, self.name):
            return self.stage.inputs()


class _Graph:
    def __init__(
        self, targets: list[Stage], complete: bool, cache: Cache, force: Collection[Stage], failed: Collection[str]
    ) -> None:
        self.targets, self.complete, self.cache = targets, complete, cache
        self.sources = Sources(cache)
        self.is_for_a_loader = False
        self.nodes: list[Node] = []
        self.deferred: list[Deferred] = []
        self.by_stage: dict[int, Node | Deferred] = {}
        self.forced: set[Node] = set()
        self._force, self.failed = force, failed
        self._seen: list[Stage] = []
        """They are kept, since `by_stage` has their ids."""
        self._generations: dict[str, str] = {}

    def has(self, stage: Stage) -> bool:
        return id(stage) in self.by_stage or (stage._origin is None and any(n.stage == stage for n in self.nodes))

    def forget_blocked(self, failed: Collection[str]) -> None:
        """And what was deferred, so that both are planned anew. Sources are not listed a second time."""
        self.nodes = [node for node in self.nodes if node.key in failed or not is_blocked(node, failed)]
        kept = set(self.nodes)
        self.by_stage = {key: node for key, node in self.by_stage.items() if node in kept}
        self.deferred, self.forced, self.failed = [], set(), failed

    def add(self, stage: Stage, consumer: str = "") -> Node | Deferred:
        if id(stage) not in self.by_stage:
            for visit in inputs_first(_Visit(stage, consumer), self._unplaced_inputs, lambda visit: id(visit.stage)):
                self._seen.append(visit.stage)
                self.by_stage[id(visit.stage)] = self._place(visit)
        return self.by_stage[id(stage)]

    def _unplaced_inputs(self, visit: _Visit) -> Iterator[_Visit]:
        consumer = visit.name if visit.stage._origin else visit.consumer
        return (_Visit(source, consumer) for source in visit.sources.values() if id(source) not in self.by_stage)

    def _place(self, visit: _Visit) -> Node | Deferred:
        stage, name = visit.stage, visit.name
        inputs = {field: self.by_stage[id(source)] for field, source in visit.sources.items()}
        if isinstance(stage, Job):
            lost = [field for field, source in inputs.items() if is_blocked(source, self.failed)]
            if lost and (rest := stage.without_failed(lost)):
                self._force = [*self._force, *([rest] if any(other is stage for other in self._force) else [])]
                return self.add(rest, visit.consumer)
        known: list[Node | Deferred] = [*self.nodes, *self.deferred]
        depth = 1 + max((source.depth for source in inputs.values()), default=0)
        twins = (node for node in known if node.depth == depth and node.stage == stage)
        if stage._origin is None and (twin := next(twins, None)):
            return twin
        taken, numbers = {node.name for node in known}, itertools.count(2)
        while name in taken:
            name = f"{visit.name}_{next(numbers)}"
        nodes = {field: source for field, source in inputs.items() if isinstance(source, Node)}
        reads_jobs = isinstance(stage, DataStage) and stage.planned_after_jobs
        waits = len(nodes) < len(inputs) or (reads_jobs and not all(node.manifest for node in nodes.values()))
        if waits or name in self.failed:
            self.deferred.append(Deferred(stage, name, inputs, depth))
            return self.deferred[-1]
        with blaming(stage, name):
            self.nodes.append(self._node(stage, name, nodes))
        return self.nodes[-1]

    def _node(self, stage: Stage, name: str, inputs: Mapping[str, Node]) -> Node:
        node: Node
        # Equal stages are one node, unless a catalog has named each of them.
        forced = any(other is stage or (other._origin is None and other == stage) for other in self._force)
        if isinstance(stage, DataStage):
            node = DataNode(stage, name, inputs, self.sources, forced)
        elif isinstance(stage, Job):
            node = JobNode(stage, name, inputs, self.sources)
        else:
            raise ConfigError(f"{type(stage).__name__} cannot run", hint="derive it from Transform, DataStage or Job")
        if forced:
            node.generation = self._generations.setdefault(node.force_scope, unique_name())
            self.forced.add(node)
        node.work_out()  # here, so that a failure names this stage
        return node


def _expect(plan: Plan, node: Node, needed: bool, feeds: Sequence[storing.Feed]) -> Result:
    if node.manifest:
        return Result.of(node, "cached", plan.resolver)
    if isinstance(node, JobNode):
        check_job(node, plan.resolver)
    schema = plan.resolver.schema(node) if isinstance(node, DataNode) and needed else None
    details: dict[str, Any] = {"advice": advice} if needed and (advice := reasons.advise(node)) else {}
    if isinstance(node, DataNode) and needed:
        details = {**_fit_reading(node, plan.resolver), **details}
    if node not in plan.stored:
        assert isinstance(node, DataNode)
        is_unready = plan.resolver.needs_fit(node) or (node in plan.targets and not plan.resolver.is_final(node))
        reason = reasons.explain(node, plan.forced) if needed and is_unready else None
        return Result.of(node, "fused", plan.resolver, reason=reason, details=details)
    details |= reasons.changed_sources(node)
    details |= {"stored_because": cause} if (cause := plan.stored[node]) else {}
    if isinstance(node, JobNode):
        details |= _reading(node, plan.resolver)
    result = Result.of(node, "run", plan.resolver, reason=reasons.explain(node, plan.forced), details=details)
    if not isinstance(node, DataNode):
        return result
    result = _estimate(node, schema, result) if schema else _guess(node, plan.resolver, result)
    size = sum(result.details.get("estimated_bytes", {}).values())
    if size < _WORTH_SPARING_BYTES or not storing.could_go_unstored(node, plan.stored, feeds):
        return result
    advice = f"with `cache: false` it is applied as the loader reads, which spares a store of {format_bytes(size)}"
    return replace(result, details={"advice": advice, **result.details})


def _fit_reading(node: DataNode, resolver: Resolver) -> Mapping[str, Any]:
    """What a fit will read of data in place, where no stored moments can stand in for the rows."""
    if node.fit_rows is None or not resolver.needs_fit(node):
        return {}
    source = node.data_inputs[node.fit_rows[0]]
    if not source.rows_in_place or not (schema := resolver.schema(source)):
        return {}
    with node.blame():
        if not node.stage.bound(node.context).fit_reads_rows(schema.empty()):
            return {}
    size = sum(map(len, as_ranges(node.fit_rows[1]))) * schema.row_bytes
    is_worth_advice = node.stage.cheaper_fit and size >= _LONG_FIT_BYTES
    return {"fit_bytes": size, **({"advice": node.stage.cheaper_fit} if is_worth_advice else {})}


def _reading(node: JobNode, resolver: Resolver) -> Mapping[str, Any]:
    """An input whose template is yet to be learnt is taken to be read as its own input would be."""
    data = {}
    for name, source in node.data_inputs.items():
        if source.depth > storing.MOST_FUSED:  # it is read from a store that may not be there yet
            continue
        while source.rows_in_place and not resolver.schema(source):
            source = next(iter(source.data_inputs.values()))
        if source.rows_in_place and node.stage.reads_in_place:
            unstored = resolver.unstored(source)
            data[name] = StoredData("", unstored.rows.schema, Chain([], []), unstored)
    with node.blame():
        return node.stage.reading(data, node.cache.storage) if data else {}


def check_job(node: JobNode, resolver: Resolver) -> bool:
    """Returns whether all its data is known well enough to tell."""
    schemas = {name: schema for name, source in node.data_inputs.items() if (schema := resolver.schema(source))}
    is_known = len(schemas) == len(node.data_inputs)
    with node.blame():
        (node.stage.check if is_known else node.stage.check_early)(schemas)
    return is_known


def _check_deferred(item: Deferred, resolver: Resolver) -> None:
    sources = {name: source for name, source in item.inputs.items() if isinstance(source, DataNode)}
    if isinstance(item.stage, Job):
        with blaming(item.stage, item.name):
            item.stage.check_early({name: own for name, node in sources.items() if (own := resolver.schema(node))})


def _estimate(node: DataNode, schema: Schema, result: Result) -> Result:
    with node.blame():
        check_cases(node.cache.url, [*schema.template.variables, *node.index.coords])
        parts = partitions(node.index.size, Chunking.of(schema).partition_rows)
        marked = node.cache.marked(node.family) if node.settled else set()
        reused = [rows for rows in parts if marked and node.fingerprint(rows) in marked]
    reused_bytes = sum(map(len, reused)) * schema.row_bytes
    work = {"compute": node.index.size * schema.row_bytes - reused_bytes, "copy": reused_bytes}
    counts = {"computed": len(parts) - len(reused), "reused": len(reused)}
    return replace(result, partitions=counts, details={**result.details, "estimated_bytes": work})


def _guess(node: DataNode, resolver: Resolver, result: Result) -> Result:
    """A stage whose template is not known yet is taken to have rows as large as its input's."""
    if not (schema := resolver.nearest_schema(node)):
        return result
    work = {"compute": node.index.size * schema.row_bytes, "copy": 0}
    return replace(result, details={**result.details, "estimated_bytes": work})
