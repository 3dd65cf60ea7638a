"""`ShardedDataset`: shuffled batches from zarr, the same on any number of ranks."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import operator
import os
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from pipeline.arrays.boxes import HELD_BYTES
from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Sampling, whole
from pipeline.batch_sizes import BatchSize, check_batch_size, check_plain
from pipeline.core.tables import BFLOAT16
from pipeline.errors import ConfigError, suggest
from pipeline.loader.epochs import Batch, Epochs
from pipeline.loader.mixture import Mixable, Mixture
from pipeline.loader.opening import open_group
from pipeline.loader.order.by_row import blocks_of
from pipeline.loader.order.lanes import Order, ResidentOrder, SequentialOrder, shuffled
from pipeline.loader.order.samples import find_samples
from pipeline.loader.order.schedule import Bundle
from pipeline.loader.pool.assembly import Assembler, place_entries, uploader
from pipeline.loader.pool.holding import Holding
from pipeline.loader.pool.rolling import Copy, Pool
from pipeline.loader.pool.seating import Seating, can_seat
from pipeline.loader.pool.shared import shared_name
from pipeline.loader.pool.slots import Slots
from pipeline.loader.variables import GROUP, Variables
from pipeline.storage.access import Options, Storage
from pipeline.storage.quota import DiskCache
from pipeline.units import cores, parse_bytes

if TYPE_CHECKING:
    from pipeline.graph.data import DataStage
    from pipeline.loader.order.sampled import Sampled
    from pipeline.loader.sampler import Sampler

__all__ = ["Batch", "ShardedDataset"]

ORDER_VERSION = 1
"""Raised whenever the same arguments would give another order."""
_FEWEST_SPARE_SLOTS = 3
_NOTABLE_WASTE = 3
_SAMPLED_STEPS_AHEAD = 64
_DISK_THREADS, _REMOTE_THREADS = 8, 24
_FLOATS: dict[str, np.dtype[Any]] = {"float32": np.dtype("f4"), "float16": np.dtype("f2"), "bfloat16": BFLOAT16}


@dataclass(frozen=True)
class _Workspace:
    process: int
    share: int
    holding: Holding
    assembler: Assembler


class ShardedDataset(Mixable):
    """This rank's share of every global batch of an epoch.

    Each sample appears once an epoch across the ranks. Every rank yields the same number of batches;
    the last may be short or empty. A batch maps each variable to a tensor `(batch, window, ...)`, and
    `index` to each sample's first row. `offset` is its first step where time lies inside a row, and
    `origin` its crop's first point, one column for each axis of `crop`.

    Args:
        url: Any zarr group, or a data stage; in a job, also what `StoredData.open` gives. A stage is applied as it
            is read, and only what it cannot do without is stored.
        cache: Where a stage keeps that, and its statistics; by default as for `run`.
        split: Use only the rows with this `split` coordinate.
        variables: By default, all data along the sample axis. Static variables and coordinates may be
            named too; dates arrive as int64 seconds since 1970.
        window: Steps of time in a sample. Without it a sample is one row and has no window axis.
        stride: Steps from the start of one window to that of the next.
        step: Steps from one frame of a window to the next.
        lead: Further frames, these many steps after the window's last.
        crop: Sizes of a random crop, by axis. Where rows differ in shape, it stays inside each one's own.
        favour: Draws a share of the shuffled crops around the cells of a mask's classes:
            `{"variable": "labels", "share": 0.33, "ignore": [0]}`, or just the name.
        batch_size: Samples in a global batch, across all ranks.
        sampler: Draws the batches instead of the shuffle. Then they may differ in size and repeat
            samples, and `batch_size` may be whatever the sampler takes.
        buffer: The whole job's mixing pool. Data that fit in it are fully shuffled, and are decoded and
            kept once on each machine.
        rank, world_size: By default from `torch.distributed`.
        along: The sample axis, where the usual rule would pick another.
        storage: fsspec options by URL prefix.
        threads: Threads that read and decode; by default up to 8 on a disk and 24 on an object store.
        disk_cache: A local folder that keeps what is read from a remote store, for later epochs and runs.
        disk_cache_size: The most that it may hold, such as "200GB". What does not fit is downloaded each epoch.
        dtype: `bfloat16` or `float16`, for data that would be float32. It halves the memory, and keeps the order.
        pin_memory: Page-locked batches, where there is a GPU, for your own `non_blocking` copies.
        device: Deliver batches on this device. Copies to a GPU overlap with the step before.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | ArrayGroup | DataStage,
        *,
        cache: str | os.PathLike[str] | None = None,
        split: str | None = None,
        variables: Sequence[str] | None = None,
        window: int | None = None,
        stride: int = 1,
        step: int = 1,
        lead: int | Sequence[int] | None = None,
        crop: Mapping[str, int] | None = None,
        favour: str | Mapping[str, Any] | None = None,
        batch_size: BatchSize = 32,
        shuffle: bool = True,
        sampler: Sampler | Mapping[str, Any] | None = None,
        seed: int = 0,
        buffer: int | str = "2GB",
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        along: str | None = None,
        storage: Options | Storage | None = None,
        threads: int | None = None,
        disk_cache: str | os.PathLike[str] | None = None,
        disk_cache_size: int | str | None = None,
        dtype: str | torch.dtype = "float32",
        pin_memory: bool = False,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(bool(shuffle))
        self.rank, self.world_size = _place_in_world(rank, world_size)
        self.sampler: Sampler | None = None
        if sampler is not None:  # components bring xarray, which would cost every rank half a second and 50 MB
            from pipeline.loader.order.sampled import Sampled
            from pipeline.loader.sampler import Sampler

            self.sampler = Sampler.model_validate(sampler)
        asked, seed = _batch_size(batch_size), whole("seed", seed, least=0)
        if self.sampler is None:
            check_batch_size(check_plain(asked), self.world_size)
        elif drop_last or not shuffle:
            other = "drop_last" if drop_last else "shuffle=False"
            raise ConfigError(f"a sampler decides the batches, so {other} cannot apply", hint="leave one of them out")
        self.batch_size = 1 if self.sampler else check_plain(asked)
        """With a sampler, the largest of the first epoch."""
        self.seed, self.drop_last = seed, drop_last
        self._sampled: Sampled | None = None
        self._threads = None if threads is None else whole("threads", threads)
        self._buffer, self._crop_order = parse_bytes(buffer), list(crop or ())
        self._device, self._pin_memory = torch.device(device or "cpu"), pin_memory
        sampling = Sampling.of(
            {"variables": variables, "window": window, "stride": stride, "step": step, "lead": lead, "crop": crop}
            | {"along": along, "favour": favour}
        )
        group = open_group(url, cache, storage, DiskCache.of(disk_cache, disk_cache_size), self)
        self._variables = Variables(group, sampling, _float_type(dtype))
        self._samples = find_samples(self._variables, split, sampling)
        self._variables.watch_rows(self._samples.rows)
        if not len(self):
            raise ConfigError(f"drop_last leaves no batch: there are {self.samples} samples", hint="lower batch_size")
        self._blocks = blocks_of(self._samples, self._variables.pooled, self.batch_size, self._buffer, shuffle)
        if self.sampler:
            if not self._blocks.resident:  # a sampler may ask for any sample next, so blocks are as small as can be
                self._blocks = blocks_of(self._samples, self._variables.pooled, 1, 1, shuffle)
            self._sampled = Sampled(self.sampler, self._variables, self._blocks, asked, seed)
            self.batch_size = self._sampled.largest
        elif self._blocks.waste >= _NOTABLE_WASTE and not self.rank and self._buffer > 1:  # 1 asks for no pool
            waste, ample = self._blocks.waste, math.ceil(self._blocks.ample_buffer / 1e6)
            warnings.warn(
                f"the buffer cannot hold a band of crops for each sample of a batch, so {waste:.0f} times the data "
                f"are read: set buffer to {ample}MB, which the ranks share",
                stacklevel=2,
            )
        for caveat in [] if self.rank else self._variables.caveats():
            warnings.warn(caveat, stacklevel=2)
        self._held = {variable.name: self._variables.read_whole(variable) for variable in self._variables.held}
        self._idle: list[_Workspace] = []
        self._shared_as = shared_name(f"{group.url} {self.layout} {self.signature()}", self.rank, self.world_size)

    @staticmethod
    def mix(
        datasets: Sequence[ShardedDataset],
        weights: Sequence[float],
        *,
        steps: int | None = None,
        seed: int = 0,
        blend: bool = True,
    ) -> Epochs:
        """Several datasets as one, whose batches come from each in proportion to its weight.

        It is deterministic and resumable on any number of ranks, but not exactly-once: each dataset
        goes through its own epochs at its own pace. A batch's `source` is each sample's dataset.

        Args:
            steps: Batches in an epoch; by default as many as the datasets have together.
            blend: Mix the datasets within batches. With False each batch comes whole from one of
                them, so they may differ in shapes and in batch size.
        """
        return Mixture(datasets, weights, steps, seed, blend)

    @property
    def samples(self) -> int:
        """Samples in an epoch, across all ranks, before `drop_last`."""
        return len(self._samples)

    @property
    def layout(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of one sample of each entry of a batch."""
        variables = [*self._variables.pooled, *self._variables.held]
        found = {v.name: (_type_name(v.delivered), self._samples.shape_of(v)) for v in variables}
        found |= {name: ("int64", shape) for name, shape in place_entries(self._samples).items()}
        return found | ({GROUP: ("int64", ())} if self._sampled and self._sampled.groups is not None else {})

    def __len__(self) -> int:
        if self._sampled:
            return self._sampled.steps
        return self.samples // self.batch_size if self.drop_last else -(-self.samples // self.batch_size)

    def __repr__(self) -> str:
        entries = ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in self.layout.items())
        return f"<ShardedDataset of {self.samples:,} samples in {len(self):,} batches; {entries}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": []}

    def batches(self, epoch: int, steps: range) -> Generator[Batch, None, None]:
        listed = self._sampled.order(epoch, self.rank, self.world_size) if self._sampled else None
        groups = self._sampled.groups if self._sampled else None
        share = listed.batch_size if listed else self.batch_size // self.world_size
        in_worker = get_worker_info() is not None
        if in_worker and self._device.type != "cpu":
            raise ConfigError("a DataLoader's workers cannot fill a GPU", hint="use num_workers=0, which is faster too")
        lanes = range(share) if listed else self._lanes
        order, local = listed or self._order(epoch), not self._variables.is_remote
        needed = 0 if self._blocks.resident else order.open_pieces(lanes)
        # Kept between epochs, since fresh pages cost as much as decoding into them. A fork starts afresh.
        self._idle = [
            space
            for space in self._idle
            if space.process == os.getpid() and space.share >= share and space.holding.count >= needed
        ]
        space = self._idle.pop() if self._idle else self._workspace(share, needed, in_worker)
        start = uploader(self._device)

        def assemble(bundle: Bundle) -> tuple[list[Copy], Callable[[], list[Callable[[], Batch]]]]:
            copies, gathered = space.assembler.assemble(space.holding, bundle)

            def finish() -> list[Callable[[], Batch]]:
                batches = gathered()
                if listed and groups is not None:
                    for step, batch in zip(bundle.steps, batches, strict=True):
                        batch[GROUP] = torch.from_numpy(groups[listed.at(step)])
                return list(map(start, batches))

            return copies, finish

        readers = self._copiers if local else self._remote_readers
        threads = readers if local else readers + self._copiers  # a remote reader mostly waits
        pool = Pool(space.holding, space.holding.plan(order, steps, lanes), assemble, threads, readers)
        try:
            with contextlib.closing(pool.batches()) as started:
                yield from map(operator.call, started)
        finally:
            if pool.finished:
                space.holding.end_pass()
                self._idle = [space]

    @property
    def _lanes(self) -> range:
        share = self.batch_size // self.world_size
        return range(self.rank * share, (self.rank + 1) * share)

    @property
    def _copiers(self) -> int:
        """Threads that keep a core busy."""
        return self._threads or min(cores(), _DISK_THREADS)

    @property
    def _remote_readers(self) -> int:
        """Fewer where chunks must be downloaded whole, so that their replies take about a quarter of the buffer."""
        if self._threads or self._variables.reply_bytes <= HELD_BYTES:
            return self._threads or _REMOTE_THREADS
        affordable = self._buffer // self.world_size // 4 // self._variables.reply_bytes
        return min(max(affordable, self._copiers), _REMOTE_THREADS)

    def _order(self, epoch: int) -> Order:
        blocks, share = self._blocks, self.batch_size // self.world_size
        if self.shuffle:
            return shuffled(blocks, self.batch_size, self.seed, epoch, self._lanes)
        if blocks.resident:
            return ResidentOrder(blocks, self.batch_size, self.seed, epoch, shuffle=False)
        # Reading only its own few samples pays unless their edges and chunks outweigh the other ranks' shares.
        widest = max(self._variables.pooled, key=lambda variable: variable.bytes_of({}))
        edges = self._samples.span + widest.chunks.get(self._variables.window_axis, 1) - 2
        alone = share + edges < self.batch_size
        return SequentialOrder(blocks, self.batch_size, self.seed, epoch, share if alone else None)

    def _workspace(self, share: int, needed: int, in_worker: bool) -> _Workspace:
        blocks = self._blocks
        if blocks.resident:
            count = len(blocks.counts) // blocks.blocks_per_cell
        else:
            needed += _FEWEST_SPARE_SLOTS
            count = max(needed, self._buffer // self.world_size // blocks.slot_bytes)
            if self._sampled:  # its slots mix nothing; they only read ahead
                count = min(count, max(needed, share * _SAMPLED_STEPS_AHEAD))
        pinned = (self._pin_memory or self._device.type == "cuda") and not in_worker and torch.cuda.is_available()
        assembler = Assembler(
            self._variables, self._samples, self._held, self._crop_order, share, self._copiers, pinned
        )
        room = self._variables, blocks, count, assembler.recyclers, assembler.longest
        # Seating would make the whole pool page-locked, and torch rounds such memory up to powers of two.
        if can_seat(self._variables, blocks) and not pinned:
            return _Workspace(os.getpid(), share, Seating(*room), assembler)
        is_shared = blocks.resident and (self.world_size > 1 or in_worker)
        return _Workspace(os.getpid(), share, Slots(*room, self._shared_as if is_shared else None), assembler)

    def _stagger(self, staggered: bool) -> None:
        self._blocks.stagger(staggered and self.shuffle)
        self._idle = []
        vars(self).pop("_signature", None)

    def signature(self) -> str:
        return self._signature

    @functools.cached_property
    def _signature(self) -> str:
        samples, blocks = self._samples, self._blocks
        # Checkpoints hold this, so its text must stay as it is for as long as the order does.
        settings = [ORDER_VERSION, self.batch_size, self.shuffle, self.seed, samples.order_text()]
        settings += [blocks.resident, blocks.tracks_per_lane, blocks.lanes_per_track]
        settings += [repr(self._sampled.digest)] if self._sampled else []
        settings += ["staggered"] if blocks.staggered else []
        hasher = hashlib.sha256(f"[{', '.join(map(str, settings))}]".encode())
        for array in (samples.starts, samples.offsets, blocks.counts):
            hasher.update(np.ascontiguousarray(array, dtype="<i8").data)
        return hasher.hexdigest()[:16]


def _float_type(given: str | torch.dtype) -> np.dtype[Any]:
    if (name := str(given).removeprefix("torch.")) not in _FLOATS:
        raise ConfigError(f"batches cannot be delivered as {name}", hint=suggest(name, _FLOATS, "types"), field="dtype")
    return _FLOATS[name]


def _type_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def _batch_size(given: Any) -> BatchSize:
    if isinstance(given, list | tuple):
        return tuple(whole("batch_size", size) for size in given)
    return given if isinstance(given, str) else whole("batch_size", given)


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
    return int(rank), int(world_size)
