"""`model_deviation`: which of some frames several potentials disagree on, and so which to label next."""

from __future__ import annotations

import csv
import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    Job,
    JobContext,
    Outcome,
    Rows,
    Schema,
    Trained,
    Url,
    World,
    events,
    launch,
)
from stages.atoms import deviation
from stages.atoms.frames import INPUTS, Configuration, configurations, naming, type_map
from stages.atoms.table import NUMBER, SYSTEM

_FRAMES_AT_ONCE = 32


class ModelDeviation(Job):
    """Writes `model_devi.out`, as `dp model-devi` does, for frames that need no labels and no neighbour lists.

    With `trust`, it also writes the frames that are worth labelling, as DeePMD systems in `candidates/`.
    """

    input: DataStage
    models: tuple[Trained | Url, ...]
    """Potentials that differ in their seed, such as all of a sweep: `["model[*]"]`. Files and folders do too."""
    split: str | None = None
    """The rows to use; by default all."""
    trust: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """A frame is a candidate if its `max_devi_f` is at least the first and below the second, in eV/Å."""
    limit: PositiveInt | None = None
    """Write at most this many candidates, drawn at random."""
    seed: NonNegativeInt = 0
    relative: PositiveFloat | None = None
    """Divide each atom's deviation by the length of its mean force plus this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.models) < 2:
            raise deviation.too_few_models()
        if self.trust:
            deviation.check_trust(self.trust)
        elif self.limit:
            raise ConfigError("nothing says which frames are candidates", hint="add `trust`", field="limit")
        return self

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return {"input": indexes["input"].rows_of(self.split, field="split")}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        type_map(schemas["input"].empty())

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_measure, self, context), self.resources, emit)


class _Frames:
    """The rows of a job's input that it measures. A frame's *place* is its number among those."""

    def __init__(self, context: JobContext, split: str | None) -> None:
        stored = context.data["input"]
        self._schema = stored.schema
        self._group = stored.open(context.storage)
        self.axis = stored.schema.axis
        self.elements = type_map(stored.schema.template)
        self.rows = np.concatenate([np.arange(part.start, part.stop) for part in stored.schema.index.rows_of(split)])
        labels = {name: label.values for name, label in stored.schema.index.labels(self.rows).items()}
        self.systems = labels.get(SYSTEM, np.full(len(self.rows), "frames"))
        self.numbers = labels.get(NUMBER, self.rows)

    def read(self, places: NDArray[np.int64]) -> xr.Dataset:
        rows = self.rows[places]
        names = [name for name in INPUTS if name in self._schema.row_variables]
        data = self._schema.assemble(rows, {name: self._group.take(name, {self.axis: rows}) for name in names})
        return data.assign_coords(
            {SYSTEM: (self.axis, self.systems[places]), NUMBER: (self.axis, self.numbers[places])}
        )


def _measure(stage: ModelDeviation, context: JobContext, world: World) -> Outcome:
    """The ranks take blocks of frames in turn, and the first one writes the results."""
    from stages.atoms.frozen import Frozen

    urls = [own if isinstance(own, str) else context.folders[f"models.{i}"] for i, own in enumerate(stage.models)]
    models = [Frozen.read(context.storage, url).on(world.device) for url in urls]
    deviation.check_models(models)
    frames = _Frames(context, stage.split)
    count = len(frames.rows)
    found: dict[int, dict[str, float]] = {}
    for start in range(0, count, _FRAMES_AT_ONCE)[world.rank :: world.size]:
        stop = min(start + _FRAMES_AT_ONCE, count)
        data = frames.read(np.arange(start, stop))
        for row, atoms in enumerate(configurations(data, frames.axis)):
            with naming(data, row):
                found[start + row] = deviation.deviation([model(atoms) for model in models], stage.relative)
        world.emit(events.Progress(context.name, "frames", stop, count))
    found = {place: figures for share in world.gather(found) for place, figures in share.items()}
    if world.rank:
        return Outcome()
    return _conclude(stage, context, frames, [found[place] for place in range(count)])


def _conclude(
    stage: ModelDeviation, context: JobContext, frames: _Frames, figures: Sequence[Mapping[str, float]]
) -> Outcome:
    lines = []
    for system, places in itertools.groupby(range(len(figures)), lambda place: frames.systems[place]):
        lines += [f"# {system}\n", deviation.HEADER]
        lines += [deviation.line(int(frames.numbers[place]), figures[place]) for place in places]
    context.write(deviation.NAME, "".join(lines).encode())
    largest = np.array([own["max_devi_f"] for own in figures])
    metrics: dict[str, float] = {"frames": len(largest), "max_devi_f/median": float(np.median(largest))}
    if stage.trust:
        candidates = np.flatnonzero(deviation.is_candidate(largest, stage.trust))
        accurate = int((largest < stage.trust[0]).sum())
        chosen = np.sort(np.random.default_rng(stage.seed).permutation(candidates)[: stage.limit])
        _write_candidates(context, frames, chosen, largest)
        metrics |= {"accurate": accurate, "candidates": len(candidates)}
        metrics |= {"failed": len(largest) - accurate - len(candidates), "chosen": len(chosen)}
    return Outcome(metrics)


def _write_candidates(context: JobContext, frames: _Frames, chosen: NDArray[np.int64], largest: NDArray[Any]) -> None:
    """A system for each sequence of atoms, and a table that says where each frame came from."""
    systems: dict[Any, tuple[str, list[Configuration]]] = {}
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["system", "frame", "max_devi_f", "candidate_system", "candidate_frame"])
    candidates = list(configurations(frames.read(chosen), frames.axis)) if len(chosen) else []
    for place, atoms in zip(chosen.tolist(), candidates, strict=True):
        form = tuple(atoms.elements), atoms.box is None
        folder, members = systems.setdefault(form, (f"candidates/{len(systems):03d}", []))
        table.writerow([frames.systems[place], frames.numbers[place], largest[place], folder, len(members)])
        members.append(atoms)
    if any(atoms.box is not None and not np.all(atoms.periodic) for atoms in candidates):
        warnings.warn(
            "some candidates repeat along only one or two vectors, which a DeePMD system cannot say, so they are "
            "written as periodic along all three; give them vacuum, or take the frames that candidates.csv names",
            stacklevel=1,
        )
    context.write("candidates.csv", text.getvalue().encode())
    for folder, members in systems.values():
        for name, data in _system_files(members, frames.elements).items():
            context.write(f"{folder}/{name}", data)


def _system_files(members: Sequence[Configuration], elements: Sequence[str]) -> dict[str, bytes]:
    """The files of a DeePMD system, by their paths in its folder."""
    first = members[0]
    files = {
        "type.raw": "".join(f"{elements.index(name)}\n" for name in first.elements).encode(),
        "type_map.raw": "".join(f"{name}\n" for name in elements).encode(),
    }
    arrays: dict[str, list[Any]] = {"coord": [atoms.coord for atoms in members]}
    arrays |= {name: [atoms.parameters[name] for atoms in members] for name in first.parameters}
    if first.box is None:
        files["nopbc"] = b""
    else:
        arrays["box"] = [atoms.box for atoms in members]
    for name, values in arrays.items():
        if not np.isnan(values).all():
            file = io.BytesIO()
            np.save(file, np.reshape(values, (len(members), -1)))
            files[f"set.000/{name}.npy"] = file.getvalue()
    return files
