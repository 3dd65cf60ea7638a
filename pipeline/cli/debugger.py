"""`--pdb`: the debugger, in the last frame of the user's own code that an error passed through."""

from __future__ import annotations

import contextlib
import pdb
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from pipeline.cli.terminal import tell
from pipeline.ranks.launch import DEBUGGING
from pipeline.usercode import owners


@contextlib.contextmanager
def debugging() -> Iterator[None]:
    token = DEBUGGING.set(True)
    try:
        yield
    except Exception as error:
        cause, frames = _place_of(error)
        tell(owners.describe_error(cause))
        pdb.post_mortem(frames)
        raise
    finally:
        DEBUGGING.reset(token)


def _place_of(error: BaseException) -> tuple[BaseException, TracebackType | None]:
    """The earliest cause that has a frame of the user's, and its frames up to the last such. Else the earliest."""
    causes = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    for cause in reversed(causes):
        entry, last = cause.__traceback__, None
        while entry:
            file = entry.tb_frame.f_code.co_filename
            last = entry if file.endswith(".py") and owners.is_users(Path(file)) else last
            entry = entry.tb_next
        if last:
            last.tb_next = None
            return cause, cause.__traceback__
    return causes[-1], causes[-1].__traceback__
