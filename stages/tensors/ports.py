"""What a task gives a network and wants back, as channels on a grid. It lets any built-in network serve any task.

The spec says which of three forms the task has:

| The spec has                                  | The model is called with        | and gives                       |
| the axes `history, channel, *grid`            | the history, and any context    | the next step                   |
| the extras `layouts`, `targets` and `grid`    | a tensor for each variable      | a tuple, one for each target    |
| anything else                                 | one tensor of `spec.shape`      | one tensor, see `outputs`       |

`spec.extras["outputs"]` has the axes of that tensor with their lengths. By default it is `class` where the spec lists
`classes`, and else it is shaped as the input. An output that lacks the grid's axes is the mean over them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import NonNegativeInt

from pipeline import ConfigError, Geometry, Model, Schema, Spec, axes
from stages.tensors.channels import CHANNEL, Layout, channels_of
from stages.tokenize import TOKEN

if TYPE_CHECKING:
    import torch

_MOST_LINEAR_WEIGHTS = 1 << 24


@dataclass(frozen=True)
class Ports:
    form: Literal["steps", "variables", "tensor"]
    sides: dict[str, int]
    inputs: list[Layout]
    outputs: list[Layout]

    @classmethod
    def of(cls, spec: Spec) -> Ports:
        extras = spec.extras
        own = {axis: spec.sizes[axis] for axis in spec.axes}
        if list(spec.axes[:2]) == ["history", CHANNEL]:
            sides = dict(list(own.items())[2:])
            context = {CHANNEL: extras.get("context", 0)}
            next_step = {CHANNEL: extras.get("output_channels", own[CHANNEL]), **sides}
            return cls("steps", sides, [own, context], [next_step])
        if {"grid", "layouts", "targets"} <= extras.keys():
            inputs, outputs = ([extras["layouts"][name] for name in names] for names in (spec.variables, spec.targets))
            sizes = {axis: size for layout in (*inputs, *outputs) for axis, size in layout.items()}
            return cls("variables", {axis: sizes[axis] for axis in extras["grid"]}, inputs, outputs)
        if extras.get("stacked") is False:
            raise ConfigError("a built-in network takes one image", hint="remove `stack: false`", field="model")
        # A classifier's classes may not have been counted yet, while a run is planned.
        is_classifier = "classes" in extras or "counts" in extras
        channel = spec.axes[0] if is_classifier and len(own) == 3 else CHANNEL  # an image has its channels first
        grid = extras.get("grid") or [axis for axis in own if axis != channel]
        if not set(grid) <= own.keys():
            raise ConfigError(f"the task's grid {grid} is not among its axes {list(own)}", field="model")
        usual = {"class": len(extras.get("classes", ()))} if is_classifier else own
        return cls("tensor", {axis: own[axis] for axis in grid}, [own], [extras.get("outputs", usual)])

    @property
    def given(self) -> int:
        return sum(channels_of(layout, list(self.sides)) for layout in self.inputs)

    @property
    def wanted(self) -> int:
        return sum(channels_of(layout, list(self.sides)) for layout in self.outputs)

    @property
    def values(self) -> tuple[int, int]:
        """How many numbers a sample has going in, and coming out."""
        points = math.prod(self.sides.values())
        return self.given * points, self.wanted * points

    @property
    def wants_fields(self) -> bool:
        return any(self.sides.keys() & layout.keys() for layout in self.outputs)

    def check(self, spec: Spec) -> None:
        if self.form != "variables":
            return
        for name, layout in zip(spec.variables, self.inputs, strict=True):
            # Folded into channels, such a field would train without a word, and lose all sense of place.
            if len(layout.keys() - {CHANNEL}) >= len(self.sides) > 0 and not layout.keys() & self.sides.keys():
                raise ConfigError(
                    f"the input '{name}' lies on {list(layout)}, and the targets on {list(self.sides)}",
                    hint="give their axes of space the same names, with `dims` on fetch",
                    field="task.inputs",
                )

    def check_plain_grid(self, network: str, ranks: range = range(1, 4)) -> None:
        """Refuse a grid that convolutions cannot take."""
        if any(axis.endswith(TOKEN) for axis in self.sides):
            raise ConfigError(f"{network} takes a whole grid, not tokens", hint="leave `tokenize` out", field="input")
        if len(self.sides) not in ranks:
            count = f"{ranks[0]} to {ranks[-1]}" if ranks[1:] else ranks[0]
            hint = "on fetch, give all variables' axes of space the same `dims`, and name any other `channel`"
            raise ConfigError(
                f"{network} takes a grid of {count} axes, not {list(self.sides)}", hint=hint, field="model"
            )

    def wired(self, network: torch.nn.Module) -> torch.nn.Module:
        """For any form but `steps`: the model that the task can call, given a network of channels on the grid."""
        from stages.tensors.wiring import Folding

        return Folding(network, self.inputs, self.outputs, self.sides, as_tuple=self.form == "variables")


def shape_of(output: object) -> tuple[int, ...] | str:
    """The shape of what a model has returned; or, for an error's message, what it is if it is no tensor."""
    return tuple(output.shape) if hasattr(output, "shape") else f"a {type(output).__name__}"


