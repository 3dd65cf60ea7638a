"""`ShardedDataset`: shuffled batches from zarr, the same on any number of ranks."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.errors import ConfigError
from pipeline.loader.blocks import Blocks
from pipeline.loader.memory import Recycler
from pipeline.loader.order import BlockShuffle, Order, ResidentOrder, SequentialOrder
from pipeline.loader.pool import Pool
from pipeline.loader.samples import Window, find_samples
from pipeline.loader.schedule import Step, schedule
from pipeline.loader.shuffle import Ints
from pipeline.loader.slots import Slots
from pipeline.loader.source import Source
from pipeline.storage import urls
from pipeline.storage.access import Options, Storage
from pipeline.units import check_batch_size, cores, parse_bytes

Batch = dict[str, torch.Tensor]

ORDER_VERSION = 1
"""Raised whenever the same arguments would give another order."""
_FEWEST_SPARE_SLOTS = 3
_EPOCH, _START, _IN_WORKERS = range(3)


class ShardedDataset(IterableDataset[Batch]):
    """This rank's share of every global batch of an epoch.

    Each sample appears once an epoch across the ranks. Every rank yields the same number of batches;
    the last may be short or empty. A batch maps each variable to a tensor `(batch, window, ...)`, and
    `index` to each sample's first row. `offset` is its first step where time lies inside a row, and
    `origin` its crop's first point, one column for each axis of `crop`.

    Args:
        url: Any zarr group.
        split: Use only the rows with this `split` coordinate.
        variables: By default, all data along the sample axis. Static variables and coordinates may be
            named too; dates arrive as int64 seconds since 1970.
        window: Steps of time in a sample. Without it a sample is one row and has no window axis.
        stride: Steps from the start of one window to that of the next.
        step: Steps from one frame of a window to the next.
        lead: Further frames, these many steps after the window's last.
        crop: Sizes of a random crop, by axis.
        batch_size: Samples in a global batch, across all ranks.
        buffer: The whole job's mixing pool. Data that fit in it are fully shuffled, and decoded once.
        rank, world_size: By default from `torch.distributed`.
        along: The sample axis, where the usual rule would pick another.
        storage: fsspec options by URL prefix.
        threads: Threads that read and decode; by default up to 8 on a disk and 24 on an object store.
        pin_memory: Page-locked batches, for copies to a GPU that overlap with its work.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        split: str | None = None,
        variables: Sequence[str] | None = None,
        window: int | None = None,
        stride: int = 1,
        step: int = 1,
        lead: int | Sequence[int] | None = None,
        crop: Mapping[str, int] | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        buffer: int | str = "2GB",
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        along: str | None = None,
        storage: Options | Storage | None = None,
        threads: int | None = None,
        pin_memory: bool = False,
    ) -> None:
        self.rank, self.world_size = _place_in_world(rank, world_size)
        check_batch_size(batch_size, self.world_size)
        self.batch_size, self.shuffle, self.seed, self.drop_last = batch_size, shuffle, seed, drop_last
        self._buffer, self._threads, self._pin_memory = parse_bytes(buffer), threads, pin_memory
        frames = Window.of(window, stride, step, lead)
        names = [variables] if isinstance(variables, str) else variables
        self._source = Source(Storage(storage), urls.absolute(url), names, along, frames is not None)
        self._samples = find_samples(self._source, split, frames, crop or {})
        self._blocks = Blocks(self._samples, self._source.pooled, batch_size, self._buffer, shuffle)
        self._held = {variable.name: self._source.read_whole(variable) for variable in self._source.held}
        dims = [axis.dim for axis in self._samples.crop]
        self._origin_columns = [dims.index(dim) for dim in crop or ()]
        # Shared, so that `set_epoch` reaches a DataLoader's persistent workers.
        self._shared = torch.zeros(3, dtype=torch.int64).share_memory_()
        self._step = 0
        self._finished_epoch: int | None = None
        self._resident: tuple[Slots, set[int]] | None = None

    @property
    def samples(self) -> int:
        """Samples in an epoch, across all ranks, before `drop_last`."""
        return len(self._samples)

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    def __len__(self) -> int:
        return self.samples // self.batch_size if self.drop_last else -(-self.samples // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. A loaded state's place is kept, if it lies in this epoch."""
        if epoch != self.epoch:
            self._shared[:] = torch.tensor([epoch, 0, 0])
        self._step, self._finished_epoch = int(self._shared[_START]), None

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The place after the last batch taken. It is the same on every rank, and valid for any world size.

        A DataLoader's workers run ahead of the loop, so with them give `step`: the batches of this
        epoch that the loop has taken.
        """
        if step is None and self._shared[_IN_WORKERS]:
            raise ConfigError(
                "a DataLoader's workers are reading this dataset, so it cannot know how far the loop is",
                hint="call state_dict(step=n), with the number of batches of this epoch taken so far",
            )
        return {"epoch": self.epoch, "step": self._step if step is None else step, "order": self._signature()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass begin where `state` was taken."""
        if state.get("order", self._signature()) != self._signature():
            raise ConfigError(
                "this state comes from another sample order, so resuming would repeat and skip samples",
                hint="use the same data, split, window, crop, batch_size, seed and buffer; only the ranks may change",
            )
        if not 0 <= state["step"] <= len(self) or state["epoch"] < 0:
            raise ConfigError(f"step {state['step']} of epoch {state['epoch']} is not in an epoch of {len(self)} steps")
        self._shared[:] = torch.tensor([state["epoch"], state["step"], 0])
        self._step, self._finished_epoch = state["step"], None

    def __iter__(self) -> Iterator[Batch]:
        steps, worker = range(int(self._shared[_START]), len(self)), get_worker_info()
        self._shared[_IN_WORKERS] = worker is not None
        if worker is not None:  # a DataLoader takes from its workers in turn
            return self._pass(steps[worker.id :: worker.num_workers], in_worker=True)
        if self.shuffle and self._finished_epoch == self.epoch:
            warnings.warn("this pass repeats the last one's order: call set_epoch(epoch) before each", stacklevel=2)
        self._shared[_START], self._step = 0, steps.start
        return self._pass(steps, in_worker=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resident": None}

    def _pass(self, steps: range, in_worker: bool) -> Generator[Batch, None, None]:
        epoch, share = self.epoch, self.batch_size // self.world_size
        lanes = range(self.rank * share, (self.rank + 1) * share)
        slots, kept = self._memory(share)
        source, pinned = self._source, self._pin_memory and not in_worker and torch.cuda.is_available()
        recyclers = {v.name: Recycler((share, *slots.sample_shape(v)), v.dtype, pinned) for v in source.pooled}

        def assemble(step: Step, where: Ints) -> Batch:
            batch = {}
            for variable in source.pooled:
                array, batch[variable.name] = recyclers[variable.name].take(len(where))
                slots.gather(variable, where, step, array)
            for variable in source.held:
                batch[variable.name] = torch.from_numpy(slots.pick(variable, self._held[variable.name], step))
            batch["index"] = torch.from_numpy(step.row.copy())
            if self._samples.inside:
                batch["offset"] = torch.from_numpy(step.offset.copy())
            if self._samples.crop:
                batch["origin"] = torch.from_numpy(step.origin[:, self._origin_columns].copy())
            return batch

        _ = source.group  # opened here, once, rather than by each reader
        threads = self._threads or (min(cores(), 8) if urls.is_local(source.url) else 24)
        pool = Pool(slots, schedule(self._order(epoch), steps, lanes), assemble, threads, kept)
        with contextlib.closing(pool.batches()) as batches:
            for number, batch in batches:
                self._step = number + 1
                yield batch
        self._finished_epoch = epoch

    def _order(self, epoch: int) -> Order:
        blocks, share = self._blocks, self.batch_size // self.world_size
        if blocks.resident:
            return ResidentOrder(blocks, self.batch_size, self.seed, epoch, self.shuffle)
        if self.shuffle:
            return BlockShuffle(blocks, self.batch_size, self.seed, epoch)
        # Reading only its own few samples pays unless their edges and chunks outweigh the other ranks' shares.
        widest = max(self._source.pooled, key=lambda variable: variable.bytes_of({}))
        edges = self._samples.span + widest.chunks.get(self._source.window_axis, 1) - 2
        alone = share + edges < self.batch_size
        return SequentialOrder(blocks, self.batch_size, self.seed, epoch, share if alone else None)

    def _memory(self, share: int) -> tuple[Slots, set[int] | None]:
        blocks = self._blocks
        if blocks.resident:
            count = len(blocks.counts) // blocks.blocks_per_cell
            self._resident = self._resident or (Slots(self._source, blocks, count), set())
            return self._resident
        needed = share * blocks.tracks_per_lane + _FEWEST_SPARE_SLOTS
        return Slots(self._source, blocks, max(needed, self._buffer // self.world_size // blocks.slot_bytes)), None

    def _signature(self) -> str:
        samples, blocks = self._samples, self._blocks
        settings = [ORDER_VERSION, self.batch_size, self.shuffle, self.seed, samples.window, samples.crop]
        hasher = hashlib.sha256(repr([*settings, blocks.resident, blocks.tracks_per_lane]).encode())
        for array in (samples.starts, samples.offsets, blocks.counts):
            hasher.update(np.ascontiguousarray(array, dtype="<i8").data)
        return hasher.hexdigest()[:16]


def _place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not joined and world_size is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError(
            "this process is one of several ranks, but has no process group yet, so every rank would read all the data",
            hint="create the dataset after init_process_group, or give rank= and world_size=",
        )
    if world_size is None:
        world_size = torch.distributed.get_world_size() if joined else 1
    if rank is None and world_size > 1 and not joined:
        raise ConfigError(
            f"world_size is {world_size}, but there is no process group to tell the rank", hint="give rank="
        )
    if rank is None:
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank {rank} is not in a world of {world_size}", hint="ranks count from 0")
    return rank, world_size
