"""Which data stages get a store of their own. The others are fused into what reads them, which may be a loader."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from pipeline.execution.graph import Graph, Placed
from pipeline.execution.node import DataNode, Node
from pipeline.graph.job import Job
from pipeline.graph.stage import Stage
from pipeline.graph.walk import inputs_first

MOST_FUSED = 64
"""Stages in a row that are computed in one read. Each calls the one before, and Python's stack is finite."""

Stored = dict[Node, str | None]
"""The nodes that have or will get a result, each with the cause if its user would expect it not to."""


def choose_stored(graph: Graph, targets: Collection[Node], for_a_loader: bool) -> Stored:
    """Targets that are `for_a_loader` get no store unless they cannot do without one."""
    stored: Stored = {}
    loaded = [node for node in targets if for_a_loader and isinstance(node, DataNode) and _can_be_loaded(node)]
    for node in graph.nodes:
        if node.manifest or not isinstance(node, DataNode):
            stored[node] = None
        elif node not in loaded and not node.rows_in_place and (node in targets or not _fuses(node)):
            stored[node] = node.obstacle if _follows_in_place(node) and not node.stage.cache else None
    for source, job in _data_of_jobs(graph):
        if goes_unstored(source, job.stage):
            loaded.append(source)
        elif source.stage.cache is False or _follows_in_place(source):
            stored[source] = source.obstacle or (None if source.stage.cache else f"'{job.name}' can read only a store")
        else:
            stored.setdefault(source, None)
    for node in dict.fromkeys(loaded):
        _store_obstacles(node, stored)
    _break_long_fusions(graph.nodes, stored)
    return stored


def goes_unstored(source: DataNode, job: Stage) -> bool:
    """Whether a job reads this input through the stages that make it."""
    if not _reads_in_place(job):
        return False
    shuns_store = source.stage.cache is False or _is_one_of_many(source)
    return bool(source.rows_in_place) or (shuns_store and not source.obstacle)


def could_go_unstored(node: DataNode, graph: Graph, stored: Collection[Node]) -> bool:
    """Whether `cache: false` would spare its store, and make no other necessary."""
    jobs = [job.stage for source, job in _data_of_jobs(graph) if source is node]
    if not jobs or node.stage.cache is not None or not all(map(_reads_in_place, jobs)):
        return False
    fused = inputs_first(node, lambda link: (source for source in link.row_inputs if source not in stored))
    return not any(link.obstacle for link in fused)


def _data_of_jobs(graph: Graph) -> Iterator[tuple[DataNode, Placed]]:
    """Each data input of each job, with that job."""
    return ((source, job) for job in graph.jobs for source in job.inputs.values() if isinstance(source, DataNode))


def _store_obstacles(loaded: DataNode, stored: Stored) -> None:
    """A loader applies the stages before its data as it reads. Any that it cannot apply gets a store."""
    for link in inputs_first(loaded, lambda link: [] if link in stored or link.obstacle else link.row_inputs):
        if link.obstacle:
            stored.setdefault(link, link.obstacle)


def _break_long_fusions(nodes: Sequence[Node], stored: Stored) -> None:
    fused_in_a_row: dict[Node, int] = {}
    for node in nodes:
        if node not in stored:
            count = 1 + max((fused_in_a_row.get(source, 0) for source in node.inputs.values()), default=0)
            if count > MOST_FUSED:
                stored[node] = f"at most {MOST_FUSED} stages in a row are fused"
            else:
                fused_in_a_row[node] = count


def _reads_in_place(job: Stage) -> bool:
    return isinstance(job, Job) and job.reads_in_place


def _can_be_loaded(node: DataNode) -> bool:
    return not node.obstacle and not node.stage.cache


def _fuses(node: DataNode) -> bool:
    return node.stage.cheap if node.stage.cache is None else not node.stage.cache


def _follows_in_place(node: DataNode) -> bool:
    return any(link.rows_in_place for link in (node, *node.row_inputs))


def _is_one_of_many(node: DataNode) -> bool:
    """Whether it is a fold, or is made cheaply from one. Its store would repeat the data for each of the folds."""

    def is_cheap(link: DataNode) -> bool:
        return _fuses(link) and not link.obstacle

    links = inputs_first(node, lambda link: filter(is_cheap, link.row_inputs))
    return is_cheap(node) and any(link.stage.is_one_of_many for link in links)
