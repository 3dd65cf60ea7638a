"""From stages to nodes: each stage that the targets rest on gets a name and a key, after its inputs.

What reads a job's store, such as predictions, learns its rows from that store. Such a stage and those after it are
*deferred* until the job has run, and the run then goes on with a further plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from pipeline.cache.cache import Cache, unique_name
from pipeline.cache.sources import Sources
from pipeline.errors import ConfigError
from pipeline.execution.node import DataNode, JobNode, Node, blaming
from pipeline.graph.data import DataStage
from pipeline.graph.job import Job
from pipeline.graph.stage import Stage, name_of
from pipeline.graph.walk import inputs_first


@dataclass(frozen=True, eq=False)
class Deferred:
    """A stage that cannot be planned yet, and so has neither a key nor a result."""

    stage: Stage
    name: str
    inputs: Mapping[str, Placed]
    depth: int
    key = manifest = None

    @property
    def reason(self) -> str:
        first = self
        while later := [source for source in first.inputs.values() if isinstance(source, Deferred)]:
            first = later[0]
        return f"it is planned once '{next(iter(first.inputs.values())).name}' has run"


Placed = Node | Deferred


def is_blocked(last: Placed, failed: Collection[str]) -> bool:
    """Whether it lacks a result, and either has failed or needs a stage that is blocked.

    `failed` has keys, and the names of stages that could not be planned.
    """
    if not failed or last.manifest:
        return False
    awaited = inputs_first(last, lambda link: (source for source in link.inputs.values() if not source.manifest))
    return any(link.name in failed or link.key in failed for link in awaited)


@dataclass(frozen=True, eq=False)
class _Visit:
    """A stage as it is reached from a `consumer`, the nearest after it that a catalog has named."""

    stage: Stage
    consumer: str

    @property
    def is_added(self) -> bool:
        """Whether the consumer has put it before itself, as `evaluate` does with the stages that prepare its data."""
        return bool(self.consumer) and self.stage._origin is None

    @property
    def name(self) -> str:
        return f"{self.consumer}.{name_of(self.stage)}" if self.is_added else name_of(self.stage)

    @cached_property
    def sources(self) -> Mapping[str, Stage]:
        """Its inputs, which are asked for once, since a stage may make them anew each time."""
        with blaming(self.stage, self.name):
            return self.stage.inputs()


class Graph:
    """The nodes of one run. It outlasts each plan, so that no source is listed a second time."""

    def __init__(self, targets: list[Stage], cache: Cache, force: Collection[Stage], failed: Collection[str]) -> None:
        self.targets, self.cache, self.failed = targets, cache, failed
        self.sources = Sources(cache)
        self.nodes: list[Node] = []
        self.deferred: list[Deferred] = []
        self.forced: set[Node] = set()
        self._force = list(force)
        self._by_stage: dict[int, Placed] = {}
        self._seen: list[Stage] = []
        """Every stage is kept alive, or its id in `_by_stage` could be used again."""
        self._generations: dict[str, str] = {}

    @property
    def placed(self) -> list[Placed]:
        return [*self.nodes, *self.deferred]

    @property
    def jobs(self) -> list[Placed]:
        return [item for item in self.placed if isinstance(item.stage, Job)]

    def __getitem__(self, stage: Stage) -> Placed:
        return self._by_stage[id(stage)]

    def has(self, stage: Stage) -> bool:
        return id(stage) in self._by_stage or any(_stands_for(stage, node.stage) for node in self.nodes)

    def add(self, stage: Stage, consumer: str = "") -> Placed:
        """Place a stage, and first those of its inputs that are not placed yet."""
        if id(stage) not in self._by_stage:
            for visit in inputs_first(_Visit(stage, consumer), self._unplaced_inputs, lambda visit: id(visit.stage)):
                self._seen.append(visit.stage)
                self._by_stage[id(visit.stage)] = self._place(visit)
        return self[stage]

    def forget_waiting(self, failed: Collection[str]) -> None:
        """Drop what was deferred and what a failure has blocked, so that both are placed anew."""
        self.nodes = [node for node in self.nodes if node.key in failed or not is_blocked(node, failed)]
        kept = set(self.nodes)
        self._by_stage = {key: node for key, node in self._by_stage.items() if node in kept}
        self.deferred, self.forced, self.failed = [], set(), failed

    def _unplaced_inputs(self, visit: _Visit) -> Iterator[_Visit]:
        consumer = visit.name if visit.stage._origin else visit.consumer
        return (_Visit(source, consumer) for source in visit.sources.values() if id(source) not in self._by_stage)

    def _place(self, visit: _Visit) -> Placed:
        stage = visit.stage
        inputs = {field: self[source] for field, source in visit.sources.items()}
        if isinstance(stage, Job) and (substitute := self._without_failed(stage, inputs)):
            return self.add(substitute, visit.consumer)
        depth = 1 + max((source.depth for source in inputs.values()), default=0)
        for other in self.placed:
            if other.depth == depth and _stands_for(stage, other.stage):
                return other
        name = self._free_name(visit.name)
        nodes = {field: source for field, source in inputs.items() if isinstance(source, Node)}
        reads_jobs = isinstance(stage, DataStage) and stage.planned_after_jobs
        waits = len(nodes) < len(inputs) or (reads_jobs and not all(node.manifest for node in nodes.values()))
        if waits or name in self.failed:
            self.deferred.append(Deferred(stage, name, inputs, depth))
            return self.deferred[-1]
        with blaming(stage, name):
            node = self._node(stage, name, nodes)
        node.is_added = visit.is_added
        self.nodes.append(node)
        return node

    def _without_failed(self, job: Job, inputs: Mapping[str, Placed]) -> Job | None:
        """The job to run instead, if some of its inputs are blocked and it can do without them."""
        lost = [field for field, source in inputs.items() if is_blocked(source, self.failed)]
        substitute = job.without_failed(lost) if lost else None
        if substitute and any(other is job for other in self._force):
            self._force.append(substitute)
        return substitute

    def _free_name(self, name: str) -> str:
        taken = {item.name for item in self.placed}
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        return next(own for own in itertools.chain([name], numbered) if own not in taken)

    def _node(self, stage: Stage, name: str, inputs: Mapping[str, Node]) -> Node:
        node: Node
        forced = any(_stands_for(other, stage) for other in self._force)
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


def _stands_for(stage: Stage, other: Stage) -> bool:
    """Equal stages are one node, but a stage that a catalog has named is only itself."""
    return stage is other or (stage._origin is None and stage == other)
