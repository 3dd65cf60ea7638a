"""The commands and their options. Everything heavy is imported only once a command runs."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from gc import freeze, set_threshold
from pathlib import Path
from typing import Any

import click

from pipeline import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="chunkline")
def main() -> None:
    """Move chunked arrays from storage, through cached zarr stores, into training and evaluation.

    Exit status: 0 done, 1 a stage failed, 2 a bad catalog or call.
    """
    # Imports make a great many objects that never die. Looking for cycles among them slows both start and exit.
    set_threshold(20_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it comes with CUDA builds of torch, and prints what is not collected as leaks
        freeze()


Command = Callable[..., None]

_CATALOG = click.argument("catalog", type=click.Path())
_ANY_CATALOG = click.argument("catalog", type=click.Path(), required=False)
_STAGES = click.argument("stages", nargs=-1, metavar="[STAGE]...")
_STAGE = click.argument("stages", metavar="STAGE", callback=lambda _context, _option, name: (name,))
_SET = click.option(
    "--set", "settings", multiple=True, metavar="K=V", help="Set a var, or a field: stages.model.epochs=1."
)
_CACHE = click.option("--cache", metavar="URL", help="Where results are kept.  [default: .pipeline beside the catalog]")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")
_DEBUG = click.option("--debug", is_flag=True, help="Show the traceback of an error.")
_COMMON = (_SET, _CACHE, _JSON, _DEBUG)
_RUNNING = (
    click.option("--force", multiple=True, metavar="STAGE", help="Run this stage and its dependents again."),
    click.option(
        "--scheduler", metavar="NAME", help="threads, local (a Dask cluster), slurm, or a scheduler's address."
    ),
    click.option(
        "--workers", type=click.IntRange(min=1), help="Threads or local processes (one a core), or SLURM jobs."
    ),
)


def _command(*parameters: Callable[[Command], Command]) -> Callable[[Command], click.Command]:
    def register(function: Command) -> click.Command:
        for parameter in reversed(parameters):
            function = parameter(function)
        return main.command(function.__name__.rstrip("_"))(function)

    return register


@_command(_CATALOG, _STAGES, *_RUNNING, *_COMMON)
def run(**options: Any) -> None:
    """Run a catalog's stages, or only those named and what they need."""
    from pipeline.cli import request, running

    running.run_catalog(request.Request(**options))


@_command(_CATALOG, _STAGES, *_RUNNING, *_COMMON)
def plan(**options: Any) -> None:
    """Say what `run` would do, and why. Nothing is computed."""
    from pipeline.cli import request, running

    running.plan_catalog(request.Request(**options))


@_command(
    click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="."),
    click.option("--example", default="quickstart", show_default=True, help="The shipped catalog to start from."),
)
def init(folder: Path, example: str) -> None:
    """Write a catalog.yaml to start from, with its data if that ships here.

    The default one runs as it is. An unknown --example lists them all.
    """
    from pipeline.cli import starting

    starting.write_example(folder, example)


@_command(_ANY_CATALOG, *_COMMON)
def ls(**options: Any) -> None:
    """List what a cache holds, marking a catalog's current results."""
    from pipeline.cli import looking, request

    looking.list_cache(request.Request(**options))


@_command(_CATALOG, _STAGE, *_COMMON)
def show(**options: Any) -> None:
    """Show a stage's shape, statistics, lineage and versions."""
    from pipeline.cli import looking, request

    looking.show_stage(request.Request(**options))


@_command(_CATALOG, _STAGE, _SET, _CACHE, _DEBUG)
def path(**options: Any) -> None:
    """Print the URL of a stage's current result."""
    from pipeline.cli import looking, request

    looking.print_path(request.Request(**options))


@_command(
    _CATALOG,
    click.option("--format", "form", type=click.Choice(["text", "dot", "mermaid"]), default="text"),
    _SET,
    _DEBUG,
)
def graph(form: str, **options: Any) -> None:
    """Draw a catalog's stages. No data is read."""
    from pipeline.cli import looking, request

    looking.print_graph(request.Request(**options), form)


@_command(
    _CATALOG,
    _STAGES,
    click.option("-o", "--output", metavar="FILE", help="Where to write it; - prints it.  [default: report.html]"),
    _SET,
    _CACHE,
    _DEBUG,
)
def report(output: str | None, **options: Any) -> None:
    """Write one HTML page of a catalog's results. Nothing is computed."""
    from pipeline.cli import request
    from pipeline.cli.report import write_report

    write_report(request.Request(**options), output)


