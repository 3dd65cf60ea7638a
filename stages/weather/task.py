"""The task `masked_tokens`: some space-time tokens of several fields are hidden, and the model fills them in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, model_validator

from pipeline import ConfigError, Loss, Prediction, Schema, Spec, Step, Task, axes
from stages.arguments.options import FrameCount, StepCount
from stages.arguments.variables import check_variables
from stages.losses import EnsembleSquaredError, Mix, StatisticalLoss
from stages.tensors.forcings import Forcing, calendar_of
from stages.tensors.tokens import dividing_sizes
from stages.trained.outputs import Outputs
from stages.weather.fields import Crop, FieldOptions, Size, find_grid, find_layout, grid_axes
from stages.weather.masks import BertMask, Mask

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_AXES = ("time", "lat", "lon")


class MaskedTokens(Task):
    """The model maps each field's `stages.weather.Tokens`, by name, to `(member, wanted token, *size)` for each target.

    `spec.shape` is a sample's steps, latitudes and longitudes. `spec.extras` has each field's layout in `fields`, and
    in `change` the root mean square of its change over one step, by level.
    """

    gives: ClassVar[Outputs] = ("members",)
    exportable: ClassVar[bool] = False  # its masks, dates and tiles are worked out in Python

    window: FrameCount = 5
    """Steps in a sample, the hidden ones included."""
    token: Size | None = None
    """Steps and grid points in a token; 1 along an axis that is left out. Training needs it."""
    fields: Annotated[dict[str, FieldOptions | None], Field(min_length=1)] | None = None
    """By default every variable on the grid."""
    mask: Mask | Annotated[tuple[Mask, ...], Field(min_length=1)] = BertMask()
    """With several, each sample of training draws one. Predictions are made with the first."""
    crop: Crop = Crop()
    """Train on random crops of this size. Predictions tile the grid with them."""
    overlap: NonNegativeInt = 0
    """Tokens that neighbouring tiles share."""
    stride: StepCount = 1
    """Steps from one sample to the next."""
    forcings: tuple[Forcing, ...] = ()
    loss: Loss = Mix(of=(EnsembleSquaredError(), StatisticalLoss()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.token is None:  # only some fields, with which `evaluate` or `predict` amends the trained task
            return self
        extents = {"window": self.window, "crop.lat": self.crop.lat, "crop.lon": self.crop.lon}
        for axis, (field, extent) in enumerate(extents.items()):
            for name in self.fields or [""]:
                if extent and extent % (size := self._token(name)[axis]):
                    whose = f"the tokens of '{name}'" if name else "the tokens"
                    message = f"{whose} are {size} long in {_AXES[axis]}, which does not divide {extent}"
                    raise ConfigError(message, hint=dividing_sizes(extent), field=field)
            if axis and extent and self.overlap >= (count := extent // self.common_token[axis]):
                message = f"an overlap of {self.overlap} tokens leaves nothing of a crop's {count} in {_AXES[axis]}"
                raise ConfigError(message, hint="lower it, or widen the crop", field="overlap")
        if self.overlap and not (self.crop.lat or self.crop.lon):
            raise ConfigError("without `crop` there are no tiles to overlap", hint="remove it", field="overlap")
        for mask in self.masks:
            mask.hidden(self.slices)
        return self

    @property
    def masks(self) -> tuple[Mask, ...]:
        return self.mask if isinstance(self.mask, tuple) else (self.mask,)

    @property
    def common_token(self) -> list[int]:
        """The smallest block that holds whole tokens of every field."""
        return [math.lcm(*sizes) for sizes in zip(*map(self._token, self.fields or [""]), strict=True)]

    @property
    def slices(self) -> int:
        return self.window // self.common_token[0]

    @property
    def hidden_steps(self) -> list[int]:
        """The steps that are predicted, wholly or in part."""
        hidden, length = self.masks[0].hidden(self.slices), self.common_token[0]
        return [step for step in range(self.window) if step // length in hidden]

    def shown_around(self, frame: int) -> tuple[list[int], list[int]]:
        """The steps before a hidden one that are never masked, and those after it."""
        shown = sorted(set(range(self.window)) - set(self.hidden_steps))
        return [step for step in shown if step < frame], [step for step in shown if step > frame]

    def options(self, name: str) -> FieldOptions:
        return (self.fields or {}).get(name) or FieldOptions()

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        sizes = zip(grid_axes(schema.template), (self.crop.lat, self.crop.lon), strict=True)
        return {**self.inference_sampling(schema), "crop": {dim: size for dim, size in sizes if size}}

    def inference_sampling(self, schema: Schema) -> Mapping[str, Any]:
        # Hidden steps at the end are leads, so that a forecast can be made where the data has ended.
        seen = max(self.shown_around(self.window)[0], default=self.window - 1) + 1
        return {
            "variables": [*self._names(schema), axes.TIME, *grid_axes(schema.template)],
            "window": seen,
            "lead": list(range(1, self.window - seen + 1)) or None,
            "stride": self.stride,
        }

    def known_ahead(self) -> Sequence[str]:
        return [name for name in self.fields or () if self.options(name).role == "prescribed"]

    def spec(self, schema: Schema) -> Spec:
        if self.token is None:
            hint = "add `token: {time: 1, lat: 8, lon: 8}`"
            raise ConfigError("masked_tokens needs the size of a token", hint=hint, field="task")
        grid, extent = find_grid(schema.template), [self.window]
        crops = (self.crop.lat, self.crop.lon)
        for axis, length, crop, size in zip(_AXES[1:], grid.shape, crops, self.common_token[1:], strict=True):
            if crop and crop > length:
                message = f"a crop of {crop} does not fit the {length} points of {axis}"
                raise ConfigError(
                    message, hint="shrink it, or leave it out for the whole axis", field=f"task.crop.{axis}"
                )
            extent.append(crop or length + -length % size)
        calendar, names = calendar_of(schema, "input"), self._names(schema)
        fields = {name: find_layout(schema, name, self.options(name), self._token(name), extent) for name in names}
        targets = [name for name in names if fields[name].role == "target"]
        for mask in self.masks:
            mask.check({name: layout for name, layout in fields.items() if layout.role != "prescribed"})
            if not any(mask.share(name, self.slices) for name in targets):
                hint = "a field that varies with time needs `role: target`, and a `rate` above 0"
                raise ConfigError("nothing is masked and predicted", hint=hint, field="task")
        extras = {
            "targets": targets,
            "fields": {name: asdict(layout) for name, layout in fields.items()},
            "grid": asdict(grid),
            "calendar": calendar,
            "forcings": list(dict.fromkeys(self.forcings)),
        }
        return Spec(names, _AXES, dict(zip(_AXES, extent, strict=True)), extras)

    def check_data(self, trained: Spec, given: Spec) -> None:
        pairs = {key: (trained.extras[key], given.extras[key]) for key in ("calendar", "forcings", "grid")}
        for name, own in trained.extras["fields"].items():
            other = given.extras["fields"][name]
            pairs |= {f"{key} of '{name}'": (value, other[key]) for key, value in own.items()}
        for what, (then, now) in pairs.items():
            if repr(then) != repr(now):  # which minds the order of axes
                hint = "give data and task fields like those of training"
                raise ConfigError(f"the model was trained with {then} as the {what}, not {now}", hint=hint)

    def calibrate(self, spec: Spec, batches: Iterator[Mapping[str, Tensor]]) -> Spec:
        from stages.weather import running

        return running.calibrate(spec, batches)

    def training_step(
        self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Any, Mapping[str, Any]]:
        from stages.weather import running

        return running.loss(self, model, batch, step)

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Iterator[Prediction]:
        from stages.weather import running

        return running.predictions(self, model, batch, step)

    def baseline_names(self) -> Sequence[str]:
        """Polynomials in time through the nearest shown step on either side, or the nearest two."""
        sides = min(len(side) for frame in self.hidden_steps for side in self.shown_around(frame))
        return ("linear", "cubic")[:sides]

    def scoring(self) -> Mapping[str, Any]:
        persists = all(self.shown_around(frame)[0] for frame in self.hidden_steps)
        baselines = self.baseline_names() or ["persistence"] * persists
        return {"metrics": ["rmse", "mae", "crps", "spread_skill"], "baselines": list(baselines)}

    def _token(self, name: str) -> list[int]:
        own = self.options(name).token
        return [getattr(own, axis) or getattr(self.token, axis, None) or 1 for axis in _AXES]

    def _names(self, schema: Schema) -> list[str]:
        template, grid = schema.template, set(grid_axes(schema.template))
        for name in self.fields or ():
            check_variables([name], template, f"task.fields.{name}")
        return list(self.fields or [str(name) for name, array in template.data_vars.items() if grid <= set(array.dims)])
