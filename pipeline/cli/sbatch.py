"""`pipeline sbatch`: a SLURM job script that runs a catalog."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from pipeline.catalog.catalog import Catalog
from pipeline.cli.reply import replying, write_file
from pipeline.cli.request import pairs
from pipeline.errors import ConfigError
from pipeline.training.training import Training

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SCRIPT = """\
#!/bin/bash
{directives}

cd {folder} || exit
# Since SLURM 22.05, srun may not inherit this from the job.
if [ -n "${{SLURM_CPUS_PER_TASK:-}}" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

srun {command}
status=$?

# SIGUSR1 warned of the time limit. The next job continues from the checkpoint.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def write_script(output: str | None, debug: bool, **options: Any) -> None:
    with replying(False, debug):
        script = _script(**options)
        if output:
            write_file(Path(output), script.encode())
            print(f"Submit it with: sbatch {shlex.quote(output)}")
    if not output:
        print(script)


def _script(
    catalog: str,
    stages: tuple[str, ...],
    settings: tuple[str, ...],
    cache: str | None,
    nodes: int,
    gpus_per_node: int | None,
    ranks_per_node: int | None,
    cpus_per_rank: int | None,
    limit: str,
    warning: int,
    partition: str | None,
    account: str | None,
    extra: tuple[str, ...],
) -> str:
    if _seconds(limit) <= warning + 60:  # SLURM may send the signal a minute early
        raise ConfigError(f"a job of {limit} would be stopped as it starts", hint="raise --time, or lower --warning")
    loaded = Catalog.load(catalog, pairs(settings))
    name = re.sub(r"[^\w.-]", "_", Path(catalog).stem)
    wanted = {
        "job-name": name,
        "nodes": nodes,
        "ntasks-per-node": _ranks_per_node(loaded, stages, nodes, ranks_per_node or gpus_per_node),
        "gpus-per-node": gpus_per_node,
        "cpus-per-task": cpus_per_rank,
        "time": limit,
        "partition": partition,
        "account": account,
        "output": f"{name}-%j.log",
        "open-mode": "append",
        "signal": f"USR1@{warning}",
    }
    directives = [*(f"--{key}={value}" for key, value in wanted.items() if value), "--requeue", *extra]
    if bad := [text for text in directives if not text.startswith("-") or "\n" in text]:
        raise ConfigError(f"{bad[0]!r} is not an option of sbatch", hint="write it like --directive=--mem=64G")
    command = [sys.executable, "-P", "-m", "pipeline", "run", catalog, *stages]
    command += [word for text in settings for word in ("--set", text)] + (["--cache", cache] if cache else [])
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH {text}" for text in directives),
        folder=shlex.quote(os.getcwd()),
        command=shlex.join(command),
    )


def _ranks_per_node(catalog: Catalog, names: tuple[str, ...], nodes: int, given: int | None) -> int:
    """Also refuses a batch that the ranks cannot share, which should not wait in a queue to be found out."""
    stages = [stage for target in catalog.targets(names) for stage in (target, *target.upstream())]
    asked = max((stage.resources.ranks for stage in stages if stage.resources), default=1)
    count = given or -(-asked // nodes)
    for stage in stages:
        if isinstance(stage, Training):
            stage.check_ranks(count * nodes)
    return count


def _seconds(limit: str) -> int:
    if not (match := _TIME.fullmatch(limit)):
        raise ConfigError(f"--time {limit} is not a time limit", hint="write it like 90, 04:00:00 or 2-00:00:00")
    parts = [int(part) for part in match.groups()[1:] if part]
    # Without days, one or two numbers begin with minutes.
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
