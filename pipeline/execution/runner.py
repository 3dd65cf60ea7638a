"""Running a plan: stage after stage, each one's partitions in parallel. A failure stops only what depends on it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import xarray as xr

from pipeline.arrays.schema import Schema
from pipeline.cache import leases
from pipeline.cache.cache import Record
from pipeline.cache.verify import first_lost
from pipeline.errors import PipelineError, StorageError
from pipeline.events import Listener, StageFinished, StageStarted
from pipeline.execution import history, reasons
from pipeline.execution.fitting import run_fit
from pipeline.execution.graph import is_blocked
from pipeline.execution.jobs import check_job, run_job
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.execution.plan import Plan
from pipeline.execution.readers import Computation
from pipeline.execution.resolver import Resolver, chain_nodes, probe_rows
from pipeline.execution.result import Result
from pipeline.execution.schedulers import Executor
from pipeline.execution.side_by_side import SideBySide
from pipeline.execution.writing import write_store
from pipeline.graph.job import JobContext, Outcome
from pipeline.ranks.launch import DEBUGGING
from pipeline.storage import urls
from pipeline.zarr.marks import damaged

_MOST_LISTED_PARTITIONS = 1000


class Runner:
    """Runs a plan, and those that follow it. `results` holds what became of each stage, also after an error."""

    def __init__(self, plan: Plan, executor: Executor, emit: Listener, jobs: int = 1) -> None:
        self.plan = plan
        """The latest."""
        self._emit = emit
        self._side_by_side = SideBySide(jobs, executor) if jobs > 1 else None
        self._executor = self._side_by_side or executor
        self._failed: set[str] = set()
        """The keys of the stages that have failed, and the names of those that could not be planned."""
        self._checked: set[Node] = set()
        self.instead: dict[Node, Callable[[JobContext], Outcome]] = {}
        """What is run in place of some jobs."""
        self.results: dict[str, Result] = {}
        self.errors: list[PipelineError] = []

    def run(self) -> None:
        """Raises the first error, once nothing else can be done."""
        planned = self.plan.expected
        self._run_plan()
        while self.plan.deferred or self._failed:
            before = len(self.results)
            try:
                self.plan = self.plan.following(self._failed)
            except PipelineError as error:
                self._refuse(error)
                continue
            self._run_plan()
            if len(self.results) == before:
                break
        if self.errors:
            for name, expected in (planned | self.plan.expected).items():
                self.results.setdefault(name, replace(expected, status="skipped", reason=None, partitions=None))
            raise self.errors[0]

    def run_only(self, nodes: Collection[Node]) -> None:
        """Some of the plan's targets, and what they need."""
        others = set(self.plan.targets) - set(nodes)
        self.plan = replace(self.plan, nodes=[node for node in self.plan.nodes if node not in others], deferred=[])
        self._run_plan()
        if self.errors:
            raise self.errors[0]

    @property
    def _resolver(self) -> Resolver:
        return self.plan.resolver

    def _run_plan(self) -> None:
        plan = self.plan
        has_work = plan.graph.forced or any(result.reason for result in plan.results.values())
        if not has_work:  # then it needs no lease, and a cache that may only be read will do
            for watch in plan.watches:
                with contextlib.suppress(StorageError):
                    watch.begin()
            self._run_nodes()
            return
        plan.cache.claim()
        plan.graph.sources.save()
        names, families = {node.key: node.name for node in plan.nodes}, [node.family for node in plan.nodes]
        with leases.holding(plan.cache, {"keys": list(names), "names": names, "families": families}):
            leases.wait_for_collection(plan.cache)
            for node in plan.nodes:
                if plan.results[node].status == "cached" and not plan.cache.manifest(node.folder):
                    raise StorageError(f"'{node.name}' left the cache while the run was planned", hint="run again")
            for node in plan.graph.forced:
                plan.cache.start_generation(node.force_scope, node.generation, node.source_names)
            for watch in plan.watches:
                watch.begin()
            self._run_nodes()
            for watch in plan.watches:
                with contextlib.suppress(StorageError):  # the results stand without it
                    watch.end()

    def _run_nodes(self) -> None:
        if self._side_by_side:
            self._side_by_side.run(self.plan.nodes, self._attempt)
            return
        for node in self.plan.nodes:
            self._attempt(node)

    def _attempt(self, node: Node) -> None:
        plan, earlier = self.plan, self.results.get(node.name)
        # An earlier plan may have left it fused, where this one needs it stored or fitted.
        if earlier and (earlier.status != "fused" or not plan.results[node].reason):
            return
        if is_blocked(node, self._failed):
            return
        try:
            with node.blame():
                result = self._finish(node)
                # A cache that may only be read still serves what it has.
                with contextlib.nullcontext() if result.reason else contextlib.suppress(StorageError):
                    reasons.remember(node)
        except PipelineError as error:
            self._fail(node, error)
        else:
            self._report(result)

    def _fail(self, node: Node, error: PipelineError) -> None:
        plan = self.plan
        culprit = next((other for other in plan.nodes if other.name == error.stage), node)
        self._mark_failed(culprit, error)
        # A fused input that failed holds this stage back like any other. A damaged store does not.
        if not error.ends_run and not is_blocked(node, self._failed):
            self._mark_failed(node, error)
        self.errors.append(error)
        cache_is_down = isinstance(error, StorageError) and urls.redact(plan.cache.url) in error.message
        # A result that is damaged still counts as one, so what needs it would not be held back.
        if error.ends_run or cache_is_down or node.manifest or DEBUGGING.get():
            raise error
        with contextlib.suppress(StorageError):
            history.record_failure(node if node.key in self._failed else culprit, error)

    def _mark_failed(self, node: Node, error: PipelineError) -> None:
        self._failed.add(node.key)
        self._report(Result(node.name, "failed", node.key, details={"error": str(error)}))

    def _refuse(self, error: PipelineError) -> None:
        """A stage that could only be planned now has a mistake. Like any failure, it stops only its dependents."""
        name = error.stage
        if name in self._failed or not any(item.name == name for item in self.plan.deferred):
            raise error
        assert name is not None
        self._failed.add(name)
        self._report(Result(name, "failed", "", details={"error": str(error)}))
        self.errors.append(error)

    def _report(self, result: Result) -> None:
        self.results[result.name] = result
        self._emit(StageFinished(result.name, result))

    def _finish(self, node: Node) -> Result:
        expected, is_stored = self.plan.results[node], node in self.plan.stored
        if is_stored:
            node.look_again()
        if node.manifest:
            _check_whole(node, node.manifest)
            return Result.of(node, "cached", self._resolver)
        if not is_stored and expected.reason is None:
            return expected
        self._emit(StageStarted(node.name, expected.reason or ""))
        started, counts = time.perf_counter(), None
        foreseen = {name: value for name, value in expected.details.items() if name != "estimated_bytes"}
        if isinstance(node, JobNode):
            self._run_job(node)
            foreseen.pop("advice", None)  # it told how to spare the work that is now done
        elif isinstance(node, DataNode):
            self._prepare(node)
            counts = write_store(node, self._resolver, self._executor, self._emit, started) if is_stored else None
        if is_stored:
            self._resolver.refresh()
        facts = {"reason": expected.reason, "partitions": counts, "seconds": time.perf_counter() - started}
        result = Result.of(node, "ran" if is_stored else "fused", self._resolver, **facts)
        return replace(result, details={**foreseen, **result.details})

    def _prepare(self, node: DataNode) -> None:
        """Make a node readable: fit it and learn its template, and likewise what is fused into it."""
        if self._resolver.is_final(node):
            return
        self._prepare_fit(node)
        for source in node.data_inputs.values():
            self._prepare(source)
        if not self._resolver.is_final(node):
            task, name = _Probe(self._resolver.computation(node)), self._resolver.template_name(node)
            with node.blame():
                self._executor.map(task, [probe_rows(node)], lambda _, found: node.cache.create(name, found))
            self._resolver.refresh()

    def _prepare_fit(self, node: DataNode) -> None:
        if node.fit_rows is not None and self._resolver.needs_fit(node):
            self._prepare(node.data_inputs[node.fit_rows[0]])
            with node.blame():
                run_fit(node, self._resolver, self._executor, self._emit)

    def _run_job(self, node: JobNode) -> None:
        for source in node.data_inputs.values():
            self._prepare(source)
            for link in chain_nodes(source):
                self._prepare_fit(link)
        check_job(node, self._resolver)
        self._check_later_jobs(node)
        run = partial(self._side_by_side.run_job, node) if self._side_by_side else node.stage.run
        run_job(node, self._resolver, self.instead.get(node, lambda context: run(context, self._emit)))

    def _check_later_jobs(self, node: JobNode) -> None:
        """Data whose variables the plan could not foresee is known now. A mistake ends the run, as in planning."""
        self._checked.add(node)
        for later in self.plan.nodes:
            if not isinstance(later, JobNode) or later.manifest or later in self._checked or later.key in self._failed:
                continue
            try:
                if check_job(later, self._resolver):
                    self._checked.add(later)
            except PipelineError as error:
                error.ends_run = True
                raise


def _check_whole(node: Node, manifest: Record) -> None:
    """Refuse a store that has lost an object. A huge one is not listed at every run: its readers will find the hole."""
    is_small_store = isinstance(node, DataNode) and manifest["partitions"] <= _MOST_LISTED_PARTITIONS
    if is_small_store and (lost := first_lost(node.cache, node.folder, manifest)):
        raise damaged(f"{node.cache.url}/{lost.name}", f"it {lost.problem}")


@dataclass(frozen=True)
class _Probe:
    computation: Computation

    def __call__(self, rows: range) -> xr.Dataset:
        return Schema.like(self.computation.compute(rows), self.computation.index).template
