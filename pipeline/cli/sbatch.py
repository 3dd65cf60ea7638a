"""`pipeline sbatch`: a SLURM job script that runs a catalog."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.errors import ConfigError, PipelineError

if TYPE_CHECKING:
    from pipeline.catalog.catalog import Catalog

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


@click.command()
@click.argument("catalog", type=click.Path())
@click.argument("stages", nargs=-1, metavar="[STAGE]...")
@click.option("--set", "settings", multiple=True, metavar="K=V", help="As for `run`.")
@click.option("--cache", metavar="URL", help="As for `run`. Every node must reach it.")
@click.option("--nodes", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--gpus-per-node", type=click.IntRange(min=1), help="GPUs to ask for, with a rank on each.")
@click.option("--ranks-per-node", type=click.IntRange(min=1), help="[default: one a GPU, else the catalog's ranks]")
@click.option("--cpus-per-rank", type=click.IntRange(min=1))
@click.option("--time", "limit", default="04:00:00", show_default=True, help="The limit of each job.")
@click.option(
    "--warning",
    type=click.IntRange(1, 65535),
    default=180,
    show_default=True,
    help="Seconds before the limit at which to checkpoint and requeue.",
)
@click.option("--partition")
@click.option("--account")
@click.option("--directive", "extra", multiple=True, metavar="OPTION", help="Any other: --directive=--mem=64G.")
@click.option("--output", "-o", type=click.Path(dir_okay=False), help="Write the script here instead of printing it.")
def sbatch(output: str | None, **options: Any) -> None:
    """Write a SLURM job script that runs a catalog, and requeues itself at the time limit."""
    try:
        script = _script(**options)
        if output:
            Path(output).write_text(script, encoding="utf-8")
        click.echo(f"Submit it with: sbatch {shlex.quote(output)}" if output else script, err=bool(output))
    except (PipelineError, OSError) as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(getattr(error, "exit_status", 2))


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
    from pipeline.catalog.catalog import Catalog

    if bad := [text for text in settings if not text.partition("=")[0] or "=" not in text]:
        raise ConfigError(f"--set {bad[0]} is not KEY=VALUE", hint="write it like --set data=./ncep")
    if _seconds(limit) <= warning + 60:  # SLURM may send the signal a minute early
        raise ConfigError(f"a job of {limit} would be stopped as it starts", hint="raise --time, or lower --warning")
    loaded = Catalog.load(catalog, dict(text.split("=", 1) for text in settings))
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
    from pipeline.training.training import Training

    targets = [stage for name in names for stage in catalog.select(name)] or catalog.leaves()
    stages = [stage for target in targets for stage in (target, *target.upstream())]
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