@_command(
    click.argument("names", nargs=-1, metavar="[NAME]..."),
    _JSON,
    click.option("--markdown", is_flag=True, help="Print a reference page instead."),
)
def stages(names: tuple[str, ...], as_json: bool, markdown: bool) -> None:
    """List the components that `use` can name, or explain their fields."""
    from pipeline.cli import describing, reference

    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    if markdown:
        reference.print_reference(names)
    else:
        describing.list_components(names, as_json)


@_command()
def schema() -> None:
    """Print the JSON schema of catalogs, for an editor."""
    from pipeline.cli.schema import print_schema

    print_schema()


@_command(
    _ANY_CATALOG,
    _STAGES,
    click.option("--repair", is_flag=True, help="Drop what is damaged, so that the next run makes it again."),
    *_COMMON,
)
def verify(repair: bool, **options: Any) -> None:
    """Check every byte of a catalog's results, or of a whole cache.

    Exits with 1 if it finds damage and does not repair it.
    """
    from pipeline.cli import request, upkeep

    upkeep.verify_cache(request.Request(**options), repair)


@_command(_CATALOG, _STAGE, click.argument("url"), *_COMMON)
def publish(url: str, **options: Any) -> None:
    """Copy a store or a model to a URL that gc never touches."""
    from pipeline.cli import request, upkeep

    upkeep.publish_result(request.Request(**options), url)


@_command(
    click.argument("catalogs", nargs=-1, type=click.Path(), metavar="[CATALOG]..."),
    click.option("--delete/--dry-run", help="Delete, or only say what would go.  [default: dry-run]"),
    *_COMMON,
)
def gc(catalogs: tuple[str, ...], delete: bool, **options: Any) -> None:
    """Delete what neither these catalogs nor a running job needs."""
    from pipeline.cli import request, upkeep

    upkeep.collect_garbage(request.Request(**options), catalogs, delete)


@_command(
    click.argument("url", nargs=-1, required=True),
    click.option(
        "--set", "settings", multiple=True, metavar="K=V", help="A field of fetch: format=hdf5, 'dims=[t, x]'."
    ),
    click.option(
        "--storage", multiple=True, metavar="K=V", help="An fsspec option: anon=true, profile=..., endpoint_url=..."
    ),
    _JSON,
    _DEBUG,
)
def inspect(**options: Any) -> None:
    """Say what a source holds and what looks wrong with it, and print a `fetch` entry to paste.

    URL is a file, a folder or a quoted glob. Nothing is cached, and only some rows are read.
    """
    from pipeline.cli import inspecting

    inspecting.inspect_source(**options)


@_command(
    click.argument("kind", metavar="FORMAT"),
    click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
    click.option(
        "-o",
        "--output",
        type=click.Path(dir_okay=False, path_type=Path),
        default="catalog.yaml",
        show_default=True,
        help="The catalog to write.",
    ),
    click.option(
        "--data", metavar="URL", help="Where the data lies, if not where FILE says. It becomes the var `data`."
    ),
    click.option(
        "--ranks", type=click.IntRange(min=1), help="Fix the batch and the learning rate as on so many workers."
    ),
    click.option("--set", "settings", multiple=True, metavar="K=V", help="An option of the importer: dipole=dw.json."),
    click.option("--overwrite", is_flag=True, help="Replace files that exist."),
    _JSON,
    _DEBUG,
)
def import_(**options: Any) -> None:
    """Write a catalog from another program's input: pipeline import deepmd input.json

    Every key that the catalog does not follow is named, here and in its comments.
    """
    from pipeline.cli import importing

    importing.import_input(**options)


@_command(
    _CATALOG,
    _STAGES,
    _SET,
    click.option("--cache", metavar="URL", help="Where results are kept. Every node must reach it."),
    click.option("--nodes", type=click.IntRange(min=1), default=1, show_default=True),
    click.option("--gpus-per-node", type=click.IntRange(min=1), help="GPUs to ask for, with a rank on each."),
    click.option("--ranks-per-node", type=click.IntRange(min=1), help="[default: one a GPU, else the catalog's ranks]"),
    click.option("--cpus-per-rank", type=click.IntRange(min=1)),
    click.option("--time", "limit", default="04:00:00", show_default=True, help="The limit of each job."),
    click.option(
        "--warning",
        type=click.IntRange(1, 65535),
        default=180,
        show_default=True,
        help="Seconds before the limit at which to checkpoint and requeue.",
    ),
    click.option("--partition"),
    click.option("--account"),
    click.option("--directive", "extra", multiple=True, metavar="OPTION", help="Any other: --directive=--mem=64G."),
    click.option(
        "--output", "-o", type=click.Path(dir_okay=False), help="Write the script here instead of printing it."
    ),
    _DEBUG,
)
def sbatch(**options: Any) -> None:
    """Write a SLURM job script that runs a catalog, and requeues itself at the time limit."""
    from pipeline.cli.sbatch import write_script

    write_script(**options)
