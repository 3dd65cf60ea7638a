"""What the cache knows of each stage. Only records and small files are read, never an array."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from pipeline.arrays import moments
from pipeline.arrays.schema import Index, Schema
from pipeline.cache import leases
from pipeline.cache.cache import Record
from pipeline.execution import history
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.execution.past import Past, result_id
from pipeline.execution.plan import Plan
from pipeline.execution.result import Result
from pipeline.graph.description import short_name
from pipeline.zarr.group import ZarrGroup


@dataclass(frozen=True)
class Variant:
    """One stage of the plan."""

    node: Node
    result: Result
    label: str
    """The values that a sweep gave it; empty without one."""
    state: str
    """`done`, `fused`, `running`, `failed` or `not run`."""
    seconds: float | None
    """What its result took; for a fused stage, its fit."""

    @property
    def manifest(self) -> Record:
        return self.node.manifest or {}

    def read(self, name: str) -> bytes | None:
        """One of a finished job's files, if it left one. `ValueError` if that is no longer what it left."""
        if name not in self.manifest.get("files", {}):
            return None
        data = self.result.storage.read_if_present(f"{self.result.url}/{name}")
        if data is None or hashlib.sha256(data).hexdigest() != self.manifest["files"][name][1]:
            raise ValueError("it is gone or damaged; `pipeline verify --repair` lets the next run make it again")
        return data

    def read_unfinished(self, name: str) -> bytes | None:
        """The longest file of this name that a running or interrupted attempt has written."""
        node = self.node
        if not node.settled:
            return None
        storage = node.cache.storage
        files = [entry for entry in storage.walk(f"{node.cache.url}/{node.folder}") if entry.url.endswith(f"/{name}")]
        return storage.read_if_present(max(files, key=lambda entry: entry.size).url) if files else None


@dataclass(frozen=True)
class CatalogEntry:
    """One entry of the catalog: a stage, or all that a sweep made of it."""

    name: str
    anchor: str
    variants: list[Variant]

    @property
    def is_job(self) -> bool:
        return isinstance(self.variants[0].node, JobNode)

    @cached_property
    def use(self) -> str:
        return ", ".join(dict.fromkeys(short_name(variant.node.stage) for variant in self.variants))

    @property
    def state(self) -> str:
        states = [variant.state for variant in self.variants]
        if len(set(states)) == 1:
            return states[0]
        return f"{states.count('done') + states.count('fused')} of {len(states)} done"

    @property
    def style(self) -> str:
        return {"done": "done", "fused": "fused"}.get(self.state, "waiting")

    @property
    def size(self) -> float | None:
        return _total({variant.result.key: variant.result.stored_bytes for variant in self.variants})

    @property
    def seconds(self) -> float | None:
        return _total({variant.result.key: variant.seconds for variant in self.variants})


def _total(by_key: Mapping[str, float | None]) -> float | None:
    """Variants that share a key share their result, which counts once."""
    known = [value for value in by_key.values() if value is not None]
    return sum(known) if known else None


def entries(plan: Plan) -> list[CatalogEntry]:
    """The catalog's entries, in the plan's order."""
    by_name: dict[str, CatalogEntry] = {}
    running = leases.running(plan.cache)
    for node, result in plan.results.items():
        swept = re.search(r"\[(.*)\]", node.name, re.DOTALL)
        name = node.name.replace(swept[0], "") if swept else node.name
        state = "done" if node.manifest else "not run" if result.reason else "fused"
        if state == "not run" and node.key in running and _has_begun(node):
            state = "running"
        elif state == "not run" and (failure := plan.cache.get(history.failure_name(node.key))):
            state, result = "failed", replace(result, reason=failure["error"])
        entry = by_name.setdefault(name, CatalogEntry(name, f"stage-{len(by_name) + 1}", []))
        entry.variants.append(Variant(node, result, swept[1] if swept else "", state, _seconds(node, plan)))
    return list(by_name.values())


def _has_begun(node: Node) -> bool:
    return node.settled and any(True for _ in node.cache.storage.scan(f"{node.cache.url}/{node.folder}"))


def _seconds(node: Node, plan: Plan) -> float | None:
    record = node.manifest
    if not record and isinstance(node, DataNode) and plan.resolver.state(node) is not None:
        record = node.cache.get(plan.resolver.fit_name(node))
    return (record or {}).get("seconds")


def file_sizes(manifest: Record) -> dict[str, int]:
    """A job's files. A folder counts as one, since a store of predictions may hold millions."""
    sizes = Counter[str]()
    for path, (size, _) in manifest.get("files", {}).items():
        sizes["".join(path.partition("/")[:2])] += size
    return dict(sizes)


def describe_data(node: Node, plan: Plan) -> Record:
    """A data stage's shape, and its statistics if it is stored. Empty for a job, or while the shape is unknown."""
    if not isinstance(node, DataNode) or not (schema := plan.resolver.schema(node)):
        return {}
    return _describe_schema(schema, (node.manifest or {}).get("moments", {}))


def _describe_schema(schema: Schema, summaries: Mapping[str, moments.Moments]) -> Record:
    index = schema.index
    variables = {}
    sizes = {str(dim): length for dim, length in {**schema.template.sizes, index.axis: index.size}.items()}
    for name, array in schema.template.data_vars.items():
        shape = [sizes[str(dim)] for dim in array.dims]
        entry = {"dims": list(array.dims), "shape": shape, "dtype": str(array.dtype)}
        entry["units"] = str(array.attrs.get("units", ""))
        if name in summaries:
            entry |= _statistics(summaries[str(name)], math.prod(shape))
        variables[str(name)] = entry
    labels = index.coords[index.axis].values[[0, -1]] if index.axis in index.coords else np.array([0, index.size - 1])
    span = np.datetime_as_string(labels, "s") if labels.dtype.kind == "M" else labels
    return {
        "sizes": sizes,
        "sample_axis": {"name": index.axis, "first": str(span[0]), "last": str(span[1])},
        "splits": {name: int(index.in_split(name).sum()) for name in index.splits},
        "variables": variables,
    }


def _statistics(by_level: moments.Moments, values: int) -> Record:
    total = reduce(moments.merge, by_level.reshape(5, -1).T)
    figures = {"mean": total[1], "std": moments.deviation(total), "min": total[3], "max": total[4]}
    return {**{k: float(v) if total[0] else None for k, v in figures.items()}, "missing": values - int(total[0])}


def describe_stage(node: Node, plan: Plan) -> Record:
    """All that is known of one stage, with the stages that it was made from."""
    manifest = node.manifest or {}
    report = {"name": node.name, **plan.results[node].to_json()}
    report |= {name: manifest[name] for name in ("created", "versions", "format") if name in manifest}
    report |= describe_data(node, plan)
    if "files" in manifest:
        report["files"] = file_sizes(manifest)
    if manifest:
        report["id"] = result_id(node.folder)
    report["lineage"] = history.lineage(node)
    return report


def describe_past(past: Past) -> Record:
    """As `describe_stage`, from the result's own records."""
    manifest = past.manifest
    report = {"name": past.name, **past.result.to_json(), "id": past.id, "tags": list(past.tags)}
    report |= {name: manifest[name] for name in ("created", "versions", "format")}
    if "files" in manifest:
        report["files"] = file_sizes(manifest)
    else:
        data = past.result.open()
        axis = ZarrGroup(past.cache.storage, past.result.url).sample_axis or ""
        report |= _describe_schema(Schema.like(data, Index.of(data, axis)), manifest["moments"])
    return {**report, "lineage": past.lineage}
