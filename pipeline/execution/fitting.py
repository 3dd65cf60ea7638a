"""A stage's fit: a map over its input's partitions, cached by fingerprint and merged in order."""

from __future__ import annotations

import array
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.arrays import serial
from pipeline.arrays.compact import Ranges
from pipeline.arrays.schema import Rows, as_ranges
from pipeline.cache.cache import Cache, marker_name
from pipeline.errors import ConfigError
from pipeline.events import Listener, Progress
from pipeline.execution.node import DataNode, blaming
from pipeline.execution.readers import RowReader, read_rows
from pipeline.execution.resolver import Resolver
from pipeline.execution.schedulers import Executor, map_in_order
from pipeline.graph.data import DataStage
from pipeline.graph.saved import SavedFit

_LARGEST_CACHED_SUMMARY = 1 << 20  # larger ones, such as a mean per grid point, would rival the data


@dataclass(frozen=True)
class _Part:
    rows: Ranges
    fingerprint: str
    marker: str | None
    """The marker of the stored partition that holds exactly these values, if there is one."""


@dataclass(frozen=True)
class _Summarize:
    name: str
    stage: DataStage
    reader: RowReader
    cache: Cache
    family: str

    def __call__(self, part: _Part) -> bytes:
        name = f"summaries/{self.family}/{part.fingerprint}.json"
        with blaming(self.stage, self.name):
            if part.marker and (marker := self.cache.get(part.marker)):
                summary = self.stage.fit_from_moments(marker["moments"], self.reader.schema.empty())
                if summary is not None:
                    return serial.dumps(summary)
            if record := self.cache.get(name):
                return serial.dumps(record["summary"])
            summary = self.stage.fit(read_rows(self.reader, part.rows))
            if len(text := serial.dumps(summary)) <= _LARGEST_CACHED_SUMMARY:
                self.cache.create(name, {"summary": summary})
            return text


def run_fit(node: DataNode, resolver: Resolver, executor: Executor, emit: Listener) -> None:
    """Fit a node and store its state."""
    assert node.fit_rows is not None
    started, source = time.perf_counter(), node.data_inputs[node.fit_rows[0]]
    if isinstance(source.stage, SavedFit):
        node.cache.create(resolver.fit_name(node), {"state": source.stage.state, "seconds": 0.0})
        resolver.refresh()
        return
    stage, schema = node.stage.bound(node.context), resolver.final_schema(source)
    if not any(as_ranges(node.fit_rows[1])):
        raise ConfigError("there are no rows to fit on")
    if stage.fit_reads_rows(schema.empty()):
        task = _Summarize(node.name, stage, resolver.reader(source), node.cache, source.family)
        summary = _summarize(task, _cut(node, source, schema.partition_rows), executor, emit)
    else:
        summary = stage.fit(schema.empty())
    state = stage.finish_fit(summary, schema.empty())
    node.cache.create(resolver.fit_name(node), {"state": state, "seconds": time.perf_counter() - started})
    resolver.refresh()


def _summarize(task: _Summarize, parts: list[_Part], executor: Executor, emit: Listener) -> Any:
    total: Any = None
    counter = itertools.count(1)

    def fold(position: int, text: bytes) -> None:
        nonlocal total
        total = task.stage.merge_fits(total, serial.loads(text)) if position else serial.loads(text)

    def done(*_: Any) -> None:
        emit(Progress(task.name, "partitions fitted", next(counter), len(parts)))

    map_in_order(executor, task, parts, fold, done)
    return total


def _cut(node: DataNode, source: DataNode, step: int) -> list[_Part]:
    """The fit's rows, cut where the input's partitions are, whether it is stored or fused."""
    assert node.fit_rows is not None
    holder = source  # the nearest stage that may have a store of these very values
    while not holder.manifest and holder.stage.keeps_values:
        holder = holder.data_inputs["input"]
    parts = []
    for number, rows in _by_partition(node.fit_rows[1], step).items():
        whole = range(number * step, min((number + 1) * step, source.index.size))
        is_stored = holder.manifest and list(rows[:2]) == [whole]
        marker = marker_name(holder.family, holder.fingerprint(whole)) if is_stored else None
        parts.append(_Part(rows, node.fit_part_fingerprint(rows), marker))
    return parts


def _by_partition(rows: Rows, step: int) -> dict[int, Ranges]:
    """Some rows, by the number of the partition of `step` rows that they lie in."""
    ends = defaultdict[int, Any](lambda: array.array("q"))  # the start and the stop of each range
    for part in as_ranges(rows):
        runs = [part] if part.step == 1 else [range(row, row + 1) for row in part]
        for run in runs:
            for number in range(run.start // step, (run.stop - 1) // step + 1):
                ends[number].extend((max(run.start, number * step), min(run.stop, (number + 1) * step)))
    return {number: Ranges(np.reshape(own, (-1, 2))) for number, own in ends.items()}
