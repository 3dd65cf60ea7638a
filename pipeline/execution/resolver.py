"""From nodes to the things that run: schemas, fitted states, readers and chains."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pipeline.arrays import serial
from pipeline.arrays.schema import Schema
from pipeline.cache.store import Store
from pipeline.execution.node import DataNode
from pipeline.execution.readers import Computation, Computed, RowReader
from pipeline.execution.views import Unstored
from pipeline.graph.chain import Chain, keeps_rows
from pipeline.graph.data import Context
from pipeline.graph.job import StoredData
from pipeline.graph.transform import Transform
from pipeline.graph.walk import inputs_first
from pipeline.zarr.chunking import Chunking


class Resolver:
    """Answers from the cache and from what stages declare. It computes nothing.

    A schema is *final* once the fits and learnt templates that it rests on are in the cache. Before
    that it is a draft, good for checks and estimates, or it is unknown.
    """

    def __init__(self) -> None:
        self._records: dict[str, Any] = {}
        self._schemas: dict[DataNode, Schema] = {}
        self._drafts: dict[DataNode, Schema | None] = {}
        self._nearest: dict[DataNode, DataNode | None] = {}
        self._stores: dict[DataNode, Store] = {}
        self._computed: dict[DataNode, Computed] = {}

    def refresh(self) -> None:
        """Forget the drafts, after something was added to the cache."""
        self._drafts.clear()
        self._nearest.clear()
        self._computed.clear()
        self._records = {name: record for name, record in self._records.items() if record is not None}

    def fit_name(self, node: DataNode) -> str:
        return f"fits/{node.fit_fingerprint()}.json"

    def template_name(self, node: DataNode) -> str:
        return f"templates/{serial.digest(['template', node.fingerprint(probe_rows(node))])}.json"

    def needs_fit(self, node: DataNode) -> bool:
        return node.fit_rows is not None and not (node.settled and self._record(node, self.fit_name(node)))

    def state(self, node: DataNode) -> Any:
        if node.fit_rows is None or self.needs_fit(node):
            return None
        return self._record(node, self.fit_name(node))["state"]

    def is_final(self, node: DataNode) -> bool:
        return self.schema(node) is not None and node in self._schemas

    def schema(self, node: DataNode) -> Schema | None:
        if node.manifest:
            self._schemas[node] = self.store(node).schema
        if self._lacks_draft(node):
            for link in inputs_first(node, lambda link: filter(self._lacks_draft, link.data_inputs.values())):
                self._drafts[link] = draft = self._draft(link)
                inputs_final = all(self.is_final(source) for source in link.data_inputs.values())
                if draft and inputs_final and link.settled and not self.needs_fit(link):
                    self._schemas[link] = draft
        return self._schemas.get(node) or self._drafts[node]

    def nearest_known(self, node: DataNode) -> DataNode | None:
        """The node itself if its schema is known, else its first input if that one's is, and so on."""
        link = node
        while link not in self._nearest and not self.schema(link) and link.data_inputs:
            link = next(iter(link.data_inputs.values()))
        self._nearest[node] = link if self.schema(link) else self._nearest.get(link)
        return self._nearest[node]

    def final_schema(self, node: DataNode) -> Schema:
        assert self.is_final(node), node.name
        return self._schemas[node]

    def store(self, node: DataNode) -> Store:
        """The node's store, committed or to be written."""
        if node not in self._stores:
            if node.manifest:
                self._stores[node] = Store.committed(node.cache, node.folder, node.manifest["family"], node.index)
            else:
                schema = self.final_schema(node)
                self._stores[node] = Store(node.cache, node.folder, node.family, schema, Chunking.of(schema))
        return self._stores[node]

    def reader(self, node: DataNode) -> RowReader:
        """The node's one reader, which all its consumers share. While its schema is a draft, it serves estimates."""
        if node.manifest:
            return self.store(node)
        if node not in self._computed:
            schema = self.schema(node)
            assert schema is not None, node.name
            self._computed[node] = Computed(self.computation(node), schema)
        return self._computed[node]

    def computation(self, node: DataNode) -> Computation:
        inputs = {name: self.reader(node.data_inputs[name]) for name in node.rows_used()}
        context = self._context(node)
        assert context is not None
        return Computation(node.name, node.stage, node.index, context, inputs)

    def unstored(self, node: DataNode) -> Unstored:
        """A node's data, for reading without a store of it."""
        return Unstored(f"'{node.name}' ({node.key[:12]})", self.reader(node), node.rows_in_place)

    def data(self, node: DataNode, may_be_unstored: bool) -> StoredData:
        """What a job or a loader is given. Data in place is read there even where a store of it happens to exist."""
        schema = self.final_schema(node)
        is_unstored = may_be_unstored and (node.rows_in_place or not node.manifest)
        return StoredData(node.url or "", schema, self.chain(node), self.unstored(node) if is_unstored else None)

    def chain(self, node: DataNode) -> Chain:
        """The transforms that lead to a node. Their fits must be in the cache."""
        steps, records, folders = [], [], {}
        links = chain_nodes(node)
        for link in links:
            if isinstance(link.stage, Transform):
                folders[link.name] = _folders(link)
                context = replace(link.context, folders=folders[link.name], state=self.state(link))
                steps.append((link.name, link.stage.bound(context)))
                records.append({"name": link.name, **link.recipe, "state": self.state(link)})
        start = links[0].data_inputs["input"] if links else node
        source = schema.template if (schema := self.schema(start)) else None
        return Chain(steps, records, None if _is_physical(start) else start.name, folders, source)

    def _lacks_draft(self, node: DataNode) -> bool:
        return not (node.manifest or node in self._schemas or node in self._drafts)

    def _draft(self, node: DataNode) -> Schema | None:
        context = self._context(node)
        if context is None:
            return None
        with node.blame():
            template = node.stage.output_template(context)
            if template is None and node.settled:
                template = self._record(node, self.template_name(node))
            return None if template is None else Schema.like(template, node.index)

    def _context(self, node: DataNode) -> Context | None:
        schemas = {name: self.schema(source) for name, source in node.data_inputs.items()}
        if not all(schemas.values()):
            return None
        templates = {name: schema.empty() for name, schema in schemas.items() if schema}
        return replace(node.context, templates=templates, folders=_folders(node), state=self.state(node))

    def _record(self, node: DataNode, name: str) -> Any:
        if name not in self._records:
            self._records[name] = node.cache.get(name)
        return self._records[name]


def _folders(node: DataNode) -> dict[str, str]:
    return {name: job.url for name, job in node.job_inputs.items() if job.url}


def _is_physical(node: DataNode) -> bool:
    """Whether no stage that its values passed through has scaled them. Those that only lend a fit do not count."""
    stages = (link.stage for link in inputs_first(node, lambda link: link.row_inputs))
    return not any(isinstance(stage, Transform) and not stage.keeps_units for stage in stages)


def probe_rows(node: DataNode) -> range:
    """The rows that an undeclared template is learnt from; two, so that they can be checked by halves."""
    return range(min(2, node.index.size))


def chain_nodes(node: DataNode) -> list[DataNode]:
    """The row-for-row nodes that end in this one, in order."""
    links = []
    while keeps_rows(node.stage):
        links.append(node)
        node = node.data_inputs["input"]
    return links[::-1]
