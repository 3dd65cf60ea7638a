"""`model_deviation`: which of some frames several potentials disagree on, and so which to label next."""

from __future__ import annotations

import csv
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline import (
    ConfigError,
    DataError,
    DataStage,
    Index,
    Job,
    JobContext,
    Outcome,
    Rows,
    Schema,
    Trained,
    Url,
    events,
    launch,
)
from stages.atoms import deviation
from stages.atoms.neighbor_stages import type_map
from stages.atoms.table import NUMBER, PBC, SYSTEM

if TYPE_CHECKING:
    from pipeline import World
    from stages.atoms.frozen import Configuration

_FRAMES_AT_ONCE = 32
_PARAMETERS = ("fparam", "aparam")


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
        type_map(schemas["input"].template)

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_measure, self, context), self.resources, emit)


class _Frames:
    """The rows of a job's input as configurations."""

    def __init__(self, context: JobContext, rows: NDArray[np.int64]) -> None:
        stored = context.data["input"]
        self._group, self.rows = stored.open(context.storage), rows
        self.elements = type_map(stored.schema.template)
        labels = {name: label.values for name, label in stored.schema.index.labels(rows).items()}
        self.systems, self.numbers = labels.get(SYSTEM, np.full(len(rows), "frames")), labels.get(NUMBER, rows)

    def read(self, places: NDArray[np.int64]) -> Iterator[Configuration]:
        """Some of the rows, by their places among those."""
        from stages.atoms.frozen import Configuration

        arrays = self._group.arrays
        names = [name for name in ("coord", "type", "box", "periodic", PBC, *_PARAMETERS) if name in arrays]
        rows = self.rows[places]
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else []:
            span = slice(int(run[0]), int(run[-1]) + 1)
            found = {name: self._group.read(name, (span, *arrays[name].whole[1:])) for name in names}
            for row in range(len(run)):
                frame = {name: values[row] for name, values in found.items()}
                real, periodic = frame["type"] >= 0, frame.get(PBC, frame.get("periodic", True))
                given = {name: frame[name] for name in _PARAMETERS if name in frame}
                given |= {"aparam": given["aparam"][real]} if "aparam" in given else {}
                elements = [self.elements[kind] for kind in frame["type"][real]]
                box = frame.get("box") if np.any(periodic) else None
                yield Configuration(frame["coord"][real], elements, box, periodic, given)


def _measure(stage: ModelDeviation, context: JobContext, world: World) -> Outcome:
    from stages.atoms.frozen import Frozen

    urls = [own if isinstance(own, str) else context.folders[f"models.{i}"] for i, own in enumerate(stage.models)]
    models = [Frozen.read(context.storage, url).on(world.device) for url in urls]
    deviation.check_models(models)
    parts = context.data["input"].schema.index.rows_of(stage.split)
    frames = _Frames(context, np.concatenate([np.arange(part.start, part.stop) for part in parts]))
    blocks = np.split(np.arange(len(frames.rows)), range(_FRAMES_AT_ONCE, len(frames.rows), _FRAMES_AT_ONCE))
    found: dict[int, dict[str, float]] = {}
    for block in blocks[world.rank :: world.size]:
        for place, atoms in zip(block.tolist(), frames.read(block), strict=True):
            try:
                found[place] = deviation.deviation([model(atoms) for model in models], stage.relative)
            except DataError as error:
                error.message = f"in frame {frames.numbers[place]} of {frames.systems[place]}, {error.message}"
                raise
        world.emit(events.Progress(context.name, "frames", int(block[-1]) + 1, len(frames.rows)))
    figures = [own for _, own in sorted(item for share in world.gather(found) for item in share.items())]
    return Outcome() if world.rank else _conclude(stage, context, frames, figures)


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
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["system", "frame", "max_devi_f", "candidate_system", "candidate_frame"])
    for place, atoms in zip(chosen.tolist(), frames.read(chosen), strict=True):
        form = tuple(atoms.elements), atoms.box is None
        folder, members = systems.setdefault(form, (f"candidates/{len(systems):03d}", []))
        table.writerow([frames.systems[place], frames.numbers[place], largest[place], folder, len(members)])
        members.append(atoms)
    if any(atoms.box is not None and not np.all(atoms.periodic) for _, own in systems.values() for atoms in own):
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
            np.save(file := io.BytesIO(), np.reshape(values, (len(members), -1)))
            files[f"set.000/{name}.npy"] = file.getvalue()
    return files
