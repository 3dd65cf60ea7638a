"""Running a plan: stage after stage, each one's partitions in parallel."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import xarray as xr

from pipeline.arrays.schema import Schema
from pipeline.cache import leases
from pipeline.cache.cache import Record
from pipeline.cache.verify import first_lost
from pipeline.errors import PipelineError, StorageError
from pipeline.events import Listener, StageFinished, StageStarted
from pipeline.execution import reasons
from pipeline.execution.fitting import run_fit
from pipeline.execution.jobs import run_job
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.execution.plan import Plan, check_job
from pipeline.execution.readers import Computation
from pipeline.execution.resolver import chain_nodes, probe_rows
from pipeline.execution.result import Result
from pipeline.execution.schedulers import Executor
from pipeline.execution.writing import write_store
from pipeline.zarr.marks import damaged

_MOST_LISTED_PARTITIONS = 1000


class Runner:
    """Runs one plan. `results` holds what has finished or failed, also after an error."""

    def __init__(self, plan: Plan, executor: Executor, emit: Listener) -> None:
        self._plan, self._executor, self._emit = plan, executor, emit
        self._resolver = plan.resolver
        self.results: dict[str, Result] = {}

    def run(self) -> None:
        plan = self._plan
        if not plan.forced and not any(result.reason for result in plan.results.values()):
            self._run_nodes()
            return
        plan.cache.claim()
        keys, families = [node.key for node in plan.nodes], [node.family for node in plan.nodes]
        with leases.holding(plan.cache, {"keys": keys, "families": families}):
            leases.wait_for_collection(plan.cache)
            for node in plan.nodes:
                if plan.results[node].status == "cached" and not plan.cache.manifest(node.folder):
                    raise StorageError(f"'{node.name}' left the cache while the run was planned", hint="run again")
            for node in plan.forced:
                plan.cache.start_generation(node.force_scope, node.generation, node.source_names)
            self._run_nodes()

    def _run_nodes(self) -> None:
        plan = self._plan
        for node in plan.nodes:
            try:
                with node.blame():
                    result = self._finish(node)
                    reasons.remember(node)
            except PipelineError as error:
                culprit = next((other for other in plan.nodes if other.name == error.stage), node)
                for failed in dict.fromkeys([culprit, node]):
                    self._report(Result(failed.name, "failed", failed.key, details={"error": str(error)}))
                raise
            self._report(result)

    def _report(self, result: Result) -> None:
        self.results[result.name] = result
        self._emit(StageFinished(result.name, result))

    def _finish(self, node: Node) -> Result:
        expected, started = self._plan.results[node], time.perf_counter()
        if node in self._plan.stored:
            node.look_again()
        if node.manifest:
            _check_whole(node, node.manifest)
            return Result.of(node, "cached", self._resolver)
        if node not in self._plan.stored:
            assert isinstance(node, DataNode)
            if expected.reason is None:
                return expected
            self._emit(StageStarted(node.name, expected.reason))
            self._prepare(node)
            fitted = Result.of(node, "fused", self._resolver, reason=expected.reason, details=expected.details)
            return replace(fitted, seconds=time.perf_counter() - started)
        self._emit(StageStarted(node.name, expected.reason or ""))
        counts = None
        if isinstance(node, DataNode):
            self._prepare(node)
            counts = write_store(node, self._resolver, self._executor, self._emit, started)
        elif isinstance(node, JobNode):
            self._run_job(node)
        self._resolver.refresh()
        seconds = time.perf_counter() - started
        result = Result.of(node, "ran", self._resolver, reason=expected.reason, partitions=counts, seconds=seconds)
        foreseen = {name: value for name, value in expected.details.items() if name != "estimated_bytes"}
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
            for link in chain_nodes(source):
                self._prepare_fit(link)
        check_job(node, self._resolver)
        run_job(node, self._resolver, self._emit)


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
