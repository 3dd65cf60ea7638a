"""Making a user's optimizers and schedulers again, for another model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from pipeline.errors import ConfigError


class RecordedOptimizers:
    """Records any nest of lists and dicts of optimizers and schedulers, as they are now, with parameters by name."""

    def __init__(self, model: torch.nn.Module, nest: Any) -> None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._optimizers = list(dict.fromkeys(_optimizers_in(nest)))
        if not self._optimizers:
            raise ConfigError("there is no optimizer to rebuild", hint="give one that was made for the model")
        self._groups = []
        for optimizer in self._optimizers:
            if any(id(tensor) not in names for group in optimizer.param_groups for tensor in group["params"]):
                hint = "make it from the parameters of the model that is given with it"
                raise ConfigError(f"{type(optimizer).__name__} holds a parameter that the model lacks", hint=hint)
            groups = [{**group, "params": [names[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
            self._groups.append(copy.deepcopy(groups))
        self._nest = copy.deepcopy(nest, {id(optimizer): optimizer for optimizer in self._optimizers})

    def build(self, model: torch.nn.Module, renamed: Mapping[str, str]) -> tuple[Any, Optimizer]:
        """The nest for `model`, and its first optimizer."""
        parameters, built = dict(model.named_parameters(remove_duplicate=False)), {}

        def find(name: str) -> torch.Tensor:
            if renamed.get(name, name) not in parameters:
                hint = f"give its new name: bind_model(model, {{'{name}': ...}})"
                raise ConfigError(f"the model has no parameter '{renamed.get(name, name)}'", hint=hint)
            return parameters[renamed.get(name, name)]

        for old, recorded in zip(self._optimizers, self._groups, strict=True):
            groups = [{**copy.deepcopy(group), "params": list(map(find, group["params"]))} for group in recorded]
            accepted = inspect.signature(type(old)).parameters
            new = type(old)(
                [dict(group) for group in groups], **{k: v for k, v in old.defaults.items() if k in accepted}
            )
            # A scheduler wraps its optimizer's step when it is made, and warns later if it finds that undone.
            torch.optim.lr_scheduler.LambdaLR(new, lambda _: 1.0)
            for group, settings in zip(new.param_groups, groups, strict=True):
                group.update(settings)
            built[id(old)] = new
        return copy.deepcopy(self._nest, dict(built)), built[id(self._optimizers[0])]


def _optimizers_in(nest: Any) -> Iterator[Optimizer]:
    if isinstance(nest, Optimizer):
        yield nest
    elif isinstance(nest, Mapping | list | tuple):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _optimizers_in(item)
    elif hasattr(nest, "optimizer"):
        yield nest.optimizer
