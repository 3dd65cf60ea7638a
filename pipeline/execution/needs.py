"""What of the cache a plan rests on: the results that it has, and all that would spare it work."""

from __future__ import annotations

from collections.abc import Iterable

from pipeline.cache import contents
from pipeline.cache.cache import marker_name
from pipeline.cache.collect import Needs
from pipeline.execution import unkeyed
from pipeline.execution.graph import Placed
from pipeline.execution.history import failure_name
from pipeline.execution.jobs import checkpoint_folder, earlier_name, earlier_results
from pipeline.execution.node import DataNode, JobNode
from pipeline.execution.plan import Plan
from pipeline.zarr.chunking import partitions


def needs_of(plans: Iterable[Plan]) -> Needs:
    needs = Needs()
    for plan in plans:
        needs.records |= {unkeyed.record_name(watch.node) for watch in plan.watches}
        needs.jobs |= _names(plan.graph.jobs)
        needs.untrained |= _names(job for job in plan.graph.jobs if not job.manifest)
        for node in plan.nodes:
            needs.families.add(node.family)
            needs.records.add(failure_name(node.key))
            if isinstance(node, DataNode):
                needs.records.add(node.notes_name)
            if not node.settled:
                needs.keys.add(node.key)
                continue
            needs.folders.add(node.folder)
            if isinstance(node, JobNode):
                needs.folders.add(checkpoint_folder(node))
                needs.records.add(earlier_name(node))
                if not node.manifest:
                    needs.folders |= {path.rpartition("/")[0] for path in earlier_results(node)[0]}
            elif isinstance(node, DataNode):
                needs.records |= {plan.resolver.fit_name(node), plan.resolver.template_name(node)}
                if node in plan.stored and not node.manifest:
                    needs.folders |= _donors(node, plan)
    return needs


def _names(jobs: Iterable[Placed]) -> set[tuple[str, str]]:
    """The catalog and the name of each."""
    origins = (job.stage._origin for job in jobs)
    return {(origin.settings.name, origin.name) for origin in origins if origin}


def _donors(node: DataNode, plan: Plan) -> set[str]:
    """The stores whose partitions a stage that has yet to run would reuse."""
    marked = node.cache.marked(node.family)
    if schema := plan.resolver.schema(node):
        parts = partitions(node.index.size, schema.partition_rows)
        marked &= {node.fingerprint(rows) for rows in parts}
    markers = contents.in_parallel(node.cache, node.cache.get, (marker_name(node.family, name) for name in marked))
    return {marker["store"] for marker in markers if marker}
