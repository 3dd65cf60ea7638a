"""The task `supervised`: these variables in, those out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from pipeline import ConfigError, Loss, Prediction, Schema, Spec, Step, Task, axes, suggest
from stages.losses import SquaredError

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Supervised(Task):
    """A sample is a row. The model is called with one tensor `(batch, ...)` for each input, in their order.

    It returns one for each target, shaped as that is: a tensor, a tuple, or a dict by name. NaN reaches it
    as 0, and never enters the loss. `spec.shape` is the first input's. `spec.extras` has every variable's `shapes`
    and `dims`, and as `grid` the axes that all targets share, but for levels.
    """

    inputs: Annotated[tuple[str, ...], Field(min_length=1)]
    targets: Annotated[tuple[str, ...], Field(min_length=1)]
    loss: Loss = SquaredError()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.targets)) < len(self.targets):
            raise ConfigError("a target is listed twice", hint="remove one", field="targets")
        return self

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        return {"variables": list(dict.fromkeys([*self.inputs, *self.targets]))}

    def spec(self, schema: Schema) -> Spec:
        variables, sizes = schema.template.variables, {}
        moving = [name for name in schema.row_variables if name in schema.template.data_vars]
        for field, names, known in (("inputs", self.inputs, variables), ("targets", self.targets, moving)):
            for name in names:
                if name not in known:
                    hint = suggest(name, map(str, known), "variables")
                    raise ConfigError(f"'{name}' cannot be among the {field}", hint=hint, field=f"task.{field}")
                sizes[name] = {str(dim): size for dim, size in variables[name].sizes.items() if dim != schema.axis}
        first, shapes = sizes[self.inputs[0]], {name: list(found.values()) for name, found in sizes.items()}
        levels = axes.level_axes(schema.template)
        grid = [
            dim for dim in sizes[self.targets[0]] if dim not in levels and all(dim in sizes[n] for n in self.targets)
        ]
        dims = {name: list(found) for name, found in sizes.items()}
        extras = {"targets": list(self.targets), "shapes": shapes, "dims": dims, "grid": grid}
        return Spec(list(self.inputs), list(first), first, extras)

    def training_step(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> tuple[Tensor, Any]:
        found = self.predict(model, batch, step)
        totals, counts = zip(*(self.loss.total(found.predicted[n], found.truth[n]) for n in self.targets), strict=True)
        return sum(totals[1:], totals[0]), sum(counts[1:], counts[0])

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Prediction:
        output = model(*(_floats(batch[name]).nan_to_num(0.0, 0.0, 0.0) for name in self.inputs))
        if isinstance(output, Mapping):
            output = [output.get(name) for name in self.targets]
        outputs = list(output) if isinstance(output, list | tuple) else [output]
        truth = {name: _floats(batch[name]) for name in self.targets}
        found = [tuple(part.shape) if hasattr(part, "shape") else type(part).__name__ for part in outputs]
        # Anything else would broadcast against its target, and train on nonsense without a word.
        if found != [tuple(target.shape) for target in truth.values()]:
            wanted = ", ".join(f"{tuple(target.shape)} for '{name}'" for name, target in truth.items())
            raise ConfigError(
                f"the model returned {', '.join(map(str, found))}", hint=f"return {wanted}", field="model"
            )
        return Prediction(dict(zip(self.targets, outputs, strict=True)), truth)


def _floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.float()
