"""What the data stages that run a trained model share."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Self

from pydantic import PrivateAttr

from pipeline import ConfigError, Context, Storage, Trained, Transform

_BUILDING = threading.RLock()


class ModelTransform(Transform):
    """New weights give new rows, even from the same recipe."""

    model: Trained

    _home: tuple[Storage, str] | None = PrivateAttr(default=None)

    def bound(self, context: Context) -> Self:
        bound = super().bound(context)
        bound._home = (context.storage, context.folders["model"]) if context.folders else None
        return bound

    @property
    def model_folder(self) -> tuple[Storage, str]:
        """Inside `apply` and `invert`."""
        if self._home is None:
            raise ConfigError("its model has not been trained yet", hint="run this stage, and use its result")
        return self._home


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Building a module draws from torch's one generator. This puts that back, one thread at a time."""
    import torch

    with _BUILDING, torch.random.fork_rng([]):
        yield
