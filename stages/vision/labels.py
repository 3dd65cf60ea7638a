"""From a variable of labels to class numbers that count from 0."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, DataError, Schema, Spec, devices, suggest
from stages.arguments.variables import row_data

if TYPE_CHECKING:
    from torch import Tensor

NONE = -1
"""The class number of a sample without a label."""


def names_of(schema: Schema, label: str) -> list[str] | None:
    """The names behind a variable's numbers, where its source had text. Refuses what cannot be a label."""
    variables = row_data(schema)
    if label not in variables:
        single = [name for name, own in variables.items() if own.ndim == 1]
        hint = suggest(label, single, "variables of one value a sample") if single else "fetch the labels' file too"
        raise ConfigError(f"there is no label '{label}'", hint=hint, field="task.label")
    variable = variables[label]
    if variable.ndim > 1 or variable.dtype.kind not in "biuf":
        found = f"the shape {variable.shape[1:]} in each sample" if variable.ndim > 1 else f"the type {variable.dtype}"
        hint = "a label is one number or name a sample; `dims` on fetch drops axes of length 1"
        raise ConfigError(f"'{label}' has {found}", hint=hint, field="task.label")
    check_unscaled(label, variable)
    names = variable.attrs.get("classes")
    return None if names is None else [str(name) for name in np.atleast_1d(names)]


def check_unscaled(label: str, variable: xr.Variable) -> None:
    if "physical_units" in variable.attrs:
        hint = f"on normalize, list the `variables` to scale, without it; or add `kinds: {{{label}: class}}` on fetch"
        raise ConfigError(f"the label '{label}' has been normalised", hint=hint, field="task.label")


def check_among(named: Iterable[Any], classes: Sequence[Any], field: str) -> None:
    """Refuse a class that a field of the task names, and the data does not have."""
    known = list(map(str, classes))
    for name in map(str, named):
        if name not in known:
            raise ConfigError(f"there is no class '{name}'", hint=suggest(name, known, "classes"), field=field)


def no_class(label: str, value: float, row: int, classes: Sequence[Any], blank_field: str) -> DataError:
    """The error for a label that is none of the classes. `blank_field` is where the task takes a marker for none."""
    return DataError(
        f"'{label}' is {value:g} in row {row}, which is not among the classes {shown(classes)}",
        hint=f"list all `classes` on the task, or name the number that means no label in `{blank_field}`",
    )


def count(batches: Iterable[Mapping[str, Tensor]], label: str) -> Counter[int]:
    """How often each number occurs."""
    counts = Counter[int]()
    for batch in batches:
        values = batch[label].double().numpy()
        if (odd := np.flatnonzero((values != values.round()) & ~np.isnan(values) | np.isinf(values))).size:
            row = int(batch["index"][odd[0] // values[0].size])
            message = f"'{label}' is {values.flat[odd[0]]:g} in row {row}, which is no class"
            hint = "labels are whole numbers or names; for a quantity, use `supervised`"
            if values.ndim > 2:
                hint += f"; if a file's scaling has blurred them, `derive` them as `floor({label} + 0.5)`"
            raise DataError(message, hint=hint)
        found, times = np.unique(values[~np.isnan(values)], return_counts=True)
        counts.update(dict(zip(map(int, found), times.tolist(), strict=True)))
    return counts


def numbers(batch: Mapping[str, Tensor], label: str, spec: Spec, unlabeled: int | None) -> Tensor:
    """Each sample's class number, or `NONE`."""
    import torch

    classes, values = spec.extras["classes"], devices.on_host(batch[label]).double()
    named = isinstance(classes[0], str)
    known = torch.tensor(list(range(len(classes))) if named else classes, dtype=values.dtype)
    matches = values[:, None] == known
    found, blank = matches.any(dim=1), values.isnan()
    if (marker := NONE if named else unlabeled) is not None:
        blank = blank | (values == marker)
    if not torch.compiler.is_compiling() and not (found | blank).all():
        odd = int((~(found | blank)).nonzero()[0])
        raise no_class(label, float(values[odd]), int(batch["index"][odd]), classes, "unlabeled")
    return devices.send(matches.byte().argmax(dim=1).where(found, NONE), batch[label].device)


def shown(classes: Sequence[Any]) -> str:
    return "[" + ", ".join(map(str, classes[:12])) + (f", ... ({len(classes)} in all)]" if classes[12:] else "]")
