"""One rank's part of writing predictions. A partition is one shard of each variable, and has one writer."""

from __future__ import annotations

import hashlib
import itertools
import math
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pipeline import (
    ArrayGroup,
    BoxReader,
    DataError,
    Fetched,
    Geometry,
    GroupWriter,
    Identities,
    JobContext,
    Predictor,
    Schema,
    ShardFormat,
    Spec,
    Step,
    World,
    __version__,
    events,
    extents,
    forecasts,
)
from stages.coordinates.matching import show
from stages.predict.earlier import Earlier, row_digests
from stages.predict.known import continued, spliced
from stages.predict.rows import digests_url
from stages.trained.job import Inference, Truth
from stages.trained.stores import Ints

_PARTITION_BYTES, _CHUNK_BYTES = 1 << 28, 1 << 20
_FEWEST_PARTITIONS = 16
"""Where there are samples enough, so that ranks share even a small job. The ranks never change the partitions."""


def write(
    inference: Inference,
    context: JobContext,
    world: World,
    path: str,
    members: bool = True,
    truth: Truth | None = None,
    seed: int | None = None,
    probabilities: bool = True,
) -> dict[str, int]:
    """Write the predictions for a job's `data` at `path` in its folder, on all ranks.

    Returns how many samples were `computed`, and how many `reused`: from an earlier result, or from the partitions
    that an interrupted attempt has finished.
    """
    folder, stored = inference.model_folder(context), context.data["data"]
    trained, task = folder.parts(), inference.used_task
    schema, values = _input(context, trained.template, folder.spec().variables, task.known_ahead())
    module, spec = inference.restore(context, world.device, schema)
    sampling = inference.used_sampling(schema)
    seed = inference.training.seed if seed is None else seed
    labels = Identities(schema, sampling)
    step = Step(spec, seed, identify=None if truth else labels.of)  # beside the truth, the draws are those scored
    predictor = Predictor(
        module,
        task,
        step,
        schema,
        stored.chain,
        values,
        trained.time_step,
        world.device,
        truth,
        never_known=trained.never_known_in(schema.template),
        among=schema.index.rows_of(inference.used_split(stored.schema.index)),
        probabilities=probabilities,
    )
    rows, steps = _starts(predictor, inference, context, schema, world, has_truth=truth is not None)
    runner = _Runner(predictor, labels, seed, -(-inference.used_batch_size(schema) // world.size))
    blank = runner.blank(rows, steps)
    if not members and "member" in blank.dims:
        blank = blank.drop_dims("member")
    identity = world.share({} if world.rank else _identity(inference, context, seed))
    blank.attrs = {"Conventions": "CF-1.11", "source": f"chunkline {__version__}", "space": stored.chain.space}
    blank.attrs |= identity
    common = _common_to_rows(context, schema, spec, identity)
    identities = labels.of(rows, None if steps is None else np.zeros_like(rows))
    digests = row_digests(common, schema, values, sampling, task.known_ahead(), rows, identities, world)
    earlier = Earlier(context, blank, digests)
    grid = [rows] if steps is None else [rows, steps]
    partitions = _Partitions.of(blank, tuple(map(len, grid)))
    formats = {str(name): partitions.format_of(array) for name, array in blank.items()}
    writer = GroupWriter(context.storage, context.folder + path, _encoded(blank), formats, str(partitions.axis))
    _write_share(runner, writer, partitions, grid, earlier, context, world)
    computed = sum(world.gather(runner.computed))
    if world.rank == 0:
        if truth is None:
            context.storage.write(digests_url(writer.url, blank), digests.tobytes())
        writer.finish()
    return {"computed": computed, "reused": math.prod(partitions.grid) - computed}


def _common_to_rows(context: JobContext, schema: Schema, spec: Spec, identity: Mapping[str, Any]) -> list[Any]:
    """All that decides a row's predictions, besides its own labels and values."""
    chain, geometry = context.data["data"].chain, Geometry.of(spec)
    # Where tiles cross rows, the model looks beyond each sample's own, so none is taken over from other data.
    crosses_rows = (geometry and geometry.along) or extents.are_tiles(schema.index.coords)
    reach = context.keys["data"] if crosses_rows else None
    return [context.recipe, context.generation, identity, list(chain.records), chain.folders, schema.template, reach]


def _input(
    context: JobContext, trained: xr.Dataset, seen: Sequence[str], known: Sequence[str]
) -> tuple[Schema, ArrayGroup]:
    """The data with blanks for the targets that it lacks, and with the `known` source's rows after its own."""
    stored, group = context.data["data"], context.data["data"].open(context.storage)
    schema = _with_targets(stored.schema, trained, seen)

    def rows_of(name: str) -> BoxReader:
        return group.reader(name) if name in stored.schema.row_variables else _ABSENT

    if "known" not in context.data:
        return schema, schema.group(rows_of)
    further = context.data["known"]
    longer, first = continued(schema, further.schema)
    ahead = further.open(context.storage)
    goes_on = first < further.schema.index.size
    for name in known:
        if goes_on and not np.isfinite(ahead.take(name, {schema.axis: np.array([first])})).any():
            hint = "give `known` every variable that the task knows in advance"
            raise DataError(f"`known` has no values of '{name}' after the data's end", hint=hint, field="known")

    def all_rows_of(name: str) -> BoxReader:
        return spliced(rows_of(name), schema.index.size, ahead.reader(name) if name in known else _ABSENT, first)

    return longer, longer.group(all_rows_of)


def _starts(
    predictor: Predictor, inference: Inference, context: JobContext, schema: Schema, world: World, has_truth: bool
) -> tuple[Ints, Ints | None]:
    """The samples. One that lacks a known variable at some lead is left out, or refused where `known` was given."""
    index, sampling = context.data["data"].schema.index, inference.used_sampling(schema)
    split, known = inference.used_split(index), inference.used_task.known_ahead()
    if has_truth or not known or not sampling.ahead or schema.window_axis != schema.axis:
        return predictor.starts(schema.index.rows_of(split))
    wanted = predictor.starts(index.rows_of(split), complete=False)[0]
    try:
        rows = np.intersect1d(wanted, predictor.starts(schema.index.rows_of(split))[0])
    except DataError:
        rows = wanted[:0]
    if not len(lacking := np.setdiff1d(wanted, rows)):
        return rows, None
    labels = schema.index.coords[schema.axis].values if schema.axis in index.coords else np.arange(index.size)
    count = sampling.ahead[-1] - sampling.seen[-1]
    last = show(labels[lacking[-1] + sampling.seen[-1]])
    message = (
        f"{len(lacking):,} of {len(wanted):,} initial times, the last at {last}, "
        f"lack {', '.join(map(repr, known))} for some of the {count} steps ahead"
    )
    if "known" in context.data and lacking[-1] + sampling.span > index.size:
        hint = f"`known` must go on from the data's end without a gap; with it, the times end at {show(labels[-1])}"
        raise DataError(message, hint=hint, field="known")
    hint = "give `known` a stage that has them beyond the data's end"
    if not len(rows):
        raise DataError(message, hint=hint, field="data")
    if world.rank == 0:
        warnings.warn(f"{message}, and are left out; {hint}", stacklevel=1)
    return rows, None


def _identity(inference: Inference, context: JobContext, seed: int) -> dict[str, Any]:
    """What tells a reader of the predictions which model made them."""
    weights = context.storage.read(inference.model_folder(context).weights_url)
    return {
        "model": inference.training.model.definition()[0].__name__,
        "model_key": context.keys["input"],
        "model_weights_sha256": hashlib.sha256(weights).hexdigest(),
        "seed": seed,
    }


class _Runner:
    """Runs samples so that none depends on which others it is run with.

    A model that draws from the generator of torch, numpy or Python cannot be given one for each sample of a batch. Its
    samples are run one at a time, each after seeding those from its labels.
    """

    def __init__(self, predictor: Predictor, labels: Identities, seed: int, batch_size: int) -> None:
        self._predictor, self._labels, self._seed = predictor, labels, seed
        self.batch_size = batch_size
        self.computed = 0
        self._draws = False

    def blank(self, rows: Ints, steps: Ints | None) -> xr.Dataset:
        before = _random_state()
        blank = self._predictor.blank(rows, steps, by_lead=True)
        self._draws = _random_state() != before
        self.batch_size = 1 if self._draws else self.batch_size
        return blank

    def run(self, rows: Ints, steps: Ints | None) -> Iterator[Mapping[str, xr.DataArray]]:
        if self._draws:
            words = np.random.SeedSequence([self._seed, int(self._labels.of(rows, steps)[0])]).generate_state(4)
            torch.manual_seed(int(words.view(np.uint64)[0]))
            np.random.seed(words)
            random.seed(words.tobytes())
        self.computed += len(rows)
        return (predicted.arrays for predicted in self._predictor.run(rows, steps))


def _random_state() -> bytes:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    of_torch = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpu)]
    return pickle.dumps([of_torch, np.random.get_state(), random.getstate()])


