"""`GridTask`: a task that gets crops, augmentation and tiled prediction without knowing of them.

Its `spec` is shown the schema of one crop, its steps get crops that are already augmented, and its `predict` gets
tiles. What it takes to do that is kept in `spec.extras["geometry"]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline import devices
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Index, Schema
from pipeline.conventions import axes, quantities
from pipeline.errors import ConfigError, suggest
from pipeline.models.augment import Augment, Draws
from pipeline.models.task import Prediction, Spec, Step, Task
from pipeline.models.tiles import Mosaic, Tile, Tiling, cut, tile_groups

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Batch = Mapping[str, Tensor]

GEOMETRY = "geometry"
_POINTS = "__points__"
"""An entry of a batch: where in the whole grid each point of a sample comes from, as a flat index."""
_OTHER_EXTENT = "other_extent"
"""An entry of `spec.extras`: whether the model is given another size than it was trained on."""
_CROP_STREAM, _AUGMENT_STREAM = 1001, 1002
_USUAL_OVERLAP = 8  # a crop is this many times as long
_PerAxis = NonNegativeInt | dict[str, NonNegativeInt] | None


@dataclass(frozen=True)
class Geometry:
    grid: dict[str, int]
    """The axes of space, and their lengths in the whole data. A cropped sample axis has that of the crop."""
    crop: dict[str, int]
    wraps: list[str]
    along: str | None
    """The sample axis, if it is cropped. It is then the first axis of a sample."""
    axes: dict[str, list[str]]
    """The last axes of each variable, in a batch and in a prediction."""
    labels: list[str]
    """The variables that may not be interpolated."""
    history: int | None
    """The frames before the leads, where a sample has leads."""
    moved: bool = False
    """Whether augmentation takes values to other points, as a flip does and noise does not."""

    @classmethod
    def of(cls, spec: Spec) -> Geometry | None:
        return cls(**spec.extras[GEOMETRY]) if GEOMETRY in spec.extras else None

    @classmethod
    def displacing(cls, spec: Spec) -> str | None:
        """The field of the task, if any, by which a point of a sample lies elsewhere from one time to the next."""
        geometry = cls.of(spec)
        if geometry and geometry.crop:
            return "crop"
        return "augment" if geometry and geometry.moved else None


class GridTask(Task):
    """Derive from this rather than from `Task` where samples lie on a grid, and the task has these fields too."""

    whole_grid: ClassVar[tuple[str, ...]] = ()
    """Entries of `spec.extras` that describe the whole grid rather than one crop. Read them with `at_points`."""
    augments_itself: ClassVar[bool] = False
    """Whether its own step applies `augment`."""

    crop: Annotated[dict[str, PositiveInt], Field(min_length=1)] | None = None
    """Train on random crops of this size, by axis; the sample axis may be one. Predictions tile the grid with them."""
    overlap: _PerAxis = None
    """Points at each edge of a tile that only give it context: the model's reach. By default an eighth of the crop."""
    blend: _PerAxis = None
    """Further points over which one tile fades into the next. By default as many as `overlap`, if they fit."""
    augment: Augment | None = None
    """Random changes to the training samples."""

    def grid_axes(self, schema: Schema, spec: Spec) -> Sequence[str]:
        """The axes of space: `spec.extras["grid"]`, else those of the first variable that are not levels."""
        others = {schema.axis, *axes.level_axes(schema.template)}
        others |= {schema.window_axis} if Sampling.of(self.sampling(schema)).frames else set()
        own = [str(dim) for dim in schema.template[spec.variables[0]].dims if dim not in others]
        return list(spec.extras.get("grid") or own)

    def label_variables(self, schema: Schema) -> Sequence[str]:
        """Those that hold classes as floats, and so must not be interpolated. Whole numbers never are."""
        return [str(name) for name, own in schema.template.variables.items() if quantities.is_code(own.attrs)]

    def usual_crop(self, schema: Schema) -> Mapping[str, int]:
        """The crop along the axes that `crop` leaves out. By default they stay whole, and so must keep their length."""
        return {}

    def model_spec(self, schema: Schema) -> Spec:
        crop = self._crop(schema)
        for field in ("overlap", "blend"):
            is_ours = type(self).model_fields[field].annotation == GridTask.model_fields[field].annotation
            if is_ours and self.crop is None and not crop and getattr(self, field) is not None:
                raise ConfigError("without `crop` there are no tiles", hint="add one", field=f"task.{field}")
        if crop:  # only for training: data that is predicted may be smaller than a tile
            _check_axes(schema, Sampling.of(self.sampling(schema)), crop)
            _check_sizes(schema, crop)
        spec = self._spec_of_crop(schema, crop)
        if self._augment and (geometry := Geometry.of(spec)):
            _check_augment(self._augment, geometry, spec)
        return spec

    def training_sampling(self, schema: Schema) -> Mapping[str, Any]:
        arguments, crop = self.sampling(schema), self._crop(schema)
        rows = crop.pop(schema.axis, None)
        return {**arguments, **({"crop": crop} if crop else {}), **(_windows_for(schema, rows) if rows else {})}

    def training_batch(self, batch: Batch, step: Step) -> Batch:
        geometry = Geometry.of(step.spec)
        augment = self._augment if step.training else None
        if geometry is None or not (geometry.crop or augment):
            return batch
        if geometry.along:
            batch = _within_windows(batch, geometry, step)
        if self.whole_grid and (geometry.crop or geometry.moved):
            batch = {**batch, _POINTS: _points(batch, geometry)}
        return _augmented(batch, augment, geometry, step) if augment else batch

    def at_points(self, table: ArrayLike, along: Sequence[str], batch: Batch, spec: Spec) -> Tensor:
        """A table of the whole grid, whose axes are `along`, where each sample lies: `(batch, *along)`.

        An axis of length 1 stays so, and so does the batch's where all samples lie alike.
        """
        import torch

        values, geometry = devices.send(table, batch["index"].device), Geometry.of(spec)
        if geometry is None or _POINTS not in batch:
            return values[None]
        grid, picks = list(geometry.grid), []
        for dim, axis in enumerate(along):
            if axis == geometry.along and values.shape[dim] > 1:
                hint = "use a loss without weights, or fetch the data along another axis"
                raise ConfigError(
                    f"crops of the rows along '{axis}' do not know where they lie", hint=hint, field="task"
                )
            if axis in grid and values.shape[dim] > 1:
                below = math.prod(list(geometry.grid.values())[grid.index(axis) + 1 :])
                picks.append(_rearranged(batch[_POINTS] // below % geometry.grid[axis], grid, along))
            else:
                picks.append(_rearranged(torch.arange(values.shape[dim], device=values.device)[None], [axis], along))
        return values[tuple(picks)]

    def predictions(self, model: torch.nn.Module, batch: Batch, step: Step) -> Iterator[Prediction]:
        geometry = Geometry.of(step.spec)
        if step.spec.extras.get(_OTHER_EXTENT) and not getattr(model, "any_extent", True):
            hint = "leave `crop` as it was in training"
            raise ConfigError("this network takes only the size that it was trained on", hint=hint, field="task.crop")
        if geometry is None or not geometry.crop:
            return super().predictions(model, batch, step)
        return self.tiled_predictions(model, batch, step, geometry)

    def tiled_predictions(
        self, model: torch.nn.Module, batch: Batch, step: Step, geometry: Geometry
    ) -> Iterator[Prediction]:
        """`predict` on each tile of a batch of whole grids, put together."""
        import torch

        count, tilings = batch["index"].shape[0], self.tilings(geometry)
        lengths = _lengths(batch, geometry)
        whole = {**batch, _POINTS: _points(batch, geometry)} if self.whole_grid else batch
        known = {**geometry.axes, _POINTS: list(geometry.grid)}
        gathered = PredictionMosaic(geometry, lengths)
        for tiles in tile_groups(tilings, lengths, count):
            part = {name: cut(tensor, known.get(name, ()), tiles, tilings) for name, tensor in whole.items()}
            origins = torch.tensor([[int(stretch.points[0]) for stretch in tile.values()] for tile in tiles])
            part["origin"] = devices.send(origins.repeat_interleave(count, 0), batch["index"].device)
            for prediction in super().predictions(model, part, step):
                for number, tile in enumerate(tiles):
                    samples = slice(number * count, (number + 1) * count) if tiles[1:] else slice(None)
                    gathered.add(prediction, samples, tile)
        yield from gathered.predictions()

    def tiled_model(self, model: torch.nn.Module, geometry: Geometry) -> Any:
        """The model as a function of whole grids. The grid is the last axes of its arguments, and of what it gives.

        A task that calls its model on the model's own output tiles it so, lest the tiles' edges spread.
        """
        grid, tilings = list(geometry.grid), self.tilings(geometry)

        def on_tiles(*arguments: Tensor) -> Tensor:
            count, sides = arguments[0].shape[0], arguments[0].shape[-len(grid) :]
            lengths = dict(zip(grid, sides, strict=True))
            mosaic = Mosaic(lengths)
            for tiles in tile_groups(tilings, lengths, count):
                parts = [cut(own, grid if own.ndim > len(grid) else (), tiles, tilings) for own in arguments]
                found = model(*(part.nan_to_num(0.0) for part in parts))
                for tile, own in zip(tiles, found.unflatten(0, (len(tiles), -1)).unbind(), strict=True):
                    mosaic.add(None, own, grid, tile)
            return mosaic.wholes[None]

        return on_tiles

    def tilings(self, geometry: Geometry) -> dict[str, Tiling]:
        for field in ("overlap", "blend"):
            given = getattr(self, field)
            if isinstance(given, dict) and (stray := sorted(given.keys() - geometry.crop.keys())):
                hint = suggest(stray[0], geometry.crop, "cropped axes")
                raise ConfigError(f"'{stray[0]}' is not cropped", hint=hint, field=f"task.{field}")
        found = {}
        for axis, size in geometry.crop.items():
            overlap = _along(self.overlap, axis, size // _USUAL_OVERLAP)
            blend = _along(self.blend, axis, min(overlap, max(size - 2 * overlap, 0) // 2))
            if 2 * overlap + blend >= size:
                raise ConfigError(
                    f"an overlap of {overlap} at each edge and a blend of {blend} leave nothing of {size} in '{axis}'",
                    hint="lower them, or widen the crop",
                    field="task.overlap",
                )
            found[axis] = Tiling(size, 2 * overlap + blend, blend, axis in geometry.wraps)
        return found

    def serving(self, trained: Spec, schema: Schema, any_resolution: bool) -> Spec:
        geometry = Geometry.of(trained)
        trained_crop = geometry.crop if geometry else {}
        crop = self._crop(schema, trained_crop)
        if not (crop or trained_crop):
            return self._fitted_to(trained, self.spec(schema), schema, any_resolution)
        if (schema.axis in crop) != (schema.axis in trained_crop):
            message = f"'{schema.axis}' must be cropped in training and afterwards, or in neither"
            raise ConfigError(message, hint="leave `crop` as it was in training", field="task.crop")
        self._fitted_to(trained, self._spec_of_crop(schema, trained_crop), schema, any_resolution=False)
        given = self._spec_of_crop(schema, crop)
        extras = {name: value for name, value in trained.extras.items() if name != GEOMETRY}
        # A task lists as None what it will count in the training data.
        extras |= {name: own for name, own in given.extras.items() if own is not None or name in self.whole_grid}
        return replace(given, extras={**extras, _OTHER_EXTENT: crop != trained_crop})

    def free_axes(self) -> Sequence[str]:
        return list(self.crop) if isinstance(self.crop, Mapping) else []

    def _spec_of_crop(self, schema: Schema, crop: dict[str, int]) -> Spec:
        if not (crop or self._augment):
            return self.spec(schema)
        sampling = Sampling.of(self.sampling(schema))
        _check_axes(schema, sampling, crop)
        whole = _with_rows_inside(schema, crop[schema.axis]) if schema.axis in crop else schema
        spec = self.spec(_cropped(whole, crop))
        grid = self.grid_axes(whole, spec)
        if stray := [axis for axis in crop if axis not in grid]:
            hint = suggest(stray[0], grid, "grid's axes")
            raise ConfigError(f"'{stray[0]}' is not an axis of the task's grid", hint=hint, field="task.crop")
        framing = {whole.axis, whole.window_axis} if sampling.frames else {whole.axis}
        variables = whole.template.variables
        names = [name for name in sampling.variables or map(str, whole.template.data_vars) if name in variables]
        geometry = Geometry(
            grid={axis: whole.template.sizes[axis] for axis in grid},
            crop=crop,
            wraps=[axis for axis in crop if schema.roles.get(axis) == "periodic"],
            along=schema.axis if schema.axis in crop else None,
            axes={name: [str(dim) for dim in variables[name].dims if dim not in framing] for name in names},
            labels=list(self.label_variables(schema)),
            history=len(sampling.seen) if sampling.ahead else None,
            moved=bool(self._augment and self._augment.moves),
        )
        self.tilings(geometry)  # it refuses an overlap that does not fit
        tables = self.spec(whole).extras if self.whole_grid and crop else {}
        kept = {name: tables[name] for name in self.whole_grid if name in tables}
        return replace(spec, extras={**spec.extras, **kept, GEOMETRY: asdict(geometry)})

    def _crop(self, schema: Schema, trained: Mapping[str, int] | None = None) -> dict[str, int]:
        """Empty where a subclass has a `crop` of its own kind, or gives it to the loader itself.

        A usual crop depends on the data, so a `trained` model keeps the one that it had.
        """
        is_ours = isinstance(self.crop, Mapping) and not self.sampling(schema).get("crop")
        usual = {axis: (trained or {}).get(axis, size) for axis, size in self.usual_crop(schema).items()}
        return {**usual, **(self.crop or {})} if is_ours else usual

    @property
    def _augment(self) -> Augment | None:
        return self.augment if isinstance(self.augment, Augment) and not self.augments_itself else None


class PredictionMosaic:
    """The predictions for a whole grid, frame by frame, as those of its tiles are added."""

    def __init__(self, geometry: Geometry, lengths: Mapping[str, int]) -> None:
        self._axes, self._lengths = geometry.axes, lengths
        self._frames: dict[int, tuple[Prediction, Mosaic]] = {}

    def add(self, prediction: Prediction, samples: slice, tile: Tile) -> None:
        if prediction.frame not in self._frames:
            bare = replace(prediction, predicted={}, truth={}, baselines={})
            self._frames[prediction.frame] = bare, Mosaic(self._lengths)
        mosaic = self._frames[prediction.frame][1]
        parts = {(True, ""): prediction.predicted, (False, ""): prediction.truth}
        parts |= {(True, who): tensors for who, tensors in prediction.baselines.items()}
        for (is_predicted, who), tensors in parts.items():
            for name, tensor in tensors.items():
                if name not in self._axes and tensor.ndim > 1 + prediction.members:
                    hint = "predict variables of the data, or one number a sample"
                    raise ConfigError(f"'{name}' has axes of its own, so its tiles cannot be joined", hint=hint)
                own = tensor[samples].detach()
                mosaic.add((is_predicted, who, name), own, self._axes.get(name, ()), tile, blended=is_predicted)

    def predictions(self) -> Iterator[Prediction]:
        for bare, mosaic in self._frames.values():
            parts: dict[tuple[bool, str], dict[str, Tensor]] = {}
            for key, whole in mosaic.wholes.items():
                assert isinstance(key, tuple)
                parts.setdefault(key[:2], {})[key[2]] = whole
            predicted, truth = parts.pop((True, "")), parts.pop((False, ""), {})
            yield replace(bare, predicted=predicted, truth=truth, baselines={who: p for (_, who), p in parts.items()})


def _check_axes(schema: Schema, sampling: Sampling, crop: Mapping[str, int]) -> None:
    known = list(map(str, schema.template.dims))
    for axis in crop:
        field = f"task.crop.{axis}"
        if axis not in known:
            raise ConfigError(f"there is no axis '{axis}'", hint=suggest(axis, known, "axes"), field=field)
        if sampling.frames and axis in (schema.axis, schema.window_axis):
            hint = "crop the axes of space; other fields of the task say how many steps a sample has"
            raise ConfigError(f"the task takes windows, so '{axis}' cannot be cropped", hint=hint, field=field)
        if axis == schema.axis and (axes.has_independent_rows(axis, known) or schema.window_axis != axis):
            hint = "crop the axes within a row, or fetch the data `along` an axis of space or time"
            raise ConfigError(f"the rows along '{axis}' do not continue each other", hint=hint, field=field)


def _check_sizes(schema: Schema, crop: Mapping[str, int]) -> None:
    for axis, size in crop.items():
        length = _stretch_lengths(schema.index).max() if axis == schema.axis else schema.template.sizes[axis]
        if size > length:
            message = f"a crop of {size} does not fit the {length} points of '{axis}'"
            raise ConfigError(message, hint="shrink it, or leave the axis whole", field=f"task.crop.{axis}")


def _along(given: Any, axis: str, usual: int) -> int:
    found = given.get(axis) if isinstance(given, dict) else given
    return usual if found is None else int(found)


def _cropped(schema: Schema, crop: Mapping[str, int]) -> Schema:
    """The schema of one crop. It has its full size also where the grid is smaller, as a tile does."""
    template = schema.template
    places = {axis: np.minimum(np.arange(size), template.sizes[axis] - 1) for axis, size in crop.items()}
    return Schema(schema.index, template.isel(places))


def _with_rows_inside(schema: Schema, rows: int) -> Schema:
    """The schema whose samples are so many rows of this one each."""
    axis, template = schema.axis, schema.template
    variables = {
        name: xr.Variable(("sample", *own.dims), np.zeros((0, rows, *own.shape[1:]), own.dtype), own.attrs)
        if axis in own.dims
        else own
        for name, own in template.variables.items()
    }
    coords = {name: variables.pop(name) for name in template.coords}
    labels = schema.index.labels(np.minimum(np.arange(rows), schema.index.size - 1))
    coords |= {name: label for name, label in labels.items() if name != axes.SPLIT}
    return Schema(Index("sample", max(schema.index.size // rows, 1)), xr.Dataset(variables, coords, template.attrs))


def _stretch_lengths(index: Index) -> Any:
    return np.diff([0, *index.seams, index.size])


def _windows_for(schema: Schema, rows: int) -> dict[str, int]:
    """Windows about `rows` apart, with room for a crop to start anywhere before the next one does."""
    lengths = _stretch_lengths(schema.index)
    window = min([2 * rows - 1, *map(int, lengths[lengths >= rows])])
    room = int(lengths.max()) - window
    # They are spaced so that the last one ends with the longest stretch, or within a few rows of that.
    return {"window": window, "stride": room // math.ceil(room / rows) if room > 0 else rows}


def _within_windows(batch: Batch, geometry: Geometry, step: Step) -> Batch:
    """A crop along the sample axis, at a random place in each window of `_windows_for`."""
    import torch

    assert geometry.along is not None
    names = [name for name in batch if geometry.along in geometry.axes.get(name, ())]
    rows, index = geometry.crop[geometry.along], batch["index"]
    room = batch[names[0]].shape[1] - rows
    starts = torch.tensor([own.integers(room + 1) for own in step.generators(batch, _CROP_STREAM)])
    samples = torch.arange(len(index), device=index.device)[:, None]
    places = devices.send(starts[:, None] + torch.arange(rows), index.device)
    first_rows = devices.send(devices.on_host(index) + starts, index.device)
    return {**batch, **{name: batch[name][samples, places] for name in names}, "index": first_rows}


def _lengths(batch: Batch, geometry: Geometry) -> dict[str, int]:
    """Of the grid's axes, in a batch."""
    found = dict(geometry.grid)
    for name in geometry.axes.keys() & batch.keys():
        own = geometry.axes[name]
        found |= {axis: batch[name].shape[dim] for dim, axis in enumerate(own, start=-len(own)) if axis in found}
    return found


def _points(batch: Batch, geometry: Geometry) -> Tensor:
    """The entry `_POINTS` of a batch of crops, or of whole grids."""
    import torch

    index, grid = batch["index"], list(geometry.grid)
    origins = [axis for axis in geometry.crop if axis != geometry.along] if "origin" in batch else []
    flat = index.new_zeros(index.shape[0], *[1] * len(grid))
    for axis, length in _lengths(batch, geometry).items():
        places = torch.arange(length, device=index.device)[None]
        if axis in origins:
            places = (places + batch["origin"][:, origins.index(axis), None]) % geometry.grid[axis]
        flat = flat * geometry.grid[axis] + _rearranged(places, [axis], grid)
    return flat


def _rearranged(tensor: Tensor, given: Sequence[str], wanted: Sequence[str]) -> Tensor:
    """From `(batch, *given)` to `(batch, *wanted)`. A new axis has the length 1; a lost one leaves its first step."""
    tensor = tensor[(slice(None), *(slice(None) if axis in wanted else 0 for axis in given))]
    kept = [axis for axis in given if axis in wanted]
    tensor = tensor.permute(0, *(1 + kept.index(axis) for axis in wanted if axis in kept))
    return tensor[(slice(None), *(slice(None) if axis in kept else None for axis in wanted))]


def _check_augment(augment: Augment, geometry: Geometry, spec: Spec) -> None:
    augment.check_grid({**geometry.grid, **geometry.crop})
    plane = set(list(geometry.grid)[-2:])
    for name, own in geometry.axes.items():
        if augment.turns and len(plane & set(own)) == 1:
            message = f"'{name}' lies along only one of {sorted(plane)}, so it cannot be turned"
            raise ConfigError(message, hint="spread it over the grid, or only flip", field="task.augment")
    both = set(spec.variables) & set(spec.targets)
    if (augment.noise or augment.erase) and both and geometry.history is None:
        message = f"'{min(both)}' is both seen and predicted, so noise or erasing would spoil its target too"
        hint = "remove `noise` and `erase`; or tell them apart, in the spec's `variables` and `extras['targets']`"
        raise ConfigError(message, hint=hint, field="task.augment")


def _augmented(batch: Batch, augment: Augment, geometry: Geometry, step: Step) -> Batch:
    import torch

    grid, sides = list(geometry.grid), _lengths(batch, geometry)
    draws, changed = Draws(step.generators(batch, _AUGMENT_STREAM), grid), dict(batch)
    for name, own in {**geometry.axes, _POINTS: grid}.items():
        if name not in batch or not set(own) & set(grid):
            continue
        given = ["frame"] * (batch[name].ndim - 1 - len(own)) + own
        arranged = [*(axis for axis in given if axis not in grid), *grid]
        fields = _rearranged(batch[name], given, arranged)
        fields = fields.expand(*fields.shape[: -len(grid)], *sides.values())
        flat = (len(fields), -1, *sides.values())
        fields = augment.move(fields.reshape(flat), draws, name in geometry.labels).reshape(fields.shape)
        if (augment.noise or augment.erase) and name in step.spec.variables and name not in geometry.labels:
            seen = fields[:, : geometry.history] if "frame" in given else fields
            spoiled = augment.spoil(seen.reshape(flat), draws).reshape(seen.shape)
            fields = torch.cat([spoiled, fields[:, seen.shape[1] :]], dim=1)
        changed[name] = _rearranged(fields, arranged, given)
    return changed
