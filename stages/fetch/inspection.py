"""Trying a source out: what it holds, what looks wrong, and the fields of `fetch` that read it."""

from __future__ import annotations

import math
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pipeline import Context, DataError, DataStage, Schema, Storage, Surveyor, axes, moments, times
from stages.coordinates.matching import comparable, show
from stages.fetch.survey import Survey
from stages.fetch.traits import traits
from stages.sources.reader import Undeclared

_MOST_TRIES = 12
_SAMPLE_BYTES = 1 << 24


def inspect(fetch: type[DataStage], given: Mapping[str, Any], storage: Storage) -> dict[str, Any]:
    """Each problem that fields can resolve is noted, and the source is tried again with them."""
    fields, problems = dict(given), []
    report: dict[str, Any] = {"readable": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for attempt in range(_MOST_TRIES):
            try:
                # As immutable, so that the chunks of a large zarr group are not listed.
                stage = fetch.model_validate({**fields, "immutable": True})
                survey = stage.survey(Surveyor(storage, f"{folder}/{attempt}.json"))
                report |= _describe(survey)
                report |= {"readable": True, **_sample(stage, survey, storage, report["variables"])}
                break
            except DataError as error:
                problems.append({"message": error.message, "fix": error.hint})
                proposed = error.fields if isinstance(error, Undeclared) else {}
                merged = {
                    key: {**fields[key], **value} if isinstance(fields.get(key), dict) else value
                    for key, value in proposed.items()
                }
                if fields == fields | merged:
                    break
                fields |= merged
    notes = dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
    problems += [{"message": note, "fix": None} for note in notes]
    chosen = [key for key in fields if fields[key] != given.get(key)]
    return {**report, "problems": problems, "fields": fields, "proposed": chosen}


def _describe(survey: Survey) -> dict[str, Any]:
    schema, index = survey.schema, survey.schema.index
    sizes = {**schema.template.sizes, index.axis: index.size}
    labels = {str(name): label for name, label in schema.template.coords.variables.items()} | dict(index.coords)
    variables = {
        str(name): {
            "axes": list(array.dims),
            "shape": [sizes[dim] for dim in array.dims],
            "type": str(array.dtype),
            "units": str(array.attrs.get("units", "")),
        }
        for name, array in schema.template.data_vars.items()
    }
    splits = Counter(index.coords[axes.SPLIT].values.tolist()) if index.splits else {}
    named = survey.reading.reader
    return {
        "files": len(survey.files),
        "formats": sorted({file.header.format or type(named).__name__.lower() for file in survey.files}),
        "decoded_bytes": index.size * schema.row_bytes,
        "sample_axis": index.axis,
        "axes": {str(dim): {"size": size, "labels": _extent(labels.get(str(dim)))} for dim, size in sizes.items()},
        "splits": dict(splits),
        "variables": variables,
        "traits": traits(survey),
    }


def _extent(label: xr.Variable | None) -> str:
    if label is None:
        return ""
    values, units = label.values, f" {label.attrs['units']}" if label.attrs.get("units") else ""
    if len(values) <= 4:
        return ", ".join(map(show, values)) + units
    steps, calendar = comparable(values)
    text = f"{show(values[0])} to {show(values[-1])}{units}"
    if calendar:
        hours = times.usual_step(steps) / 3.6e9
        return f"{text}, usually every {f'{hours:g} h' if hours < 48 else f'{hours / 24:g} days'}, {calendar} calendar"
    differences = np.diff(steps.astype(float)) if steps.dtype.kind in "iuf" else np.array([np.nan])
    return f"{text}, step {differences[0]:.6g}" if np.allclose(differences, differences[0], rtol=1e-3) else text


def _cells(array: xr.DataArray, rows: range, schema: Schema) -> int:
    """Those of some rows that are no padding."""
    lengths = {dim: own[rows.start : rows.stop] for dim, own in schema.extents.items() if dim in array.dims}
    others = math.prod(size for dim, size in array.sizes.items() if dim != schema.axis and dim not in lengths)
    return others * int(np.prod(list(lengths.values()), axis=0).sum()) if lengths else array.size


def _sample(stage: DataStage, survey: Survey, storage: Storage, variables: dict[str, Any]) -> dict[str, Any]:
    """Statistics of rows at the start, the middle and the end, and where files overlap."""
    size, count = survey.schema.index.size, max(_SAMPLE_BYTES // max(survey.schema.row_bytes, 1), 1)
    parts = (
        [range(size)] if size <= 3 * count else [range(s, s + count) for s in (0, (size - count) // 2, size - count)]
    )
    repeated = [int(row) for sequence in survey.reading.joined.rows.sequences for row in sequence.repeats[:1, 0]]
    parts += [range(row, row + 1) for row in repeated if not any(row in part for part in parts)]
    context, totals = Context(storage, {}, {}, {}, survey), dict[Any, tuple[Any, int]]()
    for rows in parts:
        for name, array in stage.compute(rows, {}, context).data_vars.items():
            if array.dtype.kind in "biuf":
                found, (earlier, seen) = moments.summarize(array.variable), totals.get(name, (None, 0))
                seen += _cells(array, rows, survey.schema)
                totals[name] = (found if earlier is None else moments.merge(earlier, found), seen)
    for name, ((finite, mean, _, low, high), seen) in totals.items():
        variables[name] |= {"missing": 1 - finite / seen} | ({"min": low, "mean": mean, "max": high} if finite else {})
        if (not finite and len(parts) == 1) or (low == high and seen > 1 and variables[name]["type"] != "bool"):
            warnings.warn(f"'{name}' is {f'{low:g}' if finite else 'missing'} wherever it was sampled", stacklevel=1)
    return {"sampled_rows": sum(map(len, parts))}
