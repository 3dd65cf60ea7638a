"""`Training`: the job that fits a model. It describes the run; `fit.py` carries it out."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pipeline import limits
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Index, Rows, Schema, row_numbers
from pipeline.batch_sizes import check_batch_size, check_plain
from pipeline.errors import ConfigError
from pipeline.events import Listener, Tabulated
from pipeline.graph.chain import replay
from pipeline.graph.component import Role, Url
from pipeline.graph.data import DataStage
from pipeline.graph.job import Job, JobContext, Outcome, StoredData
from pipeline.graph.stage import Label
from pipeline.loader.sampler import Population, Sampler
from pipeline.models import pretrained
from pipeline.models.parts import Model, Optimizer, Scheduler
from pipeline.models.task import Task
from pipeline.ranks.launch import launch
from pipeline.ranks.placement import find_placement
from pipeline.storage.access import Storage
from pipeline.storage.quota import DiskCache
from pipeline.training import records
from pipeline.training.reading import reading_entries
from pipeline.training.settings import Checkpointing, EarlyStopping, settings_from
from pipeline.training.tracking import Tracker, tracking
from pipeline.training.tuning import Groups, Init, LoRA, Patterns
from pipeline.units import parse_bytes

if TYPE_CHECKING:
    from pipeline.ranks.world import World

_Word = Annotated[str, Field(pattern="^[a-z]")]


class Trained(Job):
    """A job whose folder holds a model, which `evaluate`, `export` and `init_from` accept."""

    @property
    def training(self) -> Training:
        """The run that defines the model, its task and its data."""
        raise NotImplementedError

    @property
    def reads_when_planned(self) -> bool:
        """Whether `training` is read from storage, so that nothing should ask for it while a catalog is loaded."""
        source = getattr(self, "input", None)
        return isinstance(source, Trained) and source.reads_when_planned

    @property
    def has_data(self) -> bool:
        """False for a model from elsewhere, whose `training.input` only stands for its data."""
        source = getattr(self, "input", None)
        return source.has_data if isinstance(source, Trained) else True

    def prepare_data(self, data: DataStage) -> DataStage:
        """Other data, taken through the transforms that the model's own had."""
        training = self.training
        return replay(training.input, data, training.model.takes_any_resolution, training.task.free_axes())


