"""Running one job in a folder of its own, and committing what it leaves there."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.arrays import serial
from pipeline.cache.cache import unique_name
from pipeline.execution import storing
from pipeline.execution.history import provenance
from pipeline.execution.node import DataNode, JobNode
from pipeline.execution.resolver import Resolver, chain_nodes
from pipeline.graph.chain import Chain
from pipeline.graph.job import JobContext, Outcome, StoredData
from pipeline.graph.transform import Transform
from pipeline.graph.walk import inputs_first
from pipeline.ranks.placement import STORAGE_WAIT
from pipeline.storage.access import Entry, Storage

_READ_BYTES = 1 << 25
_READERS = 8
_EARLIER_RESULTS = 3


def run_job(node: JobNode, resolver: Resolver, run: Callable[[JobContext], Outcome]) -> None:
    """Its inputs must be stored or ready to be read, and the transforms before them fitted."""
    data = {
        name: data_of(source, resolver, storing.goes_unstored(source, node.stage))
        for name, source in node.data_inputs.items()
    }
    cache, attempt = node.cache, unique_name()
    folder = f"{cache.url}/{node.folder}/{attempt}"
    folders = {name: job.url or "" for name, job in node.job_inputs.items()}
    series = checkpoint_folder(node)
    context = JobContext(
        node.name, node.recipe, cache.storage, data, folders, folder, f"{cache.url}/{series}", cache.url
    )
    earlier, generation = earlier_results(node)
    keys = {name: source.key for name, source in node.inputs.items()}
    context = replace(context, keys=keys, earlier=[f"{cache.url}/{path}" for path in earlier], generation=generation)
    started = time.perf_counter()
    node.stage.before_run(context)
    token = STORAGE_WAIT.set(cache.storage.outages.longest_wait)
    try:
        outcome = run(context)
    finally:
        STORAGE_WAIT.reset(token)
    entries = cache.storage.walk(folder)
    with ThreadPoolExecutor(_READERS) as pool:  # predictions may be thousands of objects
        digests = pool.map(partial(file_digest, cache.storage), entries)
    files: dict[str, list[Any]] = {
        entry.url[len(folder) + 1 :]: [entry.size, digest] for entry, digest in zip(entries, digests, strict=True)
    }
    manifest = {
        "key": node.key,
        "name": node.name,
        **provenance(node),
        "path": attempt,
        "files": files,
        "digest": serial.digest(files),
        "bytes": sum(size for size, _ in files.values()),
        "seconds": time.perf_counter() - started,
        "metrics": dict(outcome.metrics),
        "details": dict(outcome.details),
        **({"checkpoints": series} if node.stage.length_fields else {}),
    }
    node.look_again()
    if not node.manifest and node.lost:  # or the result that has lost a file would stand in this one's way
        cache.delete(f"{node.folder}/manifest.json")
    node.publish(manifest := cache.commit(node.folder, manifest))
    if node.stage.builds_on_earlier:
        latest = [f"{node.folder}/{manifest['path']}", *earlier][:_EARLIER_RESULTS]
        cache.put(earlier_name(node), {"folders": latest, "generation": generation})


def earlier_name(node: JobNode) -> str:
    """The record of the latest results of a settled job, on whatever data."""
    return f"notes/{serial.digest([node.row_recipe, node.input_digests({}, exact=True)])}.json"


def earlier_results(node: JobNode) -> tuple[list[str], str]:
    """Their folders within the cache, with that of the attempt; and the generation of the last that was forced."""
    record = (node.stage.builds_on_earlier and node.cache.get(earlier_name(node))) or {"folders": [], "generation": ""}
    return record["folders"], node.generation or record["generation"]


def data_of(node: DataNode, resolver: Resolver, may_be_unstored: bool) -> StoredData:
    """Data in place is read in its source's order even where a store of it happens to exist."""
    is_unstored = may_be_unstored and (node.rows_in_place or not node.manifest)
    unstored = resolver.unstored(node) if is_unstored else None
    return StoredData(node.url or "", resolver.final_schema(node), _chain(node, resolver), unstored)


def checkpoint_folder(node: JobNode) -> str:
    """Named by the job's identity, but for its length. Only for a settled node."""
    recipe = node.unmasked_recipe
    fields = {name: value for name, value in recipe["fields"].items() if name not in node.stage.length_fields}
    inputs = node.input_digests(node.rows_used(), exact=True)
    sources = node.stage.identify_sources(node.storage)
    identity = [{**recipe, "fields": fields}, node.files, inputs, sources, node.generation]
    return f"checkpoints/{serial.digest(identity)}"


def _chain(node: DataNode, resolver: Resolver) -> Chain:
    links = chain_nodes(node)
    start = links[0].data_inputs["input"] if links else node
    template = schema.template if (schema := resolver.schema(start)) else None
    return replace(resolver.chain(node), start=None if _is_physical(start) else start.name, source=template)


def _is_physical(node: DataNode) -> bool:
    """Whether no stage that its values passed through has scaled them. Those that only lend a fit do not count."""
    stages = (link.stage for link in inputs_first(node, lambda link: link.row_inputs))
    return not any(isinstance(stage, Transform) and not stage.keeps_units for stage in stages)


def file_digest(storage: Storage, entry: Entry) -> str:
    hasher = hashlib.sha256()
    for start in range(0, entry.size, _READ_BYTES):
        hasher.update(storage.read(entry.url, start, min(start + _READ_BYTES, entry.size)))
    return hasher.hexdigest()
