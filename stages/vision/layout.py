"""Feature arrays as images `(batch, channel, height, width)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pipeline import ConfigError, Schema, Spec, axes
from stages.tensors.channels import channels_of, fold, layout_of

if TYPE_CHECKING:
    from torch import Tensor

IMAGE_AXES = ("channel", "height", "width")
_USUAL_GRIDS = [("y", "x"), ("row", "column"), ("height", "width"), ("lat", "lon"), ("latitude", "longitude")]


def describe(schema: Schema, names: Sequence[str], grid: tuple[str, str] | None, stack: bool) -> Spec:
    """The spec of the stacked image, or of the first input. `extras["shapes"]` has each as the model gets it."""
    layouts = {name: layout_of(schema.template[name], {schema.axis}) for name in names}
    levels, grids, shapes = axes.level_axes(schema.template), dict[str, list[str]](), dict[str, list[int]]()
    for name, layout in layouts.items():
        if len(layout) < 2 and not stack:
            grids[name], shapes[name] = [], list(layout.values())
            continue
        sides = _sides(name, layout, grid, levels)
        grid = grid or sides  # so that an array which is stored transposed is turned like the first
        grids[name], shapes[name] = list(sides), [channels_of(layout, sides), *(layout[dim] for dim in sides)]
    first = shapes[names[0]]
    if stack and (odd := [name for name in names if shapes[name][1:] != first[1:]]):
        a, b = (" x ".join(map(str, shape[1:])) for shape in (first, shapes[odd[0]]))
        raise ConfigError(
            f"'{names[0]}' is {a} and '{odd[0]}' is {b}, so they cannot be channels of one image",
            hint="list the `inputs` of one size; or set `stack: false`, for a model that takes each on its own",
            field="task.inputs",
        )
    shape = [sum(own[0] for own in shapes.values()), *first[1:]] if stack else first
    dims = IMAGE_AXES if grids[names[0]] else ("feature",)[: len(shape)]
    extras = {"stacked": stack, "layouts": layouts, "grids": grids, "shapes": shapes}
    return Spec(list(names), list(dims), dict(zip(dims, shape, strict=True)), extras)


def check_alike(trained: Spec, given: Spec) -> None:
    """Refuse arrays that have the right size, and would be taken apart wrongly."""
    for name in trained.variables:
        ours, theirs = (list(spec.extras["layouts"][name]) for spec in (trained, given))
        wanted, found = (tuple(spec.extras["shapes"][name]) for spec in (trained, given))
        turned = ours != theirs and sorted(ours) == sorted(theirs)
        moved = [*map(ours.index, trained.extras["grids"][name])] != [*map(theirs.index, given.extras["grids"][name])]
        if turned or moved or found != wanted:
            message = f"'{name}' has the axes {theirs} and gives {found}, but was {ours} and gave {wanted} in training"
            raise ConfigError(message, hint="store it as the training data was", field="data")


def arrange(batch: Mapping[str, Tensor], spec: Spec) -> list[Tensor]:
    """The model's arguments, in float32 and with 0 for what is missing."""
    import torch

    parts = []
    for name in spec.variables:
        values, grid = batch[name].float().nan_to_num(0.0, 0.0, 0.0), spec.extras["grids"][name]
        parts.append(fold(values, spec.extras["layouts"][name], grid) if grid else values)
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