def check_returned(output: object, wanted: Sequence[int], hint: str) -> None:
    """Refuse any other shape, which could broadcast against the target and train on nonsense without a word."""
    if (found := shape_of(output)) != tuple(wanted):
        raise ConfigError(f"the model returned {found} instead of {tuple(wanted)}", hint=hint, field="model")


class ChannelModel(Model):
    """A model that is built from the `Ports` of a spec."""

    def describe_data(self, spec: Spec, schema: Schema) -> Spec:
        """Where a task does not say which of its axes are the grid, the data's levels tell."""
        if "grid" not in spec.extras and set(spec.axes) <= set(schema.template.dims):
            levels = axes.level_axes(schema.template)
            spec = replace(spec, extras={**spec.extras, "grid": [axis for axis in spec.axes if axis not in levels]})
        return super().describe_data(spec, schema)


class Forecaster(ChannelModel):
    """One that can step fields on. Define `build_network` in place of `build`."""

    gives: ClassVar[Any] = ()

    linear: bool = False
    """In a forecast, add a ridge regression from all points, and learn only what that leaves. Use it on a grid of up
    to a few hundred points, where a network alone loses to the baseline `linear`. It needs a validation split."""

    def build_network(self, spec: Spec) -> torch.nn.Module:
        raise NotImplementedError

    @property
    def takes_any_resolution(self) -> bool:
        return super().takes_any_resolution and not self.linear

    def check(self, spec: Spec) -> None:
        Ports.of(spec).check(spec)
        if self.linear and (obstacle := self.obstacle_to_linear(spec)):
            raise ConfigError(obstacle, hint="remove it", field="model.linear")

    def obstacle_to_linear(self, spec: Spec) -> str | None:
        """Why `linear` cannot serve this spec, if it cannot."""
        ports = Ports.of(spec)
        if ports.form != "steps" or "others" not in spec.extras or Geometry.displacing(spec):
            return "`linear` serves the task `forecast`, without `crop` or an `augment` that moves the data"
        if (weights := math.prod(ports.values)) > _MOST_LINEAR_WEIGHTS:
            most = f"{_MOST_LINEAR_WEIGHTS:,}"
            return f"`linear` is for small grids: here it would have {weights:,} weights, of at most {most}"
        return None

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.tensors.linear_path import LinearPath

        network = self.build_network(spec)
        return LinearPath(network, *Ports.of(spec).values) if self.linear else network

    def before_training(self, module: Any, task: Any, spec: Spec, splits: Callable[..., Iterator[Any]]) -> None:
        if not self.linear:
            return
        if next(splits("validation"), None) is None:
            message = "`linear` chooses its penalty on the validation split, and there is none"
            raise ConfigError(message, hint="add a split named `val`", field="model.linear")
        training = (task.first_lead(batch, spec) for batch in splits("training"))
        validation = (task.first_lead(batch, spec) for batch in splits("validation"))
        module.fit(training, validation)

    def after_training(
        self, module: Any, task: Any, spec: Spec, splits: Callable[..., Iterator[Any]]
    ) -> Mapping[str, float]:
        if not self.linear:
            return {}
        validation = (task.first_lead(batch, spec) for batch in splits("validation"))
        return {"network_share": module.eval().weigh_network(validation)}


class FieldModel(Forecaster):
    """Define `network`, from `(batch, channel, *grid)` to the like."""

    positions: NonNegativeInt = 0
    """Learnt channels at each point, which tell it where it is: on land, say. They tie the model to its grid."""
    tendencies: bool = False
    """In a forecast, show the earlier steps as differences to the last, and start out as persistence."""

    def network(self, given: int, wanted: int, sides: dict[str, int], spec: Spec) -> torch.nn.Module:
        raise NotImplementedError

    @property
    def takes_any_resolution(self) -> bool:
        return super().takes_any_resolution and not self.positions

    def takes_any_extent(self, spec: Spec) -> bool:
        """Whether its weights serve a larger or smaller piece of the grid than they were trained on."""
        return False

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.positions and (field := Geometry.displacing(spec)):
            message = f"learnt `positions` stay where they are, and `{field}` moves the data"
            raise ConfigError(message, hint="remove one of them", field="model.positions")

    def build_network(self, spec: Spec) -> torch.nn.Module:
        from stages.tensors import wiring

        ports = Ports.of(spec)
        network = self.network(ports.given + self.positions, ports.wanted, ports.sides, spec)
        if self.positions:
            network = wiring.Located(network, self.positions, list(ports.sides.values()))
        module: torch.nn.Module
        if ports.form == "steps":
            change = spec.extras.get("change", [1.0] * spec.sizes[CHANNEL])
            if self.tendencies:
                module = wiring.TendencyStepping(network, change, spec.sizes["history"])
            else:
                module = wiring.Stepping(network, change)
        else:
            module = ports.wired(network)
        vars(module)["any_extent"] = self.takes_any_extent(spec)
        return module
