"""`pipeline sbatch`: a SLURM job script that runs a catalog."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from pipeline.cli.reply import replying, write_file
from pipeline.cli.request import CATALOG, DEBUG, SET, STAGES, Request
from pipeline.cli.terminal import exact_output
from pipeline.errors import ConfigError

_COUNT = click.IntRange(min=1)
_OPTIONS = (
    click.Option(["--cache"], metavar="URL", help="Where results are kept. Every node must reach it."),
    click.Option(["--nodes"], type=_COUNT, default=1, show_default=True),
    click.Option(["--gpus-per-node"], type=_COUNT, help="GPUs to ask for, with a rank on each."),
    click.Option(["--ranks-per-node"], type=_COUNT, help="[default: one a GPU, else the catalog's ranks]"),
    click.Option(["--cpus-per-rank"], type=_COUNT),
    click.Option(["--time"], default="04:00:00", show_default=True, help="The limit of each job."),
    click.Option(
        ["--warning"],
        type=click.IntRange(1, 65535),
        default=180,
        show_default=True,
        help="Seconds before the limit at which to checkpoint and requeue.",
    ),
    click.Option(
        ["--max-requeues"],
        type=click.IntRange(min=0),
        default=50,
        show_default=True,
        help="How often the job may requeue itself.",
    ),
    click.Option(["--partition"]),
    click.Option(["--account"]),
    click.Option(["--directive"], multiple=True, metavar="OPTION", help="Any other: --directive=--mem=64G."),
    click.Option(
        ["--output", "-o"], type=click.Path(dir_okay=False), help="Write the script here instead of printing it."
    ),
)
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_ASKS_FOR_CPUS = re.compile(r"(^|\s)(-c|--cpus-per-)")
_SCRIPT = """\
#!/bin/bash
{directives}

cd {folder} || exit
# Since SLURM 22.05, srun may not inherit this from the job.
if [ -n "${{SLURM_CPUS_PER_TASK:-}}" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

# Where a site sets KillOnBadExit, the first rank to exit would have the others killed, which hides its status.
srun --kill-on-bad-exit=0 {command}
status=$?

# SIGUSR1 warned of the time limit. The next job continues from the checkpoint.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    if [ "${{SLURM_RESTART_COUNT:-0}}" -lt {requeues} ]; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not requeued: the job has restarted {requeues} times. Submit it again to continue." >&2
        echo "If the log shows no progress, a stage without checkpoints needs a longer --time." >&2
    fi
fi
exit "$status"
"""


@click.command(params=[CATALOG, STAGES, SET, *_OPTIONS, DEBUG])
def sbatch(catalog: str, stages: Sequence[str], settings: Sequence[str], output: str | None, **options: Any) -> None:
    """Write a SLURM job script that runs a catalog, and requeues itself at the time limit."""
    command = [sys.executable, "-P", "-m", "pipeline", "run", catalog, *stages]
    command += [word for text in settings for word in ("--set", text)]
    command += ["--cache", options["cache"]] if options["cache"] else []
    with replying(False, options["debug"]):
        directives = _directives(Path(catalog).stem, Request(catalog, stages, settings), options)
        script = _SCRIPT.format(
            directives=directives,
            folder=shlex.quote(os.getcwd()),
            command=shlex.join(command),
            requeues=options["max_requeues"],
        )
        if output:
            write_file(Path(output), script.encode())
            print(f"Submit it with: sbatch {shlex.quote(output)}")
    if not output:
        print(script, file=exact_output())


def _directives(title: str, request: Request, options: Mapping[str, Any]) -> str:
    """The script's `#SBATCH` lines."""
    from pipeline.execution.slurm import check_word

    check_word(options["partition"], "--partition")
    check_word(options["account"], "--account")
    limit, nodes, gpus = options["time"], options["nodes"], options["gpus_per_node"]
    if _seconds(limit) <= options["warning"] + 60:  # SLURM may send the signal a minute early
        raise ConfigError(f"a job of {limit} would be stopped as it starts", hint="raise --time, or lower --warning")
    if gpus and not options["cpus_per_rank"] and not any(map(_ASKS_FOR_CPUS.search, options["directive"])):
        warnings.warn(
            "SLURM gives each rank one CPU, which its loader and its steps must share; "
            "add --cpus-per-rank, with a node's cores divided by its GPUs",
            stacklevel=1,
        )
    # sbatch takes the words `hetjob` and `packjob`, anywhere in a line, for the start of another job.
    name = re.sub(r"[^\w.-]|(?<=het)(?=job)|(?<=pack)(?=job)", "_", title, flags=re.IGNORECASE)
    wanted = {
        "job-name": name,
        "nodes": nodes,
        "ntasks-per-node": _ranks_per_node(request, nodes, options["ranks_per_node"] or gpus),
        "gpus-per-node": gpus,
        "cpus-per-task": options["cpus_per_rank"],
        "time": limit,
        "partition": options["partition"],
        "account": options["account"],
        "output": f"{name}-%j.log",
        "open-mode": "append",
        "signal": f"USR1@{options['warning']}",
    }
    directives = [*(f"--{key}={value}" for key, value in wanted.items() if value), "--requeue", *options["directive"]]
    if bad := [text for text in directives if not text.startswith("-") or not text.isprintable()]:
        raise ConfigError(f"{bad[0]!r} is not an option of sbatch", hint="write it like --directive=--mem=64G")
    return "\n".join(f"#SBATCH {text}" for text in directives)


def _ranks_per_node(request: Request, nodes: int, given: int | None) -> int:
    """The ranks on each node. A batch that they cannot share is refused here, and not after a wait in the queue."""
    from pipeline.training.training import Training

    stages = [stage for target in request.loaded.targets(request.stages) for stage in (target, *target.upstream())]
    asked = max((stage.resources.ranks for stage in stages if stage.resources), default=1)
    count = given or math.ceil(asked / nodes)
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
