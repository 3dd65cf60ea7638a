"""The commands and their options. Everything heavy is imported only once a command runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from pipeline import __version__
from pipeline.cli.sbatch import sbatch


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="chunkline")
def main() -> None:
    """Move chunked arrays from storage, through cached zarr stores, into training and evaluation.

    Exit status: 0 done, 1 a stage failed, 2 a bad catalog or call.
    """


def _catalog_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("catalog", type=click.Path()),
        click.argument("stages", nargs=-1, metavar="[STAGE]..."),
        click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="K=V",
            help="Set a var, or a field: stages.model.epochs=1.",
        ),
        click.option("--cache", metavar="URL", help="Where results are kept.  [default: .pipeline beside the catalog]"),
        click.option("--force", multiple=True, metavar="STAGE", help="Run this stage and its dependents again."),
        click.option("--scheduler", metavar="NAME", help="threads, local (a Dask cluster), or a scheduler's address."),
        click.option(
            "--workers", type=click.IntRange(min=1), help="Threads or local processes.  [default: one a core]"
        ),
        click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the table."),
        click.option("--debug", is_flag=True, help="Show the traceback of an error."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command()
@_catalog_options
def run(**options: Any) -> None:
    """Run a catalog's stages, or only those named and what they need."""
    from pipeline.cli.running import Request, run_catalog

    run_catalog(Request(**options))


@main.command()
@_catalog_options
def plan(**options: Any) -> None:
    """Say what `run` would do, and why. Nothing is computed."""
    from pipeline.cli.running import Request, plan_catalog

    plan_catalog(Request(**options))


main.add_command(sbatch)
