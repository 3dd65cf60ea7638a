"""Errors that a user can act on: where, what, and how to fix it."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pipeline import secrets

_MOST_LISTED = 50


@dataclass(frozen=True)
class Location:
    """A line of a file, or a command-line option when there is no line."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class PipelineError(Exception):
    """A failure that the command reports as a short message instead of a traceback.

    A stage gives `field`, the dotted path of the field at fault. The engine adds the stage's name and
    turns the field into a line of the catalog.
    """

    exit_status = 1
    ends_run = False
    """Whether the stages that do not depend on the failed one must stop too."""

    def __init__(
        self, message: str, *, hint: str | None = None, field: str | None = None, at: Location | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.field = field
        self.at = at
        self.stage: str | None = None

    def __str__(self) -> str:
        place = f"{self.at}: " if self.at else ""
        stage = f"stage '{self.stage}': " if self.stage else ""
        hint = f"\n  fix: {self.hint}" if self.hint else ""
        return str(secrets.mask(f"{place}{stage}{self.message}{hint}"))


class ConfigError(PipelineError, ValueError):
    """A field, an argument or a call that cannot work as written."""

    exit_status = 2


class CatalogError(ConfigError):
    """Every mistake found in one catalog."""

    def __init__(self, problems: Sequence[ConfigError]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = tuple(problems)

    def __reduce__(self) -> tuple[type[CatalogError], tuple[Sequence[ConfigError]]]:
        return CatalogError, (self.problems,)


class DataError(PipelineError):
    """Data that is damaged, or that cannot be read without guessing."""


class StorageError(PipelineError):
    """Storage that refused a request or did not answer. Never raised for a definite not-found."""


class StageError(PipelineError):
    """An unexpected exception inside a stage, which is its `__cause__`."""


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Any `ConfigError` within the block is the fault of this field."""
    try:
        yield
    except ConfigError as error:
        error.field = field
        raise


def suggest(name: str, known: Iterable[str], noun: str = "choices") -> str:
    """A remedy for an unknown name: the closest known one, and the list of them."""
    names = sorted(known)
    if not names:
        return f"there are no {noun}"
    more = len(names) - _MOST_LISTED
    listed = ", ".join(names[:_MOST_LISTED]) + (f", and {more:,} more" if more > 0 else "")
    close = difflib.get_close_matches(name, names, n=1)
    guess = f"did you mean '{close[0]}'? " if close else ""
    return f"{guess}{'The' if close else 'the'} {noun} are: {listed}"
