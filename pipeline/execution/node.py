"""A stage placed in a graph and a cache: its key, its rows' fingerprints, and where its result lives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pipeline import secrets
from pipeline.arrays import serial
from pipeline.arrays.schema import Index, Rows, as_ranges
from pipeline.cache.cache import Record
from pipeline.cache.sources import Sources, StageStorage
from pipeline.cache.verify import Damage, first_lost
from pipeline.errors import ConfigError, PipelineError, StageError
from pipeline.graph.component import Role, overrides
from pipeline.graph.data import Context, DataStage, Surveyor
from pipeline.graph.job import Job
from pipeline.graph.recipe import recipe
from pipeline.graph.stage import Stage, settings_of
from pipeline.graph.walk import inputs_first
from pipeline.storage import urls
from pipeline.usercode.owners import describe_error

_KEY_VERSION = 1  # not the format's: a new format must leave what is cached as it is, and raising this reruns it all
_MOST_RANGES = 64  # beyond this, scattered rows are fingerprinted by the range that covers them


class Node:
    """Two names identify a result.

    The **key** names its recipe, and is known before anything runs. The **stamp** adds what a recipe
    cannot tell: the weights of the models upstream, and whether anything upstream was forced. Methods
    with an `exact` argument give the stamp's kind of digest for True, and the key's for False.
    """

    stage: Stage
    area: str

    def __init__(self, stage: Stage, name: str, inputs: Mapping[str, Node], sources: Sources) -> None:
        self.stage, self.name, self.inputs, self.cache = stage, name, inputs, sources.cache
        self.data_inputs = {key: node for key, node in inputs.items() if isinstance(node, DataNode)}
        self.job_inputs = {key: node for key, node in inputs.items() if isinstance(node, JobNode)}
        self.depth: int = 1 + max((node.depth for node in inputs.values()), default=0)
        """The stages in the longest chain that ends in this one."""
        self.is_added = False
        """Whether a catalog's stage has put it before itself, so that no user wrote it."""

        paths: list[str] = []
        whole = recipe(stage, files=paths)
        tracks_files = isinstance(stage, DataStage) and overrides(stage, DataStage, "source_versions")
        self.storage = StageStorage(sources, paths, settings_of(stage).folder, tracks_files)
        """The storage that its key is made with, which knows local files by their content."""
        self.recipe: Record = secrets.mask(whole)
        """Its secrets are masked, so that it may be stored and shown."""
        self.unmasked_recipe: Record = self.storage.renamed(whole)
        """It is only for digests, in which two values that are masked alike must differ. Its paths outlast a move."""
        self.ancestry: str = serial.digest([self.unmasked_recipe, [[k, n.ancestry] for k, n in inputs.items()]])
        """The recipe of the stage and all before it, whatever their sources hold today."""

        paths_read: list[str] = []
        of_rows = self.storage.renamed(recipe(stage, without=[Role.PICKS_ROWS], files=paths_read))
        self.files = {} if tracks_files else self._versions(paths_read)
        """What the stage reads for itself, by its fields. A source that tracks its files row by row has none here."""
        self.row_recipe = serial.digest([_KEY_VERSION, of_rows, *([self.files] if self.files else [])])
        """All that the stage itself adds to the values of a row."""
        self.family: str = serial.digest([self.row_recipe, [[k, n.family] for k, n in inputs.items()]])
        """Stages of one family differ only in which rows they have, and so may share partitions."""
        self._manifest: Record | None = None
        self._looked_up = False

    @cached_property
    def key(self) -> str:
        return self._identify(exact=False)

    def work_out(self) -> None:
        """Find all that rests on the inputs' own answers. Done for each node in turn, none of it goes far back."""
        _ = self.key, self.salted, self.manifest

    @property
    def force_scope(self) -> str:
        """What `--force` applies to: all that could otherwise hand this stage its earlier results."""
        raise NotImplementedError

    @cached_property
    def source_names(self) -> set[str]:
        """Digests of the names of the outside objects upstream. They confine `--force` to one dataset."""
        return set()

    @cached_property
    def generation(self) -> str:
        return self.cache.generation(self.force_scope, lambda: self.source_names)

    @cached_property
    def salted(self) -> bool:
        """Whether the stamp differs from the key."""
        return bool(self.generation or self.job_inputs) or any(node.salted for node in self.inputs.values())

    @property
    def settled(self) -> bool:
        """Whether the stamp is known, because every job upstream has its result."""
        return all(job._manifest for job in self.awaited_jobs)  # planning and running have looked, in order

    @cached_property
    def awaited_jobs(self) -> set[JobNode]:
        """The jobs that it consumes, itself or through data stages."""
        return set(self.job_inputs.values()).union(*(node.awaited_jobs for node in self.data_inputs.values()))

    @cached_property
    def folder(self) -> str:
        """The folder of its result, relative to the cache. Only a settled node has one."""
        return f"{self.area}/{self.key}" + (f"-{self._identify(exact=True)[:12]}" if self.salted else "")

    @property
    def manifest(self) -> Record | None:
        if not self._looked_up and self.settled:
            self._manifest, self._looked_up = self._find_manifest(), True
        return self._manifest

    def _find_manifest(self) -> Record | None:
        return self.cache.manifest(self.folder)

    def look_again(self) -> None:
        """Forget a miss: a stage with the same key, or another run, may have made the result since."""
        self._looked_up = self._manifest is not None

    def publish(self, manifest: Record) -> None:
        self._manifest, self._looked_up = manifest, True

    @property
    def url(self) -> str | None:
        return f"{self.cache.url}/{self.folder}/{self.manifest['path']}" if self.manifest else None

    def rows_used(self) -> Mapping[str, Rows]:
        """The rows of each data input that the whole result depends on."""
        raise NotImplementedError

    def input_digests(self, needs: Mapping[str, Rows], exact: bool) -> dict[str, Any]:
        digests: dict[str, Any] = {k: self.data_inputs[k].fingerprints(needs[k], exact) for k in sorted(needs)}
        if isinstance(self.stage, DataStage) and self.stage.planned_after_jobs:
            return digests
        for name, job in self.job_inputs.items():
            digests[name] = [job.folder, (job.manifest or {})["digest"]] if exact else job.key
        return digests

    def blame(self) -> contextlib.AbstractContextManager[None]:
        """Give errors inside the block this stage's name and catalog line."""
        return blaming(self.stage, self.name)

    def _identify(self, exact: bool) -> str:
        raise NotImplementedError

    def _versions(self, paths: Sequence[str]) -> dict[str, str]:
        """The version of each path or URL, by the name that it has in keys."""
        by_name = {self.storage.renamed(url): url for url in paths}
        return {urls.identity(name): self._version(by_name[name]) for name in sorted(by_name)}

    def _version(self, url: str) -> str:
        """Changes when a file does, or any file in a folder or among a glob's matches. Absence is a version too."""
        files, cache = [], self.cache.url
        for entry in self.storage.glob(url):
            files += self.storage.walk(entry.url) if entry.is_folder else [entry]
        outside = [file for file in files if urls.contains(cache, url) or not urls.contains(cache, file.url)]
        return serial.digest([[file.url, file.size, file.version] for file in self.storage.in_keys(outside)])


