"""Stages: the nodes of a graph. A stage's inputs are its fields that hold other stages."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr

from pipeline import limits
from pipeline.errors import Location
from pipeline.graph.component import Component

_FAR_BACK = 32


class Resources(BaseModel):
    """The hardware that a stage runs on. It never changes a key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    ranks: limits.Processes = 1
    """Processes that share each batch: one a GPU, or several on the CPU's cores."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: limits.Processes | None = None
    """torch's threads in each rank; by default the cores are shared out."""


@dataclass(frozen=True)
class Settings:
    """What a catalog says about where to run."""

    name: str = ""
    cache: str | None = None
    storage: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    scheduler: str | None = None
    workers: int | None = None
    slurm: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Arguments of dask-jobqueue's `SLURMCluster`."""
    folder: str = ""
    """The folder that the catalog lies in."""


@dataclass(frozen=True)
class Origin:
    """Where in a catalog a stage was written."""

    name: str
    lines: Mapping[str, Location]
    """The line of each field, by its dotted path. The stage's own line is under the empty path."""
    settings: Settings
    choice: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For each (stage, field) that is swept here or upstream, the label of this variant's value."""

    def locate(self, path: str | None) -> Location:
        path = path or ""
        while path not in self.lines:
            path = path.rpartition(".")[0]
        return self.lines[path]


Label = tuple[str, Literal["", "scaled", "averaged"]]
"""A variable that a task takes for class labels, and what a stage on its way there would do to a measurement."""


class Stage(Component):
    """A step whose result is cached. Derive from `Transform`, `DataStage` or `Job`."""

    entry_points: ClassVar[str] = "stages"

    cache: bool | None = None
    """Store the result (true) or fuse it into its consumers (false). By default cheap stages are fused."""
    resources: Resources | None = None

    _usual_name: ClassVar[str] = ""
    """What to call it outside a catalog, where the name of its class would mean nothing to a user."""
    _origin: Origin | None = PrivateAttr(default=None)
    _labels: frozenset[Label] = PrivateAttr(default=frozenset())

    def inputs(self) -> Mapping[str, Stage]:
        """The stages that this one consumes, by field: `input`, or `inputs.0` for an item of a list."""
        return {
            f"{name}.{key}" if key else name: stage for name, value in self for key, stage in stages_in(value).items()
        }

    def input_labels(self, own: frozenset[Label]) -> Iterable[Label]:
        """The variables of its inputs that are labels, given those of its output. A catalog tells the sources."""
        return own

    def upstream(self, *, fields_only: bool = False) -> Iterator[Stage]:
        """Every stage that this one depends on, nearest first.

        With `fields_only`, only those that fields name. Finding the others may take a model that is not published yet.
        """

        def inputs_of(stage: Stage) -> Iterable[Stage]:
            return (Stage.inputs(stage) if fields_only else stage.inputs()).values()

        seen: dict[int, Stage] = {}  # they are kept, since `inputs` may make stages whose ids would be used again
        pending = list(inputs_of(self))
        while pending:
            stage = pending.pop(0)
            if id(stage) not in seen:
                seen[id(stage)] = stage
                yield stage
                pending += inputs_of(stage)

    def __getstate__(self) -> dict[Any, Any]:
        # Pickle recurses into each input. Given a stage far back first, it takes a long chain in strides.
        return {"far_back": _far_back(self), **super().__getstate__()}

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        is_long = _far_back(self) is not None
        return ((name, ... if is_long and stages_in(value) else value) for name, value in super().__repr_args__())


def _far_back(stage: Stage) -> Stage | None:
    """A stage some way upstream, if the chain is that long."""
    return next(itertools.islice(stage.upstream(fields_only=True), _FAR_BACK, None), None)


def name_of(stage: Stage) -> str:
    """What its catalog calls a stage, such as `model[seed=0]`; without a catalog, its class in snake case."""
    if stage._origin:
        return stage._origin.name
    return stage._usual_name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stage.definition()[0].__name__).lower()


def unswept(name: str) -> str:
    """The catalog's entry that a name belongs to: `model` for `model[seed=0]`."""
    return name.partition("[")[0]


def settings_of(stage: Stage) -> Settings:
    """The settings of the catalog that the stage was written in. They are empty for any other stage."""
    return stage._origin.settings if stage._origin else Settings()


def swept_values(stage: Stage) -> dict[str, str]:
    """For a variant of a sweep, the value of each field that is swept there or before it, as its name has it."""
    return {path: label for (_, path), label in stage._origin.choice.items()} if stage._origin else {}


def named_inputs(stage: Stage) -> list[Stage]:
    """The stages of its catalog that a stage's fields name. One that only reads a job's store stands for that job."""
    sources = Stage.inputs(stage).values()
    return [found for source in sources for found in ([source] if source._origin else named_inputs(source))]


def announce_labels(stages: Sequence[Stage]) -> None:
    """Tell each stage which of its variables a task takes for labels. Every stage comes after its inputs."""
    for _ in range(2):  # a job that uses a model learns its labels in the first pass
        for stage in reversed(stages):
            if labels := frozenset(stage.input_labels(stage._labels)):
                for source in named_inputs(stage):
                    source._labels |= labels


def stages_in(value: Any) -> dict[str, Stage]:
    """The stages that a field's value is or holds."""
    if isinstance(value, Stage):
        return {"": value}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {str(key): item for key, item in items if isinstance(item, Stage)}
