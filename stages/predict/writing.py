"""One rank's part of writing predictions. A partition is one shard of each variable, and has one writer."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pipeline import (
    BoxReader,
    Fetched,
    GroupWriter,
    JobContext,
    Predictor,
    Schema,
    ShardFormat,
    Step,
    World,
    __version__,
    events,
)
from stages.trained.job import Inference, Truth
from stages.trained.stores import Ints

_PARTITION_BYTES, _CHUNK_BYTES = 1 << 28, 1 << 20
_FEWEST_PARTITIONS = 16
"""Where there are samples enough, so that ranks share even a small job. The ranks never change the partitions."""


def write(
    inference: Inference, context: JobContext, world: World, path: str, members: bool = True, truth: Truth | None = None
) -> int:
    """Write the predictions for a job's `data` at `path` in its folder, on all ranks. Returns the count of samples.

    The partitions that an interrupted attempt has finished are taken over.
    """
    folder, stored = inference.model_folder(context), context.data["data"]
    trained, group = folder.parts(), stored.open(context.storage)
    schema = _with_targets(stored.schema, trained.template, folder.spec().variables)

    def rows_of(name: str) -> BoxReader:
        return group.reader(name) if name in stored.schema.row_variables else Fetched(_nothing, np.dtype(np.float32))

    module, spec = inference.restore(context, world.device, schema)
    task, step = inference.used_task, Step(spec, inference.training.seed)
    values = schema.group(rows_of)
    predictor = Predictor(module, task, step, schema, stored.chain, values, trained.time_step, world.device, truth)
    rows, steps = predictor.starts(schema.index.rows_of(inference.used_split(schema.index)))
    blank = predictor.blank(rows, steps, by_lead=True)
    if not members and "member" in blank.dims:
        blank = blank.drop_dims("member")
    blank.attrs = {
        "Conventions": "CF-1.11",
        "source": f"chunkline {__version__}",
        "space": stored.chain.space,
    }
    grid = [rows] if steps is None else [rows, steps]
    partitions = _Partitions.of(blank, tuple(map(len, grid)))
    formats = {str(name): partitions.format_of(array) for name, array in blank.items()}
    writer = GroupWriter(context.storage, context.folder + path, _encoded(blank), formats)
    if world.rank == 0:
        writer.begin()
    corners = list(
        itertools.product(*(range(0, n, size) for n, size in zip(partitions.grid, partitions.box, strict=True)))
    )
    batch_size = -(-inference.used_batch_size(schema) // world.size)
    earlier = world.share([] if world.rank else _earlier_attempts(context))
    for number in range(world.rank, len(corners), world.size):
        if not any(writer.take_over(attempt + path, corners[number]) for attempt in earlier):
            torch.manual_seed(step.seed + number)  # for a model that draws its members
            own = [
                places[at : at + size] for places, at, size in zip(grid, corners[number], partitions.box, strict=True)
            ]
            _write_partition(predictor, writer, blank, partitions, corners[number], own, batch_size)
        world.emit(events.Progress(context.name, "partitions", min(number + world.size, len(corners)), len(corners)))
    world.gather(None)
    if world.rank == 0:
        writer.finish()
    return math.prod(partitions.grid)


def _earlier_attempts(context: JobContext) -> list[str]:
    """Their folders, the furthest first."""
    paths = [entry.url[len(context.attempts) + 1 :] for entry in context.storage.walk(context.attempts)]
    names = Counter(path.partition("/")[0] for path in paths if "/" in path)  # beside them may lie an old manifest
    return [f"{context.attempts}/{name}" for name, _ in names.most_common() if name != context.attempt]


@dataclass(frozen=True)
class _Partitions:
    grid: tuple[int, ...]
    """The samples: rows, and any first steps within each."""
    box: tuple[int, ...]
    """Those of a partition."""
    chunk: int
    """Those of a chunk, along the last of these axes."""
    leads: int
    """Those of a shard: all, or one where a single forecast is too large to hold. 0 without that axis."""

    @classmethod
    def of(cls, blank: xr.Dataset, grid: tuple[int, ...]) -> _Partitions:
        count, leads = math.prod(grid), blank.sizes["lead"] if "init_time" in blank.dims else 0
        sizes = [array.nbytes // count for array in blank.values()]
        most = min(_PARTITION_BYTES // max(sum(sizes), 1), -(-count // _FEWEST_PARTITIONS))
        last = min(max(most, 1), grid[-1])
        chunk = min(max(_CHUNK_BYTES * max(leads, 1) // max(*sizes, 1), 1), last)
        box = (*(max(most // last, 1) for _ in grid[:-1]), -(-last // chunk) * chunk)
        return cls(grid, box, chunk, leads if most else min(leads, 1))

    def format_of(self, array: xr.DataArray) -> ShardFormat:
        lead = (self.leads,) if self.leads else ()
        rest = array.shape[len(self.grid) + len(lead) :]
        # Levels and members of a large field can be read alone.
        inner = tuple(1 if math.prod(rest[i:]) * 4 > _CHUNK_BYTES and rest[i + 2 :] else n for i, n in enumerate(rest))
        chunks = (*[1] * (len(self.grid) - 1), self.chunk, *[1] * len(lead), *inner)
        return ShardFormat(array.dtype, (*self.box, *lead, *rest), chunks)


def _write_partition(
    predictor: Predictor,
    writer: GroupWriter,
    blank: xr.Dataset,
    partitions: _Partitions,
    corner: tuple[int, ...],
    own: list[Ints],
    batch_size: int,
) -> None:
    places = [grid.ravel() for grid in np.meshgrid(*own, indexing="ij")]
    count, held, shape = len(places[0]), max(partitions.leads, 1), tuple(map(len, own))
    rest = {str(name): array.shape[len(shape) + bool(partitions.leads) :] for name, array in blank.items()}
    buffers = {name: np.empty((count, held, *rest[name]), blank[name].dtype) for name in rest}
    for first in range(0, count, batch_size):
        rows, *steps = (column[first : first + batch_size] for column in places)
        for lead, predicted in enumerate(predictor.run(rows, steps[0] if steps else None)):
            for name, buffer in buffers.items():
                buffer[first : first + batch_size, lead % held] = predicted.arrays[name].values
                if first + batch_size >= count and (lead + 1) % held == 0:
                    start, length = ([lead + 1 - held], [held]) if partitions.leads else ([], [])
                    values = buffer.reshape(*shape, *length, *rest[name])
                    writer.write(name, [*corner, *start, *[0] * len(rest[name])], values)


def _nothing(box: tuple[slice, ...]) -> NDArray[Any]:
    return np.full([part.stop - part.start for part in box], np.nan, np.float32)


def _with_targets(schema: Schema, trained: xr.Dataset, seen: Sequence[str]) -> Schema:
    """New data need not have what is to be predicted. The task is given NaN for it, shaped as in training."""
    template, axis = schema.template, schema.axis
    for name, like in trained.data_vars.items():
        if name not in template.variables and name not in seen and axis in like.dims:
            shape = [template.sizes.get(dim, size) for dim, size in like.sizes.items()]
            coords = {n: c.variable for n, c in like.coords.items() if not set(c.dims) & set(template.dims)}
            blank = xr.Variable(like.dims, np.zeros(shape, np.float32), like.attrs)
            template = template.assign({name: blank}).assign_coords(coords)
    return Schema(schema.index, template)


def _encoded(blank: xr.Dataset) -> xr.Dataset:
    """As CF wants it: variables name their coordinates, which have no fill value, and nothing that is not there."""
    for name, variable in blank.variables.items():
        variable.attrs = {
            key: value
            for key, value in variable.attrs.items()
            if key not in ("bounds", "grid_mapping", "ancillary_variables", "cell_measures") or value in blank.variables
        }
        if name in blank.coords:
            variable.encoding["_FillValue"] = None
        elif labels := [str(label) for label in blank[name].coords if label not in blank.dims]:
            variable.attrs["coordinates"] = " ".join(sorted(labels))
    return blank
