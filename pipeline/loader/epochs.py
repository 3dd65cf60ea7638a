"""What every dataset of batches shares: epochs, a place to resume from, and a DataLoader's workers."""

from __future__ import annotations

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.arrays.sampling import whole
from pipeline.errors import ConfigError

Batch = dict[str, torch.Tensor]

_EPOCH, _START, _IN_WORKERS = range(3)


class Epochs(IterableDataset[Batch]):
    """Batches that are a pure function of the epoch and the step, which are therefore all of its state."""

    def __init__(self, shuffle: bool) -> None:
        self.shuffle = shuffle
        # Shared, so that `set_epoch` reaches a DataLoader's persistent workers.
        self._shared = torch.zeros(3, dtype=torch.int64).share_memory_()
        self._step = 0
        self._finished_epoch: int | None = None

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # a copy's is its own

    @abstractmethod
    def __len__(self) -> int:
        """Batches in an epoch; the same on every rank."""

    @abstractmethod
    def batches(self, epoch: int, steps: range) -> Generator[Batch, None, None]:
        """This rank's batches at some steps of an epoch. It changes no state."""

    @abstractmethod
    def signature(self) -> str:
        """Differs between datasets whose orders differ."""

    @abstractmethod
    def _stagger(self, staggered: bool) -> None:
        """Choose between the two ways to place crops. A checkpoint of format 1 may have them side by side."""

    def follows(self, signature: str) -> bool:
        """Take up the order that a signature names, if that is one of this dataset's."""
        if signature != self.signature():
            for staggered in (False, True):
                self._stagger(staggered)
                if signature == self.signature():
                    break
        return signature == self.signature()

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. A loaded state's place is kept, if it lies in this epoch."""
        if whole("epoch", epoch, least=0) != self.epoch:
            self._shared[:] = torch.tensor([epoch, 0, 0])
        elif self._shared[_IN_WORKERS]:  # they have used the loaded place, and cannot say so themselves
            self._shared[_START:] = 0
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
        return {"epoch": self.epoch, "step": self._step if step is None else int(step), "order": self.signature()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass begin where `state` was taken."""
        if "order" in state and not self.follows(state["order"]):
            raise ConfigError(
                "this state comes from another sample order, so resuming would repeat and skip samples",
                hint="use the same data, split, window, crop, batch_size, seed and buffer; only the ranks may change",
            )
        if not 0 <= state["step"] <= len(self) or state["epoch"] < 0:
            raise ConfigError(f"step {state['step']} of epoch {state['epoch']} is not in an epoch of {len(self)} steps")
        self._shared[:] = torch.tensor([state["epoch"], state["step"], 0])
        self._step, self._finished_epoch = state["step"], None

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("this dataset yields whole batches, in its own order: loop over it, or call next(iter(data))")

    def __iter__(self) -> Iterator[Batch]:
        steps, worker = range(int(self._shared[_START]), len(self)), get_worker_info()
        self._shared[_IN_WORKERS] = worker is not None
        if worker is not None:  # a DataLoader takes from its workers in turn
            return self.batches(self.epoch, steps[worker.id :: worker.num_workers])
        if self.shuffle and self._finished_epoch == self.epoch:
            warnings.warn("this pass repeats the last one's order: call set_epoch(epoch) before each", stacklevel=2)
        return self._counted(self.epoch, steps)

    def _counted(self, epoch: int, steps: range) -> Iterator[Batch]:
        self._shared[_START], self._step = 0, steps.start  # only now, since an iterator may never be used
        with contextlib.closing(self.batches(epoch, steps)) as batches:
            for step, batch in zip(steps, batches, strict=True):
                self._step = step + 1
                yield batch
        self._finished_epoch = epoch
