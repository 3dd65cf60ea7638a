"""What the data stages that run a trained model share."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

from pydantic import PrivateAttr, model_validator

from pipeline import ConfigError, Context, ModelFolder, Stage, Surveyor, Trained, Transform

T = TypeVar("T")
_BUILDING = threading.RLock()


class _Loaded(dict[str, Any]):
    """What one process has loaded, by the model's folder. It reaches a worker empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loaded, ()


class ModelTransform(Transform):
    """New weights give new rows, even from the same recipe."""

    model: Trained

    _folder: ModelFolder | None = PrivateAttr(default=None)
    _loaded: _Loaded = PrivateAttr(default_factory=_Loaded)

    def check_model(self) -> None:
        """Refuse a model of the wrong kind."""

    @model_validator(mode="after")
    def _check_known_model(self) -> Self:
        if not self.model.reads_when_planned:
            self.check_model()
        return self

    def inputs(self) -> Mapping[str, Stage]:
        if self.model.reads_when_planned:  # a catalog may name a model that it has yet to publish
            self.check_model()
        return super().inputs()

    def survey(self, surveyor: Surveyor) -> _Loaded:
        return _Loaded()  # the context outlives a partition, which the bound stage does not

    def bound(self, context: Context) -> Self:
        bound = super().bound(context)
        bound._folder = ModelFolder(context.storage, context.folders["model"]) if context.folders else None
        bound._loaded = _Loaded() if context.survey is None else context.survey
        return bound

    def loaded(self, load: Callable[[ModelFolder], T]) -> T:
        """Inside `apply` and `invert`: what `load` makes of the model's folder. It is called once in a process."""
        if self._folder is None:
            raise ConfigError("its model has not been trained yet", hint="run this stage, and use its result")
        with building():
            if self._folder.url not in self._loaded:
                self._loaded[self._folder.url] = load(self._folder)
        made: T = self._loaded[self._folder.url]
        return made


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Building a module draws from torch's one generator. This puts that back, one thread at a time."""
    import torch

    with _BUILDING, torch.random.fork_rng([]):
        yield
