"""Which data stages get a store of their own. The others are fused into what reads them, which may be a loader."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pipeline.execution.node import DataNode, Node
from pipeline.graph.job import Job
from pipeline.graph.stage import Stage
from pipeline.graph.walk import inputs_first

MOST_FUSED = 64
"""Stages in a row that are computed in one read. Each calls the one before, and Python's stack is finite."""
Feed = tuple[Node, Stage, str]
"""An input of a job, the job, and the job's name."""


def goes_unstored(source: Node, job: Stage) -> bool:
    """Whether a job reads this input through the stages that make it."""
    if not isinstance(source, DataNode) or not isinstance(job, Job) or not job.reads_in_place:
        return False
    shuns_store = source.stage.cache is False or _is_one_of_many(source)
    return bool(source.rows_in_place) or (shuns_store and not source.obstacle)


def choose_stored(
    nodes: Sequence[Node], wanted: Collection[Node], feeds: Sequence[Feed], opened: Collection[Node]
) -> dict[Node, str | None]:
    """The nodes that have or will get a result, each with the cause if its user would expect it not to.

    `opened` are targets that a loader will read, and that need no store unless they cannot do without one.
    """
    stored: dict[Node, str | None] = {}
    loaded = [node for node in opened if isinstance(node, DataNode) and not node.obstacle and not node.stage.cache]
    for node in nodes:
        if node.manifest or not isinstance(node, DataNode):
            stored[node] = None
        elif node not in loaded and not node.rows_in_place and (node in wanted or not _fuses(node)):
            stored[node] = node.obstacle if _follows_in_place(node) and not node.stage.cache else None
    for source, job, name in feeds:
        if isinstance(source, DataNode) and goes_unstored(source, job):
            loaded.append(source)
        elif isinstance(source, DataNode) and (source.stage.cache is False or _follows_in_place(source)):
            stored[source] = source.obstacle or (None if source.stage.cache else f"'{name}' can read only a store")
        else:
            stored.setdefault(source, None)
    seen = set(loaded)
    for node in loaded:  # it grows
        for source in [] if node in stored else node.row_inputs:
            if source.obstacle:
                stored.setdefault(source, source.obstacle)
            elif source not in seen:
                seen.add(source)
                loaded.append(source)
    fused_in_a_row: dict[Node, int] = {}
    for node in nodes:
        if node not in stored:
            count = 1 + max((fused_in_a_row.get(source, 0) for source in node.inputs.values()), default=0)
            if count > MOST_FUSED:
                stored[node] = f"at most {MOST_FUSED} stages in a row are fused"
            else:
                fused_in_a_row[node] = count
    return stored


def could_go_unstored(node: DataNode, stored: Collection[Node], feeds: Sequence[Feed]) -> bool:
    """Whether `cache: false` would spare its store, and make no other necessary."""
    jobs = [job for source, job, _ in feeds if source is node]
    if not jobs or node.stage.cache is not None or not all(isinstance(j, Job) and j.reads_in_place for j in jobs):
        return False
    fused = [node]
    for link in fused:  # it grows
        fused += [source for source in link.row_inputs if source not in stored and source not in fused]
    return not any(link.obstacle for link in fused)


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
