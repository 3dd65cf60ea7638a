"""Where a launcher such as torchrun or srun has put this process, read from the environment."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from pipeline.errors import ConfigError
from pipeline.units import seconds_from_environment

JOIN_SECONDS = "PIPELINE_JOIN_SECONDS"
SILENCE_SECONDS = "PIPELINE_SILENCE_SECONDS"
_DEFAULT_SECONDS = {JOIN_SECONDS: 300.0, SILENCE_SECONDS: 1800.0}
STORAGE_WAIT = ContextVar("STORAGE_WAIT", default=0.0)
"""The seconds for which a rank of the running job may wait for remote storage. They do not count as silence."""
_FIRST_PORT, _PORTS = 15000, 15000  # below the range that Linux hands out for outgoing connections
_FIRST_PSEUDO_STEP = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps from here


@dataclass(frozen=True)
class Placement:
    """One rank of `size`, and of `local_size` on its host. They meet at `address:port`."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str = "127.0.0.1"
    port: int = 0
    has_own_gpu: bool = False
    """Whether SLURM has bound this rank to GPUs that the others do not see, as `--gpus-per-task` does."""


class TooFewGpus(ConfigError):
    """More ranks were started on a machine than it has `gpus`."""

    gpus = 0


def find_placement(environment: Mapping[str, str] = os.environ) -> Placement | None:
    """None unless this process is one of several that were started together.

    torchrun's variables come first, because under `srun torchrun` SLURM's describe the agent.
    """
    by_torchrun = "RANK" in environment and "WORLD_SIZE" in environment
    place = _from_torchrun(environment) if by_torchrun else _from_slurm(environment)
    if place and not (0 <= place.rank < place.size):
        raise ConfigError(f"the launcher calls this process rank {place.rank} of {place.size}")
    return place


def is_follower() -> bool:
    """Whether a launcher has made this process a rank other than 0. Not if its variables make no sense."""
    try:
        return bool((place := find_placement()) and place.rank)
    except ConfigError:
        return False


def seconds(name: str) -> float:
    """One of the two time limits, which environment variables override."""
    limit = seconds_from_environment(name, _DEFAULT_SECONDS[name])
    return limit + STORAGE_WAIT.get() if name == SILENCE_SECONDS else limit


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:20])) + (", ..." if ranks[20:] else "")
    return f"rank {listed}" if len(ranks) == 1 else f"{len(ranks):,} ranks ({listed})"


def tasks_per_node(text: str) -> list[int]:
    """`2(x3),1` is three nodes with two tasks each, then one with one."""
    matches = [re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part.strip()) for part in text.split(",")]
    if not all(matches):
        raise ConfigError(f"SLURM's tasks per node, '{text}', cannot be read", hint="it looks like 2(x3),1")
    return [int(match[1]) for match in matches if match for _ in range(int(match[2] or 1))]


def host_names(text: str) -> list[str]:
    """`gpu[08-10,12],login` spelled out, as `scontrol show hostnames` does."""
    if not re.fullmatch(r"([^\[\]]|\[\d+(-\d+)?(,\d+(-\d+)?)*\])+", text):
        raise ConfigError(f"SLURM's node list, '{text}', cannot be read", hint="set MASTER_ADDR to the first node")
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    ends = [part.split("-") for part in ranges.split(",")]
    return [str(n).zfill(len(end[0])) for end in ends for n in range(int(end[0]), int(end[-1]) + 1)]


def _from_torchrun(environment: Mapping[str, str]) -> Placement | None:
    rank, size = _number(environment, "RANK") or 0, _number(environment, "WORLD_SIZE") or 1
    if size == 1:
        return None
    address, port = environment.get("MASTER_ADDR"), _number(environment, "MASTER_PORT")
    if not address or not port:
        raise ConfigError(
            f"WORLD_SIZE is {size}, but MASTER_ADDR and MASTER_PORT do not say where the ranks meet",
            hint="set both, or unset RANK and WORLD_SIZE to run alone",
        )
    local_rank = _number(environment, "LOCAL_RANK", "SLURM_LOCALID") or 0
    return Placement(rank, size, local_rank, _number(environment, "LOCAL_WORLD_SIZE") or local_rank + 1, address, port)


def _from_slurm(environment: Mapping[str, str]) -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but no peers: only srun makes a step.
    step, rank = _number(environment, "SLURM_STEP_ID", "SLURM_STEPID"), _number(environment, "SLURM_PROCID")
    if step is None or rank is None or not 0 <= step < _FIRST_PSEUDO_STEP or "SLURM_PTY_PORT" in environment:
        return None
    layout = _text(environment, "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    counts = tasks_per_node(layout) if layout else []
    size = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS") or sum(counts) or 1
    if size == 1:
        return None
    node, local_rank = _number(environment, "SLURM_NODEID") or 0, _number(environment, "SLURM_LOCALID") or 0
    local_size = counts[node] if node < len(counts) else _number(environment, "SLURM_NTASKS_PER_NODE")
    nodes = _text(environment, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    address = environment.get("MASTER_ADDR")
    if not address and not nodes and local_size != size:
        raise ConfigError("srun gave no node list, so the ranks cannot meet", hint="set MASTER_ADDR to rank 0's host")
    if not address:
        hosts = host_names(nodes) if nodes else []
        address = hosts[0] if len(hosts) > 1 else "127.0.0.1"
    # Jobs and steps that share a node must not share a port.
    job = _number(environment, "SLURM_JOB_ID", "SLURM_JOBID") or 0
    port = _number(environment, "MASTER_PORT") or _FIRST_PORT + (job * 37 + step) % _PORTS
    bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    return Placement(rank, size, local_rank, local_size or local_rank + 1, address, port, bound)


def _text(environment: Mapping[str, str], *names: str) -> str | None:
    return next((environment[name] for name in names if environment.get(name)), None)


def _number(environment: Mapping[str, str], *names: str) -> int | None:
    name = next((name for name in names if environment.get(name)), None)
    if name and not re.fullmatch(r"-?\d+", environment[name].strip()):
        raise ConfigError(f"{name} is '{environment[name]}', which is not a whole number")
    return int(environment[name]) if name else None
