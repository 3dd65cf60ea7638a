"""What a result records of how it was made, so that it can be found and compared after its catalog has changed."""

from __future__ import annotations

from pipeline.cache.cache import Cache, Record, timestamp
from pipeline.errors import PipelineError
from pipeline.execution.node import DataNode, Node
from pipeline.graph.description import short_name
from pipeline.graph.recipe import users_code, written_fields
from pipeline.graph.walk import inputs_first

_RECORDED_DEPTH = 32


def provenance(node: Node) -> Record:
    """For a manifest: the stage's key and names, and all that it was made from, each after its inputs.

    Far back in a long chain, a stored stage is marked `continued`: its own manifest tells what came before it.
    """

    def is_continued(link: Node) -> bool:
        # A store may be deleted, and must not take along the record of a model that a tag is to keep.
        hides_a_job = isinstance(link, DataNode) and link.awaited_jobs
        return node.depth - link.depth >= _RECORDED_DEPTH and bool(link.inputs and link.manifest and not hides_a_job)

    links = list(inputs_first(node, lambda link: () if is_continued(link) else link.inputs.values()))
    catalog = next((link.stage._origin.settings.name for link in links if link.stage._origin), "")
    described = [{**_describe(link), **({"continued": True} if is_continued(link) else {})} for link in links]
    return {"key": node.key, "name": node.name, "catalog": catalog, "lineage": described}


def lineage(node: Node) -> list[Record]:
    return [_describe(link) for link in inputs_first(node, lambda link: link.inputs.values())]


def record_failure(node: Node, error: PipelineError) -> None:
    node.cache.put(failure_name(node.key), {**provenance(node), "error": str(error), "created": timestamp()})


def failure_name(key: str) -> str:
    return f"failures/{key}.json"


def failed_keys(cache: Cache) -> set[str]:
    """The keys of the stages that have failed at some time. One that has a result has since succeeded."""
    return {name.removeprefix("failures/").removesuffix(".json") for name in cache.names("failures")}


def _describe(node: Node) -> Record:
    link = {
        "name": node.name,
        "use": short_name(node.stage),
        "key": node.key,
        "inputs": {field: source.name for field, source in node.inputs.items()},
        "fields": written_fields(node.recipe),
        "code": node.recipe["code"],
    }
    if own_code := users_code(node.recipe):
        link["users_code"] = own_code
    if node.manifest:
        link["folder"] = node.folder
    if isinstance(node, DataNode) and (sources := node.stage.source_versions(node.context)):
        link |= {"source_files": len(sources), "rows": node.index.size}
    return link
