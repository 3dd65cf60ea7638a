"""What a plan says of each node: its status and the reason, how much work it is, and how to spare some."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.arrays.schema import as_ranges
from pipeline.cache.cache import Record
from pipeline.execution import reasons, storing
from pipeline.execution.graph import Graph
from pipeline.execution.jobs import check_job
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.execution.resolver import Resolver
from pipeline.execution.result import Result, Status
from pipeline.graph.chain import Chain
from pipeline.graph.job import StoredData
from pipeline.units import format_bytes
from pipeline.zarr.cases import check_cases
from pipeline.zarr.chunking import Chunking, partitions

_WORTH_SPARING_BYTES = 10**9
_LONG_FIT_BYTES = 10**11


@dataclass(frozen=True)
class Estimates:
    graph: Graph
    resolver: Resolver
    targets: Collection[Node]
    needed: Collection[Node]
    stored: Mapping[Node, str | None]

    def of(self, node: Node) -> Result:
        """The result that is expected. It raises for a mistake that the schemas of the node's data reveal."""
        if node.manifest:
            return Result.of(node, "cached", self.resolver)
        if node not in self.needed:
            return Result.of(node, "fused", self.resolver)
        if isinstance(node, JobNode):
            check_job(node, self.resolver)
            return self._with_reason(node, "run", details={**reasons.advise(node), **self._job_reading(node)})
        assert isinstance(node, DataNode)
        self.resolver.schema(node)
        details = {**self._fit_reading(node), **reasons.advise(node)}
        if node in self.stored:
            return self._of_store(node, details)
        if self.resolver.needs_fit(node) or (node in self.targets and not self.resolver.is_final(node)):
            return self._with_reason(node, "fused", details=details)
        return Result.of(node, "fused", self.resolver, details=details)

    def _with_reason(self, node: Node, status: Status, **facts: Any) -> Result:
        return Result.of(node, status, self.resolver, reason=reasons.explain(node, self.graph.forced), **facts)

    def _of_store(self, node: DataNode, details: Record) -> Result:
        details |= reasons.changed_sources(node)
        if cause := self.stored[node]:
            details["stored_because"] = cause
        counts, reused_rows = self._partitions(node)
        # A stage whose template is not known yet is taken to have rows as large as its input's.
        if (known := self.resolver.nearest_known(node)) and (schema := self.resolver.schema(known)):
            size, copied = node.index.size * schema.row_bytes, reused_rows * schema.row_bytes
            details["estimated_bytes"] = {"compute": size - copied, "copy": copied}
            if size >= _WORTH_SPARING_BYTES and storing.could_go_unstored(node, self.graph, self.stored):
                advice = "with `cache: false` it is applied as the loader reads, which spares a store of"
                details.setdefault("advice", f"{advice} {format_bytes(size)}")
        return self._with_reason(node, "run", partitions=counts, details=details)

    def _partitions(self, node: DataNode) -> tuple[dict[str, int] | None, int]:
        """How many will be `computed` and `reused`, if the schema is known; and the rows of those that are reused."""
        if not (schema := self.resolver.schema(node)):
            return None, 0
        with node.blame():
            check_cases(node.cache.url, [*schema.template.variables, *node.index.coords])
            parts = partitions(node.index.size, Chunking.of(schema).partition_rows)
            marked = node.cache.marked(node.family) if node.settled else set()
            reused = [rows for rows in parts if marked and node.fingerprint(rows) in marked]
        return {"computed": len(parts) - len(reused), "reused": len(reused)}, sum(map(len, reused))

    def _fit_reading(self, node: DataNode) -> Record:
        """What a fit will read of data in place, where no stored moments can stand in for the rows."""
        if node.fit_rows is None or not self.resolver.needs_fit(node):
            return {}
        field, rows = node.fit_rows
        source = node.data_inputs[field]
        if not source.rows_in_place or not (schema := self.resolver.schema(source)):
            return {}
        with node.blame():
            if not node.stage.bound(node.context).fit_reads_rows(schema.empty()):
                return {}
        size = sum(map(len, as_ranges(rows))) * schema.row_bytes
        if node.stage.cheaper_fit and size >= _LONG_FIT_BYTES:
            return {"fit_bytes": size, "advice": node.stage.cheaper_fit}
        return {"fit_bytes": size}

    def _job_reading(self, node: JobNode) -> Mapping[str, Any]:
        """What a job will read of data in place."""
        if not node.stage.reads_in_place:
            return {}
        data = {}
        for name, source in node.data_inputs.items():
            if source.depth > storing.MOST_FUSED:  # it is read from a store that may not be there yet
                continue
            # An input whose template is yet to be learnt is taken to be read as its own input would be.
            known = self.resolver.nearest_known(source) if source.rows_in_place else None
            if known and known.rows_in_place:
                unstored = self.resolver.unstored(known)
                data[name] = StoredData("", unstored.rows.schema, Chain([], []), unstored)
        with node.blame():
            return node.stage.reading(data, node.cache.storage) if data else {}
