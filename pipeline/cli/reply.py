"""What every command does around its work: errors as messages and exit statuses, and one JSON object."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline import secrets
from pipeline.cli.terminal import tell
from pipeline.errors import CatalogError, ConfigError, PipelineError, StageError

_INTERRUPTED = 130


@contextlib.contextmanager
def replying(as_json: bool, debug: bool, report: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """Yields the object that `--json` prints, whatever happens. Within the block, printing goes to standard error."""
    from pipeline.execution.schedulers import threads_at_work
    from pipeline.usercode import modules

    report = {} if report is None else report
    status = 0
    modules.use_folders(modules.search_folders())  # from here on, `stages` is the installed package
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = functools.partial(_show_warning, set())
            yield report
    except KeyboardInterrupt:
        status, report["error"] = _INTERRUPTED, "interrupted"
        print("interrupted: finished work is kept, and running again (without --force) continues", file=sys.stderr)
    except Exception as cause:
        error = cause if isinstance(cause, PipelineError) else StageError(f"{type(cause).__name__}: {cause}")
        status, report["error"] = error.exit_status, str(error)
        if error.stage and status == 1 and "stages" in report:
            report["stages"].setdefault(error.stage, {"status": "failed", "error": str(error)})
        _print_error(error, debug)
    if as_json:
        print(json.dumps(report, indent=2))
    if status == _INTERRUPTED and threads_at_work():
        sys.stdout.flush()
        os._exit(status)
    if status:
        sys.exit(status)


def write_file(file: Path, data: bytes) -> None:
    """Write a file that the user named."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}", hint="name another place") from error


def _print_error(error: PipelineError, debug: bool) -> None:
    if debug:
        tell(secrets.mask(traceback.format_exc()))
    for problem in error.problems if isinstance(error, CatalogError) else [error]:
        tell(f"error: {problem}")
    if isinstance(error, StageError) and not debug:
        print("  --debug shows the traceback", file=sys.stderr)


def _show_warning(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    """Each only once, though a stage is checked both when it is planned and when it runs."""
    if str(message) not in shown:
        shown.add(str(message))
        tell(f"warning: {secrets.mask(str(message))}")
