"""The task `supervised`: these variables in, those out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from pipeline import ConfigError, GridTask, Loss, Prediction, Schema, Spec, Step, axes
from stages import losses
from stages.arguments.options import check_distinct
from stages.arguments.variables import check_variables, row_data
from stages.coordinates.areas import cosine_on
from stages.tensors.channels import check_unpadded, layout_of
from stages.tensors.ports import shape_of
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Supervised(GridTask):
    """A sample is a row. The model is called with one tensor `(batch, ...)` for each input, in their order.

    It returns one for each target, shaped as that is: a tensor, a tuple, or a dict by name. NaN reaches it
    as 0, and never enters the loss. `spec.shape` is the first input's. `spec.extras` has each variable's axes and
    their lengths in `layouts`, and as `grid` the axes that all targets share, but for levels; or the inputs' axes,
    where those are fields and the targets only a few numbers.
    """

    gives: ClassVar[Outputs] = ()
    whole_grid: ClassVar[tuple[str, ...]] = ("areas",)

    inputs: Annotated[tuple[str, ...], Field(min_length=1)]
    targets: Annotated[tuple[str, ...], Field(min_length=1)]
    loss: Loss = losses.SquaredError()

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_distinct(self.targets, "targets")
        return self

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        variables = schema.template.variables  # `spec` refuses a name that is not among them
        inputs, targets = (
            {dim for name in names if name in variables for dim in variables[name].dims}
            for names in (self.inputs, self.targets)
        )
        if inputs & targets <= {schema.axis}:  # from fields to a few numbers
            check_unpadded(schema, inputs, self.crop)
        return {"variables": list(dict.fromkeys([*self.inputs, *self.targets]))}

    def spec(self, schema: Schema) -> Spec:
        variables = schema.template.variables
        check_variables(self.inputs, variables, "task.inputs")
        check_variables(self.targets, row_data(schema), "task.targets", "with a value in every row")
        layouts = {name: layout_of(variables[name], {schema.axis}) for name in (*self.inputs, *self.targets)}
        first, levels = layouts[self.inputs[0]], axes.level_axes(schema.template)
        shared = [dim for dim in layouts[self.targets[0]] if all(dim in layouts[name] for name in self.targets)]
        areas = {name: cosine_on(schema.template, list(layouts[name])) for name in self.targets}
        losses.check(self.loss, all(area is not None for area in areas.values()))
        grid = [dim for dim in shared if dim not in levels]
        spaces = [[dim for dim in layouts[name] if dim not in levels] for name in self.inputs]
        if len(widest := max(spaces, key=len)) > len(grid) and not any(set(grid) & set(own) for own in spaces):
            grid = widest  # from fields to a few numbers
        extras = {"targets": list(self.targets), "layouts": layouts, "grid": grid, "areas": areas}
        return Spec(list(self.inputs), list(first), first, extras)

    def training_step(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> tuple[Tensor, Any]:
        spec, parts = step.spec, []
        found, loss = self.predict(model, batch, step), self.loss.with_spec(spec)
        for name in self.targets:
            area = None
            if losses.needs_area(loss):
                area = self.at_points(spec.extras["areas"][name], list(spec.extras["layouts"][name]), batch, spec)
            parts.append(losses.total(loss, found.predicted[name][None], found.truth[name], area))
        return losses.summed(parts)

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Prediction:
        output = model(*(_floats(batch[name]).nan_to_num(0.0, 0.0, 0.0) for name in self.inputs))
        if isinstance(output, Mapping):
            output = [output.get(name) for name in self.targets]
        outputs = list(output) if isinstance(output, list | tuple) else [output]
        truth = {name: _floats(batch[name]) for name in self.targets}
        found = [shape_of(part) for part in outputs]
        # Anything else would broadcast against its target, and train on nonsense without a word.
        if found != [tuple(target.shape) for target in truth.values()]:
            wanted = ", ".join(f"{tuple(target.shape)} for '{name}'" for name, target in truth.items())
            raise ConfigError(
                f"the model returned {', '.join(map(str, found))}", hint=f"return {wanted}", field="model"
            )
        return Prediction(dict(zip(self.targets, outputs, strict=True)), truth)


def _floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.float()
