"""Jobs: stages that consume whole stores and leave a folder of files, such as a model or its scores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.schema import Index, Rows, Schema
from pipeline.events import Listener
from pipeline.graph.chain import Chain
from pipeline.graph.stage import Resources, Stage
from pipeline.storage.access import Storage
from pipeline.storage.quota import DiskCache
from pipeline.zarr.group import ZarrGroup


@dataclass(frozen=True)
class StoredData:
    """A data input of a job."""

    url: str
    """The URL of its store, which is empty if it is stored nowhere."""
    schema: Schema
    chain: Chain
    """The transforms that led to it from its source."""
    unstored: Callable[[Storage], ArrayGroup] | None = None

    def open(self, storage: Storage, disk_cache: str | DiskCache | None = None) -> ArrayGroup:
        """Its arrays, to read boxes of or to give to `ShardedDataset`."""
        storage = storage.with_disk_cache(disk_cache)
        return self.unstored(storage) if self.unstored else ZarrGroup(storage, self.url)


@dataclass(frozen=True)
class JobContext:
    """What a running job is given. Inputs are named as `Stage.inputs` names them."""

    name: str
    recipe: Mapping[str, Any]
    """The stage's name, code identity and fields, as its key has them."""
    storage: Storage
    data: Mapping[str, StoredData]
    folders: Mapping[str, str]
    """The folder of each input that is itself a job."""
    folder: str
    """The URL below which this job writes. No other run shares it."""
    checkpoints: str
    """The URL below which every attempt at this job, of any length, keeps a folder of checkpoints."""
    cache: str
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key of each input."""
    earlier: Sequence[str] = ()
    """For a job that `builds_on_earlier`: the folders of its latest results from other data, the newest first."""
    generation: str = ""
    """It changes when such a job is forced, on whatever data. Nothing of another generation may be taken over."""

    @property
    def attempt(self) -> str:
        """The name of this one try at the job."""
        return self.folder.rpartition("/")[2]

    @property
    def attempts(self) -> str:
        """The URL below which each try at this very job has its folder. An interrupted one leaves its files there."""
        return self.folder.rpartition("/")[0]

    def write(self, name: str, data: bytes) -> None:
        self.storage.write(f"{self.folder}/{name}", data)


@dataclass(frozen=True)
class Outcome:
    """What a job reports."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further entries for the stage's JSON. `store` is the path of a zarr group in its folder, for `Result.open`."""


class Job(Stage):
    """A stage that runs as a whole."""

    reads_in_place: ClassVar[bool] = False
    """Whether it reads its data only through `StoredData.open`. Otherwise its data inputs are always stored."""
    length_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that only say how long it runs. Jobs that differ in nothing else see each other's checkpoints."""
    prediction_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that also say how its model predicts. After an edit of those or of code, `pipeline keep` may keep it."""
    builds_on_earlier: ClassVar[bool] = False
    """Whether it is told of its results from the same fields and the same input jobs, to take over what it can."""

    @property
    def used_resources(self) -> Resources | None:
        """Its own `resources`, or those that it takes over from another stage."""
        return self.resources

    def without_failed(self, inputs: Collection[str]) -> Job | None:
        """The job to run instead where these of its inputs have failed. None if it cannot do without them."""
        return None

    @property
    def destination(self) -> str | None:
        """The URL outside the cache that it writes to. No two stages of a run may share one."""
        return None

    def outputs_stand(self, storage: Storage, details: Mapping[str, Any]) -> bool:
        """Whether what it wrote outside the cache is still as its `details` say. If not, it runs again."""
        return True

    def identify_sources(self, storage: Storage) -> Any:
        """Whatever decides the result besides the fields, the code and the inputs, such as a file's version."""
        return None

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        """The rows of each data input that the result depends on. A change to others leaves it cached."""
        return {name: range(index.size) for name, index in indexes.items()}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        """Raise `ConfigError` if the job cannot work on these inputs. Called as soon as they are known."""

    def check_early(self, schemas: Mapping[str, Schema]) -> None:
        """As `check`, while only some of them are known, as when another holds predictions that are yet to be made."""

    def reading(self, data: Mapping[str, StoredData], storage: Storage) -> Mapping[str, Any]:
        """What it will read of the inputs that lie in place, as entries for a plan to show."""
        return {}

    def before_run(self, context: JobContext) -> None:
        """Write what only the process that planned the run can. With `--jobs`, `run` has a process of its own."""

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        raise NotImplementedError(f"{type(self).__name__} must define run")
