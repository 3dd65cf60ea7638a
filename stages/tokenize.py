"""`tokenize`: cuts a grid into patches."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field

from pipeline import ConfigError, Context, DataError, Role, Schema, Transform, View, Views, limits, suggest
from stages.tensors.tokens import dividing_sizes, from_tokens, to_tokens

TOKEN, PATCH, VALID = "_token", "_patch", "_valid"
_DIMS, _DTYPE = "untokenized_dims", "untokenized_dtype"


class Tokenize(Transform):
    """`(time, ..., lat, lon)` becomes `(time, ..., lat_token, lon_token, lat_patch, lon_patch)`.

    Coordinates are cut likewise, and `lat_valid` is false where `lat` was padded. Padding is NaN.
    """

    size: Annotated[dict[str, limits.Width], Field(min_length=1), Role.UNORDERED]
    """Points in a token, by axis."""
    edge: Literal["pad", "trim"] | None = None
    """What to do at the far end of an axis that the size does not divide."""

    def output_template(self, context: Context) -> xr.Dataset:
        template, axis = context.templates["input"], context.indexes["input"].axis
        time = Schema(context.indexes["input"], template).time_axis
        free = [str(dim) for dim in template.dims if dim not in (axis, time)]
        for dim, size in self.size.items():
            field = f"size.{dim}"
            if dim in (axis, time) and dim in template.dims:
                role = "windows run" if dim == time else "rows lie"
                hint = "tokenize the other axes; a task sets the steps of time in a sample"
                raise ConfigError(f"'{dim}' cannot be tokenized, because {role} along it", hint=hint, field=field)
            if dim not in free:
                raise ConfigError(f"there is no axis '{dim}'", hint=suggest(dim, free, "axes"), field=field)
            length = template.sizes[dim]
            if length % size and (self.edge is None or (self.edge == "trim" and size > length)):
                remedy = "`edge: pad`" + (" or `edge: trim`" if size < length else "")
                hint = f"add {remedy}, or choose one of the {dividing_sizes(length)}"
                raise ConfigError(
                    f"tokens of {size} do not divide the {length} steps of '{dim}'", hint=hint, field=field
                )
        return self.apply(template)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        widest = sorted(data.data_vars.values(), key=lambda array: -array.ndim)
        order = [str(dim) for dim in dict.fromkeys(dim for array in widest for dim in array.dims) if dim in self.size]
        order += [dim for dim in sorted(self.size) if dim not in order]
        coords = {name: self._cut(data.variables[name], order, is_label=True) for name in data.coords}
        for dim in order:
            steps = np.arange(self._length(dim, data.sizes[dim])).reshape(-1, self.size[dim])
            coords[dim + VALID] = xr.Variable((dim + TOKEN, dim + PATCH), steps < data.sizes[dim])
        data_vars = {name: self._cut(data.variables[name], order, is_label=False) for name in data.data_vars}
        return xr.Dataset(data_vars, coords, data.attrs)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        view, sizes = inputs["input"](name), context.templates["input"].sizes
        for dim in [dim for dim in self.size if dim in view.dims]:
            if self._length(dim, sizes[dim]) > sizes[dim]:
                return None  # it is padded
            view = view.tiled(dim, self.size[dim], (dim + TOKEN, dim + PATCH))
        return view

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        """Exact, but for what `edge: trim` has cut off."""
        lengths = {dim: int(data[dim + VALID].sum()) for dim in self.size if dim + VALID in data.coords}
        data = data.drop_vars([dim + VALID for dim in lengths])
        coords = {name: self._join(data.variables[name], lengths) for name in data.coords}
        return xr.Dataset(
            {name: self._join(data.variables[name], lengths) for name in data.data_vars}, coords, data.attrs
        )

    def _length(self, dim: str, length: int) -> int:
        """The length of an axis once it is trimmed or padded to whole tokens."""
        return length - length % self.size[dim] if self.edge == "trim" else length + -length % self.size[dim]

    def _cut(self, variable: xr.Variable, order: list[str], is_label: bool) -> xr.Variable:
        cut = [dim for dim in order if dim in variable.dims]
        if not cut:
            return variable
        attrs = {**variable.attrs, _DIMS: list(variable.dims)}
        moved = variable.to_base_variable().transpose(..., *cut)
        lengths = [self._length(dim, moved.sizes[dim]) for dim in cut]
        values = moved.isel(dict(zip(cut, map(slice, lengths), strict=True))).values
        lacking = [max(length - moved.sizes[dim], 0) for dim, length in zip(cut, lengths, strict=True)]
        padding = [(0, 0)] * (moved.ndim - len(cut)) + [(0, count) for count in lacking]
        if any(lacking) and is_label and values.dtype.kind != "f":
            values = np.pad(values, padding, mode="edge")
        elif any(lacking):
            if values.dtype.kind not in "fc":
                attrs[_DTYPE] = values.dtype.name
            values = np.pad(_as_floats(values), padding, constant_values=np.nan)
        dims = (*moved.dims[: -len(cut)], *(dim + TOKEN for dim in cut), *(dim + PATCH for dim in cut))
        return xr.Variable(dims, np.ascontiguousarray(to_tokens(values, [self.size[dim] for dim in cut])), attrs)

    def _join(self, variable: xr.Variable, lengths: dict[str, int]) -> xr.Variable:
        cut = [name for dim in variable.dims if (name := str(dim).removesuffix(TOKEN)) != dim and name in self.size]
        if not cut:
            return variable
        if lost := [dim + VALID for dim in cut if dim not in lengths and self.edge == "pad"]:
            hint = "keep the coordinates of the stored tokens: tokens.copy(data=...)"
            raise DataError(f"without the coordinate '{lost[0]}', padding cannot be told from data", hint=hint)
        moved = variable.transpose(..., *(dim + TOKEN for dim in cut), *(dim + PATCH for dim in cut))
        values = from_tokens(moved.data, len(cut))[(..., *(slice(lengths.get(dim)) for dim in cut))]
        attrs: dict[Any, Any] = dict(variable.attrs)
        dims, dtype = attrs.pop(_DIMS, []), attrs.pop(_DTYPE, None)
        if dtype and bool((values == np.rint(values)).all()):  # a model's prediction of whole numbers stays as it is
            values = values.astype(dtype)
        joined = xr.Variable((*moved.dims[: -2 * len(cut)], *cut), values, attrs)
        return joined.transpose(*dims) if set(dims) == set(joined.dims) else joined


def _as_floats(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind in "iu" and values.size and max(-int(values.min()), int(values.max())) > 2**53:
        message = "padding needs NaN, and some whole numbers are too large for a float to hold exactly"
        raise DataError(message, hint="use `edge: trim`, or a size that divides the axis", field="edge")
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)
