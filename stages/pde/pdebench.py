"""`write_pdebench`: trajectories as one HDF5 file in PDEBench's grouped layout."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field

from pipeline import ConfigError, DataStage, Job, JobContext, Outcome, Schema, axes, events, urls
from stages.pde.simulate import VARIABLE, Simulate


class WritePDEBench(Job):
    """Writes a group for each trajectory, with `data` (time, *space, channel), `grid/{t,x,y}` and a `config`.

    The stage's JSON has the file's URL as `file`. One trajectory at a time is in memory.
    """

    reads_in_place = True

    input: DataStage
    """A stage with `data(sample, time, *space, channel)`, such as `simulate`."""
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "2D_diff-react_NA_NA.h5"
    """Of the file, in the stage's folder."""

    def check(self, schemas: Mapping[str, Schema]) -> None:
        variable = schemas["input"].row_variables.get(VARIABLE)
        if variable is None or variable.ndim < 4 or (variable.dims[1], variable.dims[-1]) != (axes.TIME, "channel"):
            found = f"its axes are {variable.dims}" if variable is not None else "there is no such variable"
            message = f"PDEBench's layout holds {VARIABLE}(sample, time, *space, channel), and {found}"
            raise ConfigError(message, hint="give the output of `simulate`, or use `rename`", field="input")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        url = f"{context.folder}/{self.name}"
        if urls.is_local(url):
            os.makedirs(context.folder, exist_ok=True)
            self._write(url, context, emit)
            with open(url, "r+b") as file:  # the manifest must not reach the disk first
                os.fsync(file.fileno())
        else:  # HDF5 seeks while it writes, which an object store cannot
            with tempfile.TemporaryDirectory(prefix="chunkline-") as folder:
                self._write(draft := f"{folder}/{self.name}", context, emit)
                system, path = context.storage.filesystem(url)
                context.storage.attempt("write", url, lambda: system.put_file(draft, path))
        return Outcome({"samples": context.data["input"].schema.index.size}, {"file": urls.redact(url)})

    def _write(self, path: str, context: JobContext, emit: events.Listener) -> None:
        import h5py
        import yaml

        stored = context.data["input"]
        schema, group = stored.schema, stored.open(context.storage)
        dims, shape = schema.template[VARIABLE].dims, schema.template[VARIABLE].shape[1:]
        grid = {"t" if dim == axes.TIME else str(dim): schema.template[dim].values for dim in dims[1:-1]}
        simulation = self.input if isinstance(self.input, Simulate) else None
        first = simulation.seed if simulation else 0
        seeds = range(first, first + schema.index.size)
        digits = max(len(str(seeds[-1])), 4)  # readers sort the names as text
        with h5py.File(path, "w") as file:
            for row, seed in enumerate(seeds):
                sample = file.create_group(f"{seed:0{digits}d}")
                values = group.read(VARIABLE, (slice(row, row + 1), *(slice(0, n) for n in shape)))[0]
                sample.create_dataset(
                    VARIABLE, data=values, dtype=np.float32, chunks=(1, *shape[1:]), compression="lzf"
                )
                for name, labels in grid.items():
                    sample.create_dataset(f"grid/{name}", data=labels, dtype=np.float32)
                sample.attrs["config"] = yaml.safe_dump(_config(simulation, seed))
                emit(events.Progress(context.name, "trajectories", row + 1, len(seeds)))


def _config(simulation: Simulate | None, seed: int) -> dict[str, object]:
    if simulation is None:
        return {"written_by": "chunkline"}
    fields = {name: getattr(simulation, name) for name in ("cells", "duration", "frames", "du", "dv", "k", "max_step")}
    return {"simulated_by": "chunkline", "seed": seed, **fields}
