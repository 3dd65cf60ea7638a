"""Feature arrays as images `(batch, channel, height, width)`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipeline import ConfigError, Schema, Spec, axes

if TYPE_CHECKING:
    from torch import Tensor

IMAGE_AXES = ("channel", "height", "width")
_USUAL_GRIDS = [("y", "x"), ("row", "column"), ("height", "width"), ("lat", "lon"), ("latitude", "longitude")]


def describe(schema: Schema, names: Sequence[str], grid: tuple[str, str] | None, stack: bool) -> Spec:
    """The spec of the stacked image, or of the first input. `extras["shapes"]` has each as the model gets it."""
    levels, orders, shapes = axes.level_axes(schema.template), dict[str, Any](), dict[str, list[int]]()
    for name in names:
        sizes = {str(dim): size for dim, size in schema.template[name].sizes.items() if dim != schema.axis}
        if len(sizes) < 2 and not stack:
            orders[name], shapes[name] = None, list(sizes.values())
            continue
        sides = _sides(name, sizes, grid, levels)
        grid = grid or sides  # so that an array which is stored transposed is turned like the first
        others = [dim for dim in sizes if dim not in sides]
        orders[name] = [list(sizes).index(dim) for dim in (*others, *sides)]
        shapes[name] = [math.prod(sizes[dim] for dim in others), *(sizes[dim] for dim in sides)]
    first = shapes[names[0]]
    if stack and (odd := [name for name in names if shapes[name][1:] != first[1:]]):
        a, b = (" x ".join(map(str, shape[1:])) for shape in (first, shapes[odd[0]]))
        raise ConfigError(
            f"'{names[0]}' is {a} and '{odd[0]}' is {b}, so they cannot be channels of one image",
            hint="list the `inputs` of one size; or set `stack: false`, for a model that takes each on its own",
            field="task.inputs",
        )
    shape = [sum(own[0] for own in shapes.values()), *first[1:]] if stack else first
    dims = IMAGE_AXES if orders[names[0]] else ("feature",)[: len(shape)]
    stored = {name: [str(dim) for dim in schema.template[name].dims if dim != schema.axis] for name in names}
    extras = {"stacked": stack, "orders": orders, "shapes": shapes, "stored": stored}
    return Spec(list(names), list(dims), dict(zip(dims, shape, strict=True)), extras)


def check_alike(trained: Spec, given: Spec) -> None:
    """Refuse arrays that have the right size, and would be taken apart wrongly."""
    for name in trained.variables:
        ours, theirs = (spec.extras["stored"][name] for spec in (trained, given))
        turned = ours != theirs and sorted(ours) == sorted(theirs)
        if turned or any(trained.extras[key][name] != given.extras[key][name] for key in ("orders", "shapes")):
            found, wanted = (tuple(spec.extras["shapes"][name]) for spec in (given, trained))
            message = f"'{name}' has the axes {theirs} and gives {found}, but was {ours} and gave {wanted} in training"
            raise ConfigError(message, hint="store it as the training data was", field="data")


def arrange(batch: Mapping[str, Tensor], spec: Spec) -> list[Tensor]:
    """The model's arguments, in float32 and with 0 for what is missing."""
    import torch

    parts = []
    for name in spec.variables:
        values, order = batch[name].float().nan_to_num(0.0, 0.0, 0.0), spec.extras["orders"][name]
        if order is not None:
            values = values.permute(0, *(1 + i for i in order)).reshape(values.shape[0], *spec.extras["shapes"][name])
        parts.append(values)
    return [torch.cat(parts, dim=1)] if spec.extras["stacked"] and parts[1:] else parts


def _sides(name: str, sizes: Mapping[str, int], grid: tuple[str, str] | None, levels: set[str]) -> tuple[str, str]:
    if grid and set(grid) <= set(sizes):
        return grid
    # Two axes keep their stored order whatever they are called.
    for rest in (list(sizes), [d for d in sizes if d not in levels], [d for d in sizes if sizes[d] > 1]):
        if len(rest) == 2:
            return rest[0], rest[1]
    for usual in _USUAL_GRIDS:
        if set(usual) <= set(sizes):
            first, second = (dim for dim in sizes if dim in usual)
            return first, second
    if len(sizes) < 2:
        hint = "leave it out of `inputs`; or set `stack: false`, for a model that takes each on its own"
        raise ConfigError(f"'{name}' has the shape {dict(sizes)}, so it is no image", hint=hint, field="task.inputs")
    raise ConfigError(
        f"it is not clear which axes of '{name}' {dict(sizes)} are its height and its width",
        hint="name them on fetch, as in `dims: [sample, y, x, channel]`, or here in `grid`",
        field="task.grid",
    )
