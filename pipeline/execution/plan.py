"""Planning: which stages will run, and why. A dry run and a real one read the same plan."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pipeline.cache.cache import Cache
from pipeline.errors import ConfigError, StorageError
from pipeline.execution import storing, unkeyed
from pipeline.execution.estimates import Estimates
from pipeline.execution.graph import Deferred, Graph, Placed, is_blocked
from pipeline.execution.jobs import check_job
from pipeline.execution.node import Node, blaming
from pipeline.execution.resolver import Resolver
from pipeline.execution.result import Result
from pipeline.graph.job import Job
from pipeline.graph.stage import Stage, name_of
from pipeline.storage import urls


@dataclass(frozen=True)
class Plan:
    """The stages that a run touches, each after its inputs."""

    graph: Graph
    resolver: Resolver
    nodes: list[Node]
    deferred: list[Deferred]
    targets: list[Node]
    stored: Mapping[Node, str | None]
    """The nodes that have or will get a result, with the cause if that is a surprise. The others are fused."""
    results: Mapping[Node, Result]
    """What is expected of each."""
    watches: Sequence[unkeyed.Watch]
    is_complete: bool
    is_for_a_loader: bool

    @property
    def cache(self) -> Cache:
        return self.graph.cache

    @property
    def expected(self) -> dict[str, Result]:
        """The results by name, with the deferred stages last."""
        deferred = [Result(item.name, "run", "", reason=item.reason) for item in self.deferred if item.stage._origin]
        return {result.name: result for result in (*self.results.values(), *deferred)}

    def following(self, failed: Collection[str]) -> Plan:
        """The plan for what is left after this one has run, and the stages of these keys have failed."""
        self.graph.forget_waiting(failed)
        return _plan(self.graph, self.is_complete, self.is_for_a_loader)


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
    plan = _plan(Graph(list(targets), cache, force, failed), complete, for_a_loader)
    if missed := [stage for stage in force if not plan.graph.has(stage)]:
        raise ConfigError(
            f"'{name_of(missed[0])}' is forced, but the stages asked for do not depend on it",
            hint="name it as a stage to run too",
        )
    return plan


def _plan(graph: Graph, complete: bool, for_a_loader: bool) -> Plan:
    targets = [node for node in dict.fromkeys(map(graph.add, graph.targets)) if isinstance(node, Node)]
    with contextlib.suppress(StorageError):  # a read-only cache serves all the same; a run that has work tries again
        graph.sources.save()
    _check_destinations(graph.jobs)
    resolver = Resolver()
    for item in graph.deferred:
        if isinstance(item.stage, Job) and not is_blocked(item, graph.failed):
            check_job(item, resolver)
    stored = storing.choose_stored(graph, targets, for_a_loader)
    needed = _needed(graph, [*targets, *(stored if complete else ())])
    # A store that is gone is not rebuilt for the sake of results that are still there.
    nodes = [node for node in graph.nodes if node in needed or node.manifest or node not in stored]
    estimates = Estimates(graph, resolver, targets, needed, stored)
    results = {node: estimates.of(node) for node in nodes}
    watches = unkeyed.watch(graph.nodes, resolver)
    return Plan(graph, resolver, nodes, list(graph.deferred), targets, stored, results, watches, complete, for_a_loader)


def _needed(graph: Graph, wanted: Iterable[Node]) -> set[Node]:
    """The nodes that are wanted, forced or awaited by a deferred stage, and the inputs of any that has no result."""
    awaited = (source for item in graph.deferred for source in item.inputs.values() if isinstance(source, Node))
    needed = {*wanted, *graph.forced, *awaited}
    for node in reversed(graph.nodes):
        if node in needed and not node.manifest:
            needed.update(node.inputs.values())
    return needed


def _check_destinations(jobs: Sequence[Placed]) -> None:
    """Refuse two jobs that write to one place, as the variants of a sweep would."""
    writers: dict[str, str] = {}
    for job in jobs:
        assert isinstance(job.stage, Job)
        url = job.stage.destination
        if url and (other := writers.setdefault(urls.identity(url), job.name)) != job.name:
            hint = 'give each a place of its own; of a sweep, take one variant: input: "ahead[seed=0]"'
            with blaming(job.stage, job.name):
                raise ConfigError(f"'{other}' writes to {urls.redact(url)} too", hint=hint)
