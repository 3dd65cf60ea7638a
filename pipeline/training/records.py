"""What is written down about a run: what rebuilds its model, its catalog, and its surroundings."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import itertools
import os
import platform
import socket
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from pipeline.graph.chain import Chain
from pipeline.graph.conformity import step_of
from pipeline.graph.description import describe
from pipeline.graph.job import JobContext, StoredData
from pipeline.graph.recipe import recipe
from pipeline.graph.stage import Stage, unswept
from pipeline.graph.transform import Transform
from pipeline.graph.walk import inputs_first
from pipeline.models import belongings, coverage
from pipeline.models.folder import ModelFolder, Parts
from pipeline.models.parts import Model
from pipeline.models.task import Task
from pipeline.units import cores

if TYPE_CHECKING:
    from pipeline.ranks.world import World

_PACKAGES = ("chunkline", "torch", "numpy", "xarray", "zarr", "dask")
_SLURM = ("JOB_ID", "JOB_NAME", "JOB_NODELIST", "JOB_PARTITION", "CLUSTER_NAME", "ARRAY_TASK_ID", "RESTART_COUNT")


def save_description(
    stage: Stage,
    task: Task,
    model: Model,
    seed: int,
    batch_size: int,
    context: JobContext,
    data: StoredData,
    split: str | None,
) -> None:
    """Write what rebuilds a model without its catalog. Not from a rank, where users' classes may have no file."""
    import yaml

    components, schema = [task, model, *(step for _, step in data.chain.steps)], data.schema
    described, named = [describe(part, to_rebuild=True) for part in components], list[str]()
    codes = [recipe(part, files=named)["code"] for part in components]
    label = schema.index.labels(range(1)).get(schema.axis)
    unknown = coverage.never_known(task, schema, data.open(context.storage), schema.index.rows_of(split))
    parts = Parts(
        task=described[0],
        model=described[1],
        code={"task": codes[0], "model": codes[1]},
        steps=described[2:],
        seed=seed,
        axis=schema.axis,
        template=schema.template,
        time_step=step_of(schema),
        roles=schema.declared_roles,
        source=data.chain.source,
        first_label=None if label is None else xr.Dataset(coords={schema.axis: label}),
        batch_size=batch_size,
        never_known=xr.Dataset(unknown) if unknown else None,
        belongings=belongings.pack(context.storage, context.folder, described, named, context.cache),
    )
    folder = ModelFolder(context.storage, context.folder)
    folder.save_parts(parts, yaml.safe_dump({"stages": _stages(stage, context.name, data.chain)}, sort_keys=False))
    folder.save_chain(data.chain)
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    folder.add_to_run({"started": now, "git": _commit(stage)})


def save_surroundings(folder: ModelFolder, world: World, facts: dict[str, Any]) -> None:
    """Add versions, hardware and the SLURM job to the run's record. Every rank calls it."""
    import torch

    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else _processor()
    rank = {"host": socket.gethostname(), "device": device, "cores": cores(), "threads": torch.get_num_threads()}
    hardware = {"platform": platform.platform(), "ranks": world.gather(rank)}
    if world.rank == 0:
        packages = {name: _version(name) for name in _PACKAGES}
        versions = {"python": platform.python_version(), **packages, "cuda": torch.version.cuda}
        slurm = {name.lower(): os.environ[f"SLURM_{name}"] for name in _SLURM if f"SLURM_{name}" in os.environ}
        folder.add_to_run({**facts, "versions": versions, "hardware": hardware, "slurm": slurm or None})


def _stages(last: Stage, last_name: str, chain: Chain) -> dict[str, Any]:
    stages: dict[str, Any] = {}
    names: dict[int, str] = {}

    def name_and_enter(stage: Stage) -> Iterable[Stage]:
        label = stage._origin.name if stage._origin else stage.definition()[0].__name__.lower()
        base = unswept(last_name if stage is last else label)  # a sweep's values are fields here
        taken = set(names.values())
        numbered = (f"{base}_{number}" if number > 1 else base for number in itertools.count(1))
        names[id(stage)] = next(name for name in numbered if name not in taken)
        return Stage.inputs(stage).values()

    copies: dict[int, list[Transform]] = {}  # each step is a copy of its stage, with the same input
    for _, step in chain.steps:
        copies.setdefault(id(step.input), []).append(step)
    for stage in inputs_first(last, name_and_enter):
        stages[names[id(stage)]] = describe(stage, lambda source: names[id(source)])
        for step in copies.get(id(getattr(stage, "input", None)), ()):
            if type(step) is type(stage) and recipe(step) == recipe(stage):
                stages[names[id(stage)]] |= step.settled_fields()
    return stages


def _commit(stage: Stage) -> dict[str, Any] | None:
    """Of the repository that holds the catalog, or else the working directory."""
    home = Path(stage._origin.locate(None).file).parent if stage._origin else Path()

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(home), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, subprocess.SubprocessError):
        return None


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
