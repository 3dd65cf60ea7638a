"""Writing one data stage's store: a task for each partition, then the commit."""

from __future__ import annotations

import time
from dataclasses import dataclass

from pipeline.arrays import moments
from pipeline.cache.inventory import Inventory, Shards
from pipeline.cache.store import Store
from pipeline.events import Listener, PartitionWritten, Progress
from pipeline.execution.history import provenance
from pipeline.execution.node import DataNode
from pipeline.execution.readers import RowReader
from pipeline.execution.resolver import Resolver
from pipeline.execution.schedulers import Executor, map_in_order
from pipeline.zarr.chunking import partitions


@dataclass(frozen=True)
class _Partition:
    number: int
    rows: range
    fingerprint: str
    marked: bool


@dataclass(frozen=True)
class _Written:
    shards: Shards
    moments: dict[str, moments.Moments]
    reused: bool


@dataclass(frozen=True)
class _Write:
    store: Store
    reader: RowReader

    def __call__(self, part: _Partition) -> _Written:
        reused = self.store.reuse_partition(part.number, part.fingerprint) if part.marked else None
        marker = reused or self.store.write_partition(part.number, part.fingerprint, self.reader.read(part.rows))
        return _Written(marker["objects"], marker["moments"], reused is not None)


def write_store(
    node: DataNode, resolver: Resolver, executor: Executor, emit: Listener, started: float
) -> dict[str, int]:
    """Store a node, whose schema must be final. Returns how many partitions were `computed` and `reused`."""
    store, marked, work = resolver.store(node), node.cache.marked(node.family), []
    for number, rows in enumerate(partitions(node.index.size, store.chunking.partition_rows)):
        fingerprint = node.fingerprint(rows)
        work.append(_Partition(number, rows, fingerprint, fingerprint in marked))
    inventory, total, counts = Inventory(), dict[str, moments.Moments](), {"computed": 0, "reused": 0}

    def fold(number: int, written: _Written) -> None:
        inventory.add(work[number].fingerprint, written.shards)
        for name, own in written.moments.items():
            total[name] = moments.merge(total[name], own) if number else own

    def done(number: int, written: _Written) -> None:
        counts["reused" if written.reused else "computed"] += 1
        emit(PartitionWritten(node.name, number, sum(size for size, _ in written.shards.values()), written.reused))
        emit(Progress(node.name, "partitions", sum(counts.values()), len(work)))

    emit(Progress(node.name, "partitions", 0, len(work)))
    map_in_order(executor, _Write(store, resolver.reader(node)), work, fold, done)
    state = resolver.state(node)
    manifest = {
        **provenance(node),
        "moments": total,
        "seconds": time.perf_counter() - started,
        "reused": counts["reused"],
        "metrics": {} if state is None else dict(node.stage.fit_metrics(state)),
    }
    node.publish(store.commit(inventory, manifest))
    return counts