class JobNode(Node):
    stage: Job
    area = "jobs"
    lost: Damage | None = None
    """What is wrong with the files of an earlier result, which therefore does not count."""

    def _find_manifest(self) -> Record | None:
        manifest = super()._find_manifest()
        self.lost = first_lost(self.cache, self.folder, manifest) if manifest else None
        if manifest and not self.stage.outputs_stand(self.cache.storage, manifest["details"]):
            self.lost = Damage(self.folder, "what it wrote has been changed or removed")
        return None if self.lost else manifest

    @property
    def force_scope(self) -> str:
        return self.key

    def rows_used(self) -> Mapping[str, Rows]:
        return self.stage.rows_used({name: node.index for name, node in self.data_inputs.items()})

    def input_digests(self, needs: Mapping[str, Rows], exact: bool) -> dict[str, Any]:
        # The order of samples follows the chunks of a source that is read in place.
        chunks = {name: node.rows_in_place for name, node in self.data_inputs.items() if self.stage.reads_in_place}
        digests = super().input_digests(needs, exact)
        return {name: [own, chunks[name]] if chunks.get(name) else own for name, own in digests.items()}

    def _identify(self, exact: bool) -> str:
        inputs = self.input_digests(self.rows_used(), exact)
        sources = self.stage.identify_sources(self.storage)
        return serial.digest(
            [self.row_recipe, inputs, self.generation if exact else "", *([sources] if sources else [])]
        )


