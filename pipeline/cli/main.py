"""The `pipeline` command, as a group of commands that each have a file of their name.

`--help` imports all those files. So that it answers at once, they import whatever needs numpy, pydantic or rich
only inside the function that uses it.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
from gc import freeze, set_threshold

import click

from pipeline import __version__
from pipeline.cli.compare import compare
from pipeline.cli.gc import gc
from pipeline.cli.graph import graph
from pipeline.cli.import_ import import_
from pipeline.cli.init import init
from pipeline.cli.inspect import inspect
from pipeline.cli.keep import keep
from pipeline.cli.ls import ls
from pipeline.cli.path import path
from pipeline.cli.plan import plan
from pipeline.cli.publish import publish
from pipeline.cli.report import report
from pipeline.cli.run import run
from pipeline.cli.runs import runs
from pipeline.cli.sbatch import sbatch
from pipeline.cli.schema import schema
from pipeline.cli.show import show
from pipeline.cli.stages import stages
from pipeline.cli.tag import tag
from pipeline.cli.terminal import PrintableOutput
from pipeline.cli.verify import verify

_FOR_CATALOGS = (init, inspect, import_, stages, schema, graph, plan, run, sbatch)
_FOR_RESULTS = (ls, runs, compare, show, path, tag, keep, report, verify, publish, gc)


@click.group(
    commands=[*_FOR_CATALOGS, *_FOR_RESULTS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="chunkline")
def main() -> None:
    """Move chunked arrays from storage, through cached zarr stores, into training and evaluation.

    Exit status: 0 done, 1 a stage failed, 2 a bad catalog or call.
    """
    # Imports make a great many objects that never die. Looking for cycles among them slows both start and exit.
    set_threshold(20_000)
    atexit.register(_skip_last_collection)
    click.get_current_context().with_resource(contextlib.redirect_stdout(PrintableOutput(sys.stdout)))


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it comes with CUDA builds of torch, and prints what is not collected as leaks
        freeze()