class Training(Trained):
    """Trains `model` for `task` on the training split of `input`."""

    reads_in_place = True
    length_fields: ClassVar[tuple[str, ...]] = ("epochs", "steps")
    prediction_fields: ClassVar[tuple[str, ...]] = ("task",)

    input: DataStage
    task: Task
    model: Model
    init_from: Trained | Url | None = None
    """Start from the weights of another stage, a model's folder, a checkpoint's, a safetensors file, a state dict
    that torch saved, or a model on the Hugging Face hub: `hf://owner/name`."""
    init: Init | None = None
    """Load only a part of those weights, or load them under other names."""
    freeze: Annotated[Patterns | None, Role.UNORDERED] = None
    """Parameters that are not trained, by name: `["embed.*"]`. A frozen batch norm keeps its statistics."""
    lora: LoRA | None = None
    optimizer: Optimizer
    optimizers: Annotated[dict[str, Optimizer], Role.UNORDERED] = Field(default_factory=dict)
    """For a task with several: those that differ from `optimizer`, by name."""
    parameter_groups: Groups | None = None
    """Arguments of the optimizer that differ for some parameters: `{backbone: {lr: 1e-5}, "*.bias":
    {weight_decay: 0}}`. All patterns that match apply, and the later one wins."""
    scheduler: Scheduler | None = None
    """Without one, the learning rate is constant. Each optimizer gets its own."""
    batch_size: limits.Samples | Annotated[tuple[limits.Samples, ...], Field(min_length=1)] | _Word = 32
    """The samples of one optimizer step, whatever the number of ranks. A sampler may take `auto` or a list."""
    sampler: Sampler | None = None
    """Draws the training batches. By default the task's, or else the loader's shuffle."""
    accumulate: PositiveInt = 1
    """Each rank takes its share of a batch in this many parts, to save memory."""
    drop_last: bool = False
    """Leave out each epoch's last batch if it is short."""
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    """The length of the run, instead of `epochs`."""
    seed: NonNegativeInt = 0
    clip_norm: PositiveFloat | None = None
    """Scale the gradient down where its norm is larger."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    deterministic: bool = False
    """Allow only deterministic kernels."""
    sync_batch_norm: bool = False
    """Take batch norm's statistics over all ranks."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, which is what is validated and saved."""
    monitor: str = "val/loss"
    """The figure that says which epoch is best."""
    maximize: bool = False
    """Whether more of it is better."""
    early_stopping: EarlyStopping | None = None
    weights: Literal["last", "best"] | None = None
    """Which to save; by default the best with `early_stopping`, else the last."""
    buffer: Annotated[int, BeforeValidator(parse_bytes)] = 2_000_000_000
    """The loader's mixing pool, for all ranks together. It decides the order of the samples."""
    split: str | None = "train"
    """The rows to train on. Data that was never split is used whole."""
    validation: str | None = "val"
    """The split that is evaluated after each epoch; the default one need not exist."""
    disk_cache: Annotated[Url | None, Role.OPERATIONAL] = None
    """A local folder that keeps what is read from a remote cache, for later epochs and runs."""
    disk_cache_size: Annotated[Annotated[int, BeforeValidator(parse_bytes)] | None, Role.OPERATIONAL] = None
    """The most that it may hold, such as `200GB`. What does not fit is downloaded each epoch."""
    compile: Annotated[bool | str, Role.OPERATIONAL] = False
    """Run the model through `torch.compile`; text names a backend."""
    activation_checkpointing: Annotated[bool | Patterns, Role.OPERATIONAL] = False
    """Save memory by running layers again in the backward pass: the model's blocks, or those named, `["blocks.*"]`."""
    checkpoint: Annotated[Checkpointing, Role.OPERATIONAL] = Field(default_factory=Checkpointing)
    log_every: Annotated[PositiveInt, Role.OPERATIONAL] = 50
    """Steps between lines of `metrics.jsonl`."""
    log_validation: Annotated[NonNegativeInt, Role.OPERATIONAL] = 0
    """Validation batches that are scored for each of those lines; the same ones each time."""
    trackers: Annotated[tuple[Tracker, ...], Role.OPERATIONAL] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        DiskCache.of(self.disk_cache, self.disk_cache_size)
        self._check_length()
        if self.init and self.init_from is None:
            raise ConfigError(
                "`init` says how to load weights, and none are given", hint="add `init_from`", field="init"
            )
        self.check_ranks(self.resources.ranks if self.resources else 1)
        if self.drop_last and self.drawn_by:
            raise ConfigError("a sampler decides the batches, so none is dropped", hint="remove it", field="drop_last")
        if isinstance(self.batch_size, int) and self.accumulate > self.batch_size:
            message = f"a batch of {self.batch_size} cannot be cut into {self.accumulate} parts"
            raise ConfigError(message, hint="`batch_size` counts the samples of all parts together", field="accumulate")
        return self

    def _check_length(self) -> None:
        if self.epochs and self.steps:
            raise ConfigError("both `epochs` and `steps` are given", hint="keep one of them", field="steps")
        if not (self.epochs or self.steps):
            raise ConfigError("the length of the run is not given", hint="add `epochs: 5` or `steps: 1000`")

    @property
    def training(self) -> Training:
        return self

    @property
    def saves_best(self) -> bool:
        return self.weights == "best" or (self.weights is None and self.early_stopping is not None)

    @property
    def held_out_batch(self) -> int:
        """The samples that are validated or scored at once: no more than any training batch is known to hold."""
        return 1 if isinstance(self.batch_size, str) else int(np.min(self.batch_size))

    @property
    def drawn_by(self) -> Sampler | None:
        return self.sampler or self.task.sampler()

    def input_labels(self, own: frozenset[Label]) -> list[Label]:
        return [(name, "") for name in self.task.class_variables()]

    def check_ranks(self, ranks: int) -> None:
        """Refuse a batch that so many ranks cannot share. A sampler's may be shared unequally."""
        if not self.drawn_by:
            check_batch_size(check_plain(self.batch_size), ranks)

    def splits(self, index: Index) -> tuple[str | None, str | None]:
        """The training split (None for all rows) and the validation split (None for no validation)."""
        training = None if self.split == "train" and not index.splits else self.split
        return training, None if self.validation == "val" and "val" not in index.splits else self.validation

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        index = indexes["input"]
        training, validation = self.splits(index)
        held_out = index.rows_of(validation, field="validation") if validation else []
        return {"input": [*index.rows_of(training), *held_out]}

    def identify_sources(self, storage: Storage) -> Any:
        return pretrained.version(storage, self.init_from) if isinstance(self.init_from, str) else None

    def check(self, schemas: Mapping[str, Schema]) -> None:
        schema = schemas["input"]
        split, validation = self.splits(schema.index)
        spec = self.model.describe_data(self.task.model_spec(schema), schema)
        self.model.check(spec)
        self.task.check_training(spec)
        self.task.check_split(schema, split, "task")
        if sampler := self.drawn_by:
            sampler.check(self._population(schema))
        if validation:
            self.task.check_split(schema, validation, "validation")
        elif self.monitor.startswith("val/") and (self.saves_best or self.early_stopping):
            raise ConfigError(
                f"the best epoch is chosen by '{self.monitor}', but there is no validation split",
                hint="add a split named `val`, or set `monitor: train/loss`",
                field="early_stopping" if self.early_stopping else "weights",
            )
        elif self.validation and (near := [name for name in schema.index.splits if name.lower().startswith("val")]):
            warnings.warn(f"nothing is validated: add `validation: {near[0]}` to use that split", stacklevel=1)
        if place := find_placement():
            self.check_ranks(place.size)
        for tracker in self.trackers:
            tracker.check()

    def reading(self, data: Mapping[str, StoredData], storage: Storage) -> Mapping[str, Any]:
        if (source := data.get("input")) is None:
            return {}
        group, (split, _) = source.open(storage), self.splits(source.schema.index)
        try:
            sampling = Sampling.of(self.task.sampling(source.schema))
            return reading_entries(group, sampling, split, self.held_out_batch, self.buffer)
        except ConfigError:  # the task is for variables that a stage has yet to make; else the run will say so
            return {}

    def before_run(self, context: JobContext) -> None:
        batch_size, data = self.held_out_batch, context.data["input"]
        split = self.splits(data.schema.index)[0]
        records.save_description(self, self.task, self.model, self.seed, batch_size, context, data, split)

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        if (sampler := self.drawn_by) and (table := sampler.summary(self._population(context.data["input"].schema))):
            emit(Tabulated(context.name, table))
        with tracking(self.trackers, self, context, emit) as listener:
            return launch(partial(_train, self, context), self.resources, listener)

    def _population(self, schema: Schema) -> Population:
        """The training rows, as far as they are known without reading them."""
        rows = row_numbers(schema.index.rows_of(self.splits(schema.index)[0]))
        labels = {name: label.values for name, label in schema.index.coords.items()}
        return Population(rows, self.batch_size, self.seed, labels.get)


def _train(training: Training, context: JobContext, world: World) -> Outcome:
    from pipeline.training.fit import FitSettings, fit

    return fit(settings_from(training, FitSettings), context, world)
