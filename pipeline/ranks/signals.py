"""The signals by which a scheduler asks a run to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from pipeline.errors import PipelineError

STOPS = (signal.SIGTERM, signal.SIGUSR1)


class Stopped(PipelineError):
    """A run that has saved its state and ended on a signal. Its exit status is the shell's for that signal."""

    ends_run = True

    @classmethod
    def by(cls, number: int, step: int) -> Stopped:
        saved = f"with a checkpoint at step {step}" if step else "before its first checkpoint"
        error = cls(
            f"stopped by {signal.Signals(number).name}, {saved}",
            hint="the same command continues from there",
        )
        error.exit_status = 128 + number
        return error


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int], object]) -> Iterator[bool]:
    """Handle signals inside the block. Python lets only the main thread; the value says whether this is it."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    before = {number: signal.signal(number, lambda caught, _: handler(caught)) for number in numbers}
    try:
        yield True
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