def _earlier_attempts(context: JobContext) -> list[str]:
    """Their folders, the furthest first."""
    paths = [entry.url[len(context.attempts) + 1 :] for entry in context.storage.walk(context.attempts)]
    names = Counter(path.partition("/")[0] for path in paths if "/" in path)  # beside them may lie an old manifest
    return [f"{context.attempts}/{name}" for name, _ in names.most_common() if name != context.attempt]


@dataclass(frozen=True)
class _Partitions:
    axis: Hashable
    """The first of every variable."""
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
        count, leads = math.prod(grid), blank.sizes[forecasts.LEAD] if forecasts.INITIAL in blank.dims else 0
        sizes = [array.nbytes // count for array in blank.values()]
        share = 1 << (-(-count // _FEWEST_PARTITIONS) - 1).bit_length()  # a power of two, which a new day seldom moves
        most = min(_PARTITION_BYTES // max(sum(sizes), 1), share)
        last = min(max(most, 1), grid[-1])
        chunk = min(max(_CHUNK_BYTES * max(leads, 1) // max(*sizes, 1), 1), last)
        box = (*(max(most // last, 1) for _ in grid[:-1]), -(-last // chunk) * chunk)
        return cls(next(iter(blank.values())).dims[0], grid, box, chunk, leads if most else min(leads, 1))

    def corners(self) -> list[tuple[int, ...]]:
        """Where each partition starts in the grid of samples."""
        starts = [range(0, length, size) for length, size in zip(self.grid, self.box, strict=True)]
        return list(itertools.product(*starts))

    def format_of(self, array: xr.DataArray) -> ShardFormat:
        lead = (self.leads,) if self.leads else ()
        rest = array.shape[len(self.grid) + len(lead) :]
        # Levels and members of a large field can be read alone.
        inner = tuple(1 if math.prod(rest[i:]) * 4 > _CHUNK_BYTES and rest[i + 2 :] else n for i, n in enumerate(rest))
        chunks = (*[1] * (len(self.grid) - 1), self.chunk, *[1] * len(lead), *inner)
        return ShardFormat(array.dtype, (*self.box, *lead, *rest), chunks)


def _write_share(
    runner: _Runner,
    writer: GroupWriter,
    partitions: _Partitions,
    grid: list[Ints],
    earlier: Earlier,
    context: JobContext,
    world: World,
) -> None:
    """Write this rank's partitions. One that the earlier result or an interrupted attempt has whole is copied."""
    if world.rank == 0:
        writer.begin()
    path, corners = writer.url.removeprefix(context.folder), partitions.corners()
    attempts = world.share([] if world.rank else _earlier_attempts(context))
    for number in range(world.rank, len(corners), world.size):
        corner = corners[number]
        own = [places[at : at + size] for places, at, size in zip(grid, corner, partitions.box, strict=True)]
        before = earlier.places[corner[0] : corner[0] + partitions.box[0]]
        is_same_shard = np.array_equal(before, corner[0] + np.arange(partitions.box[0]))
        is_taken = is_same_shard and writer.take_over(earlier.url, corner, any_length=True)
        if not is_taken and not any(writer.take_over(attempt + path, corner) for attempt in attempts):
            _write_partition(runner, writer, partitions, corner, own, earlier, before)
        world.emit(events.Progress(context.name, "partitions", min(number + world.size, len(corners)), len(corners)))


def _write_partition(
    runner: _Runner,
    writer: GroupWriter,
    partitions: _Partitions,
    corner: tuple[int, ...],
    own: list[Ints],
    earlier: Earlier,
    before: Ints,
) -> None:
    """`own` has its rows and any steps. `before` says where the earlier result has each of those rows."""
    blank, held, shape = writer.data, max(partitions.leads, 1), tuple(map(len, own))
    rest = {str(name): array.shape[len(shape) + bool(partitions.leads) :] for name, array in blank.items()}
    buffers = {name: np.empty((*shape, held, *rest[name]), blank[name].dtype) for name in rest}

    def copy(first_lead: int) -> None:
        inner = [slice(at, at + size) for at, size in zip(corner[1:], shape[1:], strict=True)]
        inner += [slice(first_lead, first_lead + held)] if partitions.leads else []
        for row, (name, buffer) in itertools.product(np.flatnonzero(before >= 0), buffers.items()):
            buffer[row] = earlier.read(name, int(before[row]), inner).reshape(buffer.shape[1:])

    def flush(first_lead: int) -> None:
        start, length = ([first_lead], [held]) if partitions.leads else ([], [])
        for name, buffer in buffers.items():
            writer.write(name, [*corner, *start, *[0] * len(rest[name])], buffer.reshape(*shape, *length, *rest[name]))

    try:
        if (before >= 0).all():
            for first_lead in range(0, blank.sizes[forecasts.LEAD] if partitions.leads else 1, held):
                copy(first_lead)
                flush(first_lead)
            return
        copy(0)  # where there are several rows, all leads are held
    except (DataError, FileNotFoundError):  # the earlier result is damaged, or is being removed
        before = np.full_like(before, -1)
    fresh = np.nonzero(np.broadcast_to((before < 0).reshape(-1, *[1] * len(shape[1:])), shape))
    for first in range(0, len(fresh[0]), runner.batch_size):
        chosen: tuple[Any, ...] = tuple(along[first : first + runner.batch_size] for along in fresh)
        rows, *steps = (places[along] for places, along in zip(own, chosen, strict=True))
        for lead, arrays in enumerate(runner.run(rows, steps[0] if steps else None)):
            for name, buffer in buffers.items():
                np.moveaxis(buffer, len(shape), 0)[lead % held][chosen] = arrays[name].values
            if first + runner.batch_size >= len(fresh[0]) and (lead + 1) % held == 0:
                flush(lead + 1 - held)


def _nothing(box: tuple[slice, ...]) -> NDArray[Any]:
    return np.full([part.stop - part.start for part in box], np.nan, np.float32)


_ABSENT = Fetched(_nothing, np.dtype(np.float32))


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
