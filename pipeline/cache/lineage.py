"""What a result was made from. In a long chain each manifest tells only a stretch, or they would grow without end."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.cache.cache import Cache, Record
from pipeline.graph.walk import inputs_first


def whole_lineage(cache: Cache, manifest: Record) -> list[Record]:
    """The result and the stages before it, each after its inputs, as far as the cache still has their manifests."""

    def continuations(later: Record) -> Iterator[Record]:
        folders = (link["folder"] for link in later.get("lineage", ()) if link.get("continued"))
        return filter(None, map(cache.manifest, folders))

    manifests = inputs_first(manifest, continuations, key=lambda record: record.get("key"))
    links = (link for record in manifests for link in record.get("lineage", ()))
    return list({(link["name"], link["key"]): link for link in links}.values())
