"""Running one job in a folder of its own, and committing what it leaves there."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from typing import Any

from pipeline.arrays import serial
from pipeline.cache import contents
from pipeline.cache.cache import Cache, unique_name
from pipeline.execution import storing
from pipeline.execution.graph import Placed
from pipeline.execution.history import provenance
from pipeline.execution.node import DataNode, JobNode, blaming
from pipeline.execution.resolver import Resolver
from pipeline.graph.job import Job, JobContext, Outcome
from pipeline.ranks.placement import STORAGE_WAIT
from pipeline.storage.entries import Entry

_READ_BYTES = 1 << 24
_EARLIER_RESULTS = 3


def check_job(job: Placed, resolver: Resolver) -> bool:
    """Have a job look for mistakes in those of its data inputs that are known. Returns whether they all are."""
    assert isinstance(job.stage, Job)
    sources = {name: source for name, source in job.inputs.items() if isinstance(source, DataNode)}
    schemas = {name: schema for name, source in sources.items() if (schema := resolver.schema(source))}
    is_known = isinstance(job, JobNode) and len(schemas) == len(sources)
    with blaming(job.stage, job.name):
        if is_known:
            job.stage.check(schemas)
        else:
            job.stage.check_early(schemas)
    return is_known


def run_job(node: JobNode, resolver: Resolver, run: Callable[[JobContext], Outcome]) -> None:
    """Run a job and commit its files. Its inputs must be ready to be read, and the transforms before them fitted."""
    cache = node.cache
    series, (earlier, generation) = checkpoint_folder(node), earlier_results(node)
    data = {name: resolver.data(own, storing.goes_unstored(own, node.stage)) for name, own in node.data_inputs.items()}
    context = JobContext(
        name=node.name,
        recipe=node.recipe,
        storage=cache.storage,
        data=data,
        folders={name: job.url or "" for name, job in node.job_inputs.items()},
        folder=f"{cache.url}/{node.folder}/{unique_name()}",
        checkpoints=f"{cache.url}/{series}",
        cache=cache.url,
        keys={name: source.key for name, source in node.inputs.items()},
        earlier=[f"{cache.url}/{path}" for path in earlier],
        generation=generation,
    )
    started = time.perf_counter()
    node.stage.before_run(context)
    token = STORAGE_WAIT.set(cache.storage.outages.longest_wait)
    try:
        outcome = run(context)
    finally:
        STORAGE_WAIT.reset(token)
    files = _files_in(cache, context.folder)
    manifest = {
        **provenance(node),
        "path": context.attempt,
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
    manifest = cache.commit(node.folder, manifest)
    node.publish(manifest)
    if node.stage.builds_on_earlier:
        latest = [f"{node.folder}/{manifest['path']}", *earlier][:_EARLIER_RESULTS]
        cache.put(earlier_name(node), {"folders": latest, "generation": generation})


def earlier_name(node: JobNode) -> str:
    """The record of the latest results of a settled job, on whatever data."""
    return f"notes/{serial.digest([node.row_recipe, node.input_digests({}, exact=True)])}.json"


def earlier_results(node: JobNode) -> tuple[list[str], str]:
    """The folders of a job's latest results within the cache, and the generation of the last that was forced."""
    record = node.cache.get(earlier_name(node)) if node.stage.builds_on_earlier else None
    if record is None:
        return [], node.generation
    return record["folders"], node.generation or record["generation"]


def checkpoint_folder(node: JobNode) -> str:
    """The folder of a settled job's checkpoints, which jobs share if they differ only in their length."""
    recipe = node.unmasked_recipe
    fields = {name: value for name, value in recipe["fields"].items() if name not in node.stage.length_fields}
    inputs = node.input_digests(node.rows_used(), exact=True)
    sources = node.stage.identify_sources(node.storage)
    identity = [{**recipe, "fields": fields}, node.files, inputs, sources, node.generation]
    return f"checkpoints/{serial.digest(identity)}"


def _files_in(cache: Cache, folder: str) -> dict[str, list[Any]]:
    """The size and the SHA-256 of each file that a job has left. Predictions may be thousands of objects."""

    def facts(entry: Entry) -> list[Any]:
        hasher = hashlib.sha256()
        for start in range(0, entry.size, _READ_BYTES):
            hasher.update(cache.storage.read(entry.url, start, min(start + _READ_BYTES, entry.size)))
        return [entry.size, hasher.hexdigest()]

    entries = cache.storage.walk(folder)
    names = (entry.url[len(folder) + 1 :] for entry in entries)
    return dict(zip(names, contents.in_parallel(cache, facts, entries), strict=True))
