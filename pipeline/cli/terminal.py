"""Names come from files and catalogs, and a terminal obeys the control characters in them. So those are spelt out."""

from __future__ import annotations

import sys
from typing import Any, TextIO

from pipeline.report.markup import UNPRINTABLE


def printable(text: str) -> str:
    r"""Text in which an escape character has become the four characters `\x1b`, and likewise the others."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def tell(text: str) -> None:
    """Print a message on standard error. That stream itself is left alone, for progress bars and users' colours."""
    print(printable(text), file=sys.stderr, flush=True)


class PrintableOutput:
    """Standard output while a command runs: whatever is written to it is made `printable`."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def exact_output() -> TextIO:
    """Standard output as it really is, for a table's own colours and for text that a shell will read."""
    output: Any = sys.stdout
    return output.stream if isinstance(output, PrintableOutput) else sys.stdout