class DataNode(Node):
    stage: DataStage
    area = "stores"

    def __init__(self, stage: DataStage, name: str, inputs: Mapping[str, Node], sources: Sources, forced: bool) -> None:
        super().__init__(stage, name, inputs, sources)
        self.notes_name = f"notes/{self.ancestry}.json"
        found = stage.survey(Surveyor(self.storage, f"{self.cache.url}/{self.notes_name}", forced))
        indexes = {key: node.index for key, node in self.data_inputs.items()}
        folders = {key: job.url or "" for key, job in self.job_inputs.items() if stage.planned_after_jobs}
        self.context = Context(self.cache.storage, indexes, {}, folders, found)
        self.index: Index = stage.output_index(self.context)
        if self.index.size < 1:
            raise ConfigError("it has no rows")
        self.fit_rows = stage.fit_rows(self.context)
        self._fingerprints: dict[tuple[range, bool], str] = {}
        self._fit_fingerprints: dict[bool, str] = {}

    def work_out(self) -> None:
        super().work_out()
        _ = self.rows_in_place

    @property
    def force_scope(self) -> str:
        return self.family

    @cached_property
    def source_names(self) -> set[str]:
        nodes = inputs_first(self, lambda node: node.data_inputs.values())
        return {serial.digest(name)[:12] for node in nodes for name in node.stage.source_versions(node.context)}

    def rows_used(self) -> Mapping[str, Rows]:
        return self.stage.rows_needed(range(self.index.size), self.context)

    @property
    def row_inputs(self) -> list[DataNode]:
        """The inputs that its rows are computed from. An input that only lends a fit is not among them."""
        return [self.data_inputs[name] for name in self.rows_used()]

    @cached_property
    def rows_in_place(self) -> int:
        """If it is a source in place, or is applied to one as that is read, the rows in a chunk there. Else 0."""
        if self.stage.cache or self.obstacle:
            return 0
        inputs = self.row_inputs
        along_rows = [node.rows_in_place for node in inputs if node.index.axis == inputs[0].index.axis]
        return max([self.stage.rows_in_place(self.context), *along_rows])

    @cached_property
    def obstacle(self) -> str | None:
        """Why the loader cannot give its rows without a store of them."""
        if self.stage.rows_in_place(self.context) or self.stage.planned_after_jobs:
            return None
        if self.job_inputs:
            return f"it is computed from the result of '{next(iter(self.job_inputs.values())).name}'"
        if self.stage.applies_as_read:
            return None
        return "it does not work row for row" if self.data_inputs else "it is a source that is not read in place"

    def fingerprint(self, rows: range, exact: bool = True) -> str:
        """Equal fingerprints mean equal rows, in whichever store and at whichever place they lie."""
        wanted = _Request.of(self, rows, exact)
        if not wanted.is_answered:
            for request in inputs_first(wanted, _Request.unanswered_inputs, key=lambda request: request):
                request.node._fingerprints[request.rows, request.exact] = request.answer()
        return self._fingerprints[rows, wanted.exact]

    def fingerprints(self, rows: Rows, exact: bool = True) -> list[Any]:
        parts, pattern = _fingerprinted_ranges(rows)
        return [*(self.fingerprint(part, exact) for part in parts), *([pattern] if pattern else [])]

    def fit_fingerprint(self, exact: bool = True) -> str:
        """Names the fitted state; empty for a stage without a fit."""
        if self.fit_rows is None:
            return ""
        exact = exact and self.salted
        if exact not in self._fit_fingerprints:
            self._fit_fingerprints[exact] = self.fit_part_fingerprint(self.fit_rows[1], exact)
        return self._fit_fingerprints[exact]

    def fit_part_fingerprint(self, rows: Rows, exact: bool = True) -> str:
        assert self.fit_rows is not None
        source = self.data_inputs[self.fit_rows[0]].fingerprints(rows, exact)
        return serial.digest(["fit", self.row_recipe, source, self.generation if exact else ""])

    def _identify(self, exact: bool) -> str:
        return self.fingerprint(range(self.index.size), exact)


class _Request(NamedTuple):
    """A fingerprint that is asked for. It is made of those of the input rows, which are therefore found first."""

    node: DataNode
    rows: range
    exact: bool

    @classmethod
    def of(cls, node: DataNode, rows: range, exact: bool) -> _Request:
        return cls(node, rows, exact and node.salted)

    @property
    def is_answered(self) -> bool:
        return (self.rows, self.exact) in self.node._fingerprints

    def unanswered_inputs(self) -> Iterator[_Request]:
        for name, rows in self.node.stage.rows_needed(self.rows, self.node.context).items():
            for part in _fingerprinted_ranges(rows)[0]:
                request = _Request.of(self.node.data_inputs[name], part, self.exact)
                if not request.is_answered:
                    yield request

    def answer(self) -> str:
        node, rows, exact = self
        parts = [
            node.row_recipe,
            node.index.digest(rows),
            node.stage.identify_rows(rows, node.context),
            node.input_digests(node.stage.rows_needed(rows, node.context), exact),
            node.fit_fingerprint(exact),
            node.generation if exact else "",
        ]
        return serial.digest(parts)


def _fingerprinted_ranges(rows: Rows) -> tuple[Sequence[range], str | None]:
    """The ranges that stand for some rows. For scattered rows that is one range, with a digest of their pattern."""
    parts = as_ranges(rows)
    if len(parts) <= _MOST_RANGES and all(part.step == 1 for part in parts):
        return parts, None
    start = min(min(part[0], part[-1]) for part in parts)
    stop = max(max(part[0], part[-1]) for part in parts) + 1
    return [range(start, stop)], serial.digest_of_list([part.start - start, len(part), part.step] for part in parts)


@contextlib.contextmanager
def blaming(stage: Stage, name: str) -> Iterator[None]:
    """Name the stage in any error, unless one further in has been named already."""
    try:
        yield
    except Exception as cause:
        error = cause if isinstance(cause, PipelineError) else StageError(describe_error(cause))
        if error.stage is None:
            error.stage = name
            error.at = error.at or (stage._origin.locate(error.field) if stage._origin else None)
        if error is cause:
            raise
        raise error from cause
