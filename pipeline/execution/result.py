"""What became of a stage, or what a plan expects of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import xarray as xr

from pipeline.errors import ConfigError
from pipeline.execution import notebook
from pipeline.execution.node import DataNode, Node
from pipeline.execution.resolver import Resolver
from pipeline.execution.views import Unstored
from pipeline.graph.chain import Chain
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.zarr.marks import is_written

Status = Literal["run", "ran", "cached", "fused", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    """A stage's outcome. `url` is a data stage's zarr group, or the folder of a job's files."""

    name: str
    status: Status
    key: str
    url: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    reason: str | None = None
    partitions: Mapping[str, int] | None = None
    """How many were `computed`, and how many `reused`."""
    seconds: float | None = None
    stored_bytes: int | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    storage: Storage = field(default_factory=Storage, repr=False, compare=False)
    stages: Mapping[str, Result] = field(default_factory=dict, repr=False, compare=False)
    """On the result that `run` returns: every stage of that run, by name."""
    _chain: Callable[[], Chain] | None = field(default=None, repr=False, compare=False)
    _in_place: Callable[[], Unstored] | None = field(default=None, repr=False, compare=False)
    _files: Collection[str] | None = field(default=None, repr=False, compare=False)
    """The names of a job's files, within its folder."""
    _is_added: bool = field(default=False, repr=False, compare=False)

    @classmethod
    def of(cls, node: Node, status: Status, resolver: Resolver, **facts: Any) -> Result:
        manifest = node.manifest or {}
        metrics = manifest.get("metrics", {})
        if isinstance(node, DataNode):
            if not manifest and (state := resolver.state(node)) is not None:
                metrics = node.stage.fit_metrics(state)
            facts["_chain"] = lambda: resolver.chain(node)
            if node.rows_in_place and not manifest:
                facts["_in_place"] = lambda: resolver.unstored(node) if resolver.is_final(node) else _not_run(node)
        facts |= {"_files": manifest.get("files"), "_is_added": node.is_added}
        facts = {"details": manifest.get("details", {}), "stored_bytes": manifest.get("bytes"), **facts}
        return cls(node.name, status, node.key, node.url or "", metrics, storage=node.cache.storage, **facts)

    @property
    def is_listed(self) -> bool:
        """Whether tables show it. They leave out a stage that another has added, if it has no work of its own."""
        return not self._is_added or bool(self.reason) or self.status not in ("fused", "skipped")

    def open(self, **options: Any) -> xr.Dataset:
        """The stored data, lazily. `options` go to `xarray.open_zarr`. Reading an object that is lost is an error."""
        from pipeline.zarr.store import open_store

        if self._in_place:
            unstored = self._in_place()
            return unstored.rows.schema.lazy(unstored(self.storage))
        if (store := self.details.get("store")) is None:  # a job may have one, as `predict` does
            self._require_store()
        inside = "" if store in (None, ".") else f"{store}/"
        # A job of the user's may leave out chunks on purpose, so only those that it did write are missed.
        written = {name.removeprefix(inside) for name in self._files or () if name.startswith(inside)}
        was_written = is_written if self._files is None else written.__contains__
        return open_store(self.storage, f"{self.url}/{inside}".removesuffix("/"), was_written, **options)

    def invert(self, data: xr.Dataset | xr.DataArray) -> xr.Dataset:
        """Take some of this stage's data back towards its source: detokenised, in physical units."""
        self._require_store()
        assert self._chain is not None
        return self._chain().invert(data.to_dataset() if isinstance(data, xr.DataArray) else data)

    def to_json(self) -> dict[str, Any]:
        """The stage's entry in the command's JSON. A figure that is not finite is null."""
        entry = {
            "status": self.status,
            "key": self.key,
            "url": urls.redact(self.url) if self.url else None,
            "reason": self.reason,
            "partitions": self.partitions,
            "metrics": {name: value if math.isfinite(value) else None for name, value in self.metrics.items()} or None,
            "seconds": None if self.seconds is None else round(self.seconds, 3),
            "bytes": self.stored_bytes,
            **self.details,
        }
        return {name: value for name, value in entry.items() if value not in (None, "")}

    def _repr_html_(self) -> str:
        return notebook.result_html(self)

    def _require_store(self) -> None:
        if self._chain is None:
            raise ConfigError(f"'{self.name}' is not a data stage", hint=f"its files are in {urls.redact(self.url)}")
        if not self.url and not self._in_place:
            raise ConfigError(f"'{self.name}' is not stored", hint="run it by name, or give it `cache: true`")


def _not_run(node: DataNode) -> NoReturn:
    raise ConfigError(f"'{node.name}' is not ready to be read", hint="run it first, which takes its statistics")


class Results(dict[str, Result]):
    """Results by their stages' names. A notebook shows them as a table."""

    def _repr_html_(self) -> str:
        return notebook.stages_html(self)
