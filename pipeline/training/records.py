"""What is written down about a run: what rebuilds its model, its catalog, and its surroundings."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import socket
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.arrays import serial
from pipeline.graph.chain import Chain
from pipeline.graph.conformity import step_of
from pipeline.graph.description import describe
from pipeline.graph.job import JobContext, StoredData
from pipeline.graph.recipe import recipe
from pipeline.graph.stage import Stage
from pipeline.models import folder
from pipeline.units import cores

if TYPE_CHECKING:
    from pipeline.ranks.world import World
    from pipeline.training.training import Trained

_PACKAGES = ("chunkline", "torch", "numpy", "xarray", "zarr", "dask")
_SLURM = ("JOB_ID", "JOB_NAME", "JOB_NODELIST", "JOB_PARTITION", "CLUSTER_NAME", "ARRAY_TASK_ID", "RESTART_COUNT")


def save_description(stage: Trained, context: JobContext, data: StoredData) -> None:
    """Write what rebuilds a model without its catalog. Not from a rank, where users' classes may have no file."""
    import yaml

    training, chain = stage.training, data.chain
    stages = _stages(stage, context.name)
    context.write(folder.CATALOG, yaml.safe_dump({"stages": stages}, sort_keys=False).encode())
    _save_chain(context, chain)
    components = {"task": training.task, "model": training.model}
    parts = {
        **{name: describe(component) for name, component in components.items()},
        "code": {name: recipe(component)["code"] for name, component in components.items()},
        "steps": [describe(step) for _, step in chain.steps],
        "seed": training.seed,
        "axis": data.schema.axis,
        "template": data.schema.template,
        "time_step": step_of(data.schema.template, data.schema.index),
    }
    context.write(folder.PARTS, serial.dumps(parts))
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    context.write(folder.RUN, _json({"started": now, "git": _commit(stage)}))


def save_surroundings(context: JobContext, world: World, facts: dict[str, Any]) -> None:
    """Add versions, hardware and the SLURM job to the run's record. Every rank calls it."""
    import torch

    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else _processor()
    own = {"host": socket.gethostname(), "device": device, "cores": cores(), "threads": torch.get_num_threads()}
    ranks = world.gather(own)
    if world.rank == 0:
        versions = {name: _version(name) for name in _PACKAGES}
        slurm = {name.lower(): os.environ[f"SLURM_{name}"] for name in _SLURM if f"SLURM_{name}" in os.environ}
        record = {
            **facts,
            **json.loads(context.storage.read(f"{context.folder}/{folder.RUN}")),
            "versions": {"python": platform.python_version(), **versions, "cuda": torch.version.cuda},
            "hardware": {"platform": platform.platform(), "ranks": ranks},
            "slurm": slurm or None,
        }
        context.write(folder.RUN, _json(record))


def _save_chain(context: JobContext, chain: Chain) -> None:
    """Write the steps' records, and copy the folders that they read, so that the model needs no other."""
    records = []
    for number, ((name, step), record) in enumerate(zip(chain.steps, chain.records, strict=True)):
        others = [field for field, value in step if isinstance(value, Stage) and field not in ("input", "fit_on")]
        places: dict[str, str | None] = dict.fromkeys(others)
        for field, source in chain.folders.get(name, {}).items():
            places[field] = place = f"steps/{number}/{field}"
            for entry in context.storage.walk(source):
                context.storage.copy(entry.url, f"{context.folder}/{place}{entry.url[len(source) :]}")
        records.append({**record, "inputs": places} if places else record)
    context.write(folder.CHAIN, serial.dumps({"steps": records, "start": chain.start}))


def _stages(last: Stage, last_name: str) -> dict[str, Any]:
    stages: dict[str, Any] = {}
    names: dict[int, str] = {}

    def add(stage: Stage) -> str:
        if id(stage) not in names:
            label = stage._origin.name if stage._origin else stage.definition()[0].__name__.lower()
            base = (last_name if stage is last else label).partition("[")[0]  # a sweep's values are fields here
            taken = set(names.values())
            names[id(stage)] = next(
                n for n in (base, *(f"{base}_{i + 2}" for i in range(len(taken)))) if n not in taken
            )
            stages[names[id(stage)]] = describe(stage, add)
        return names[id(stage)]

    add(last)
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


def _json(record: Any) -> bytes:
    return json.dumps(record, indent=2).encode()
