"""What a result records of how it was made, so that it can be found and compared after its catalog has changed."""

from __future__ import annotations

import datetime
from collections.abc import Iterator

from pipeline.cache.cache import Cache, Record
from pipeline.errors import PipelineError
from pipeline.execution import reasons
from pipeline.execution.node import DataNode, Node
from pipeline.graph.description import short_name


def provenance(node: Node) -> Record:
    """For a manifest: the catalog's name, and the stage with all that it was made from, each after its inputs."""
    origins = (link.stage._origin for link in _ancestry(node, set()))
    catalog = next((origin.settings.name for origin in origins if origin), "")
    return {"catalog": catalog, "lineage": lineage(node)}


def lineage(node: Node) -> list[Record]:
    return [_describe(link) for link in _ancestry(node, set())]


def record_failure(node: Node, error: PipelineError) -> None:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    record = {"key": node.key, "name": node.name, "error": str(error), "created": now, **provenance(node)}
    node.cache.put(failure_name(node.key), record)


def failure_name(key: str) -> str:
    return f"failures/{key}.json"


def failed_keys(cache: Cache) -> set[str]:
    """Of the stages that have failed at some time. One that has a result has since succeeded."""
    return {name.removeprefix("failures/").removesuffix(".json") for name in cache.names("failures")}


def _ancestry(node: Node, seen: set[Node]) -> Iterator[Node]:
    seen.add(node)
    for source in node.inputs.values():
        if source not in seen:
            yield from _ancestry(source, seen)
    yield node


def _describe(node: Node) -> Record:
    link = {
        "name": node.name,
        "use": short_name(node.stage),
        "key": node.key,
        "inputs": {field: source.name for field, source in node.inputs.items()},
        "fields": reasons.plain(node.recipe["fields"]),
        "code": node.recipe["code"],
    }
    if own_code := reasons.users_code(node.recipe):
        link["users_code"] = own_code
    if node.manifest:
        link["folder"] = node.folder
    if isinstance(node, DataNode) and (sources := node.stage.source_versions(node.context)):
        link |= {"source_files": len(sources), "rows": node.index.size}
    return link
