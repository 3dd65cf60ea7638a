"""`write`: puts data or predictions at a path of your choice, as netCDF or zarr."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pipeline import (
    ConfigError,
    DataStage,
    Job,
    JobContext,
    Outcome,
    Role,
    Storage,
    Url,
    events,
    files,
    urls,
)
from stages.predict.rows import with_valid_time

_MOST_DIGESTED_BYTES = 10**9
_BLOCK_BYTES = 1 << 20


class Write(Job):
    """No reader of `url` ever sees half a result. It is written again if it has since been changed or removed."""

    reads_in_place = True

    input: DataStage
    url: Annotated[Url, Role.OPERATIONAL]
    """It ends in `.nc` or `.zarr`."""
    replace: Annotated[bool, Role.OPERATIONAL] = False
    """Put the result in place of whatever is there, in one step."""
    attrs: dict[str, str | int | float] = Field(default_factory=dict)
    """Further attributes of the file, such as `institution`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        files.check_destination(self.url, self.replace)
        return self

    @property
    def destination(self) -> str:
        return self.url

    def identify_sources(self, storage: Storage) -> Any:
        return storage.name_in_keys(self.url)  # as an ordinary field, it would put its own output in its key

    def outputs_stand(self, storage: Storage, details: Mapping[str, Any]) -> bool:
        if (version := self._version(storage)) == details.get("version"):
            return True
        # A copy of the project has other times.
        return bool(version and details.get("digest")) and self._digest(storage) == details["digest"]

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        if urls.contains(context.cache, self.url) or urls.contains(self.url, context.cache):
            raise ConfigError("it would write into the cache", hint="give a place outside it", field="url")
        stored = context.data["input"]
        data = with_valid_time(stored.schema.lazy(stored.open(context.storage)))
        files.write_dataset(data.assign_attrs(self.attrs), self.url, context.storage, self.replace)
        marks = {"version": self._version(context.storage), "digest": self._digest(context.storage)}
        return Outcome(details={"written": urls.redact(self.url), **marks})

    def _version(self, storage: Storage) -> str | None:
        url = self.url if self.url.lower().endswith(files.NETCDF) else f"{self.url}/zarr.json"
        if not storage.exists(url):
            return None
        entry = storage.stat(url)
        return f"{entry.size} {entry.version}"

    def _digest(self, storage: Storage) -> str | None:
        """Of all that it wrote, if that is on a disk and little enough for a plan to read."""
        if not urls.is_local(self.url):
            return None
        entries = [storage.stat(self.url)] if self.url.lower().endswith(files.NETCDF) else storage.walk(self.url)
        if sum(entry.size for entry in entries) > _MOST_DIGESTED_BYTES:
            return None
        hasher = hashlib.sha256()
        for entry in entries:
            hasher.update(f"{entry.url.removeprefix(self.url)} {entry.size}\n".encode())
            with storage.open(entry.url) as file:
                while block := file.read(_BLOCK_BYTES):
                    hasher.update(block)
        return hasher.hexdigest()
