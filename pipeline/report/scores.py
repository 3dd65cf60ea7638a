"""The rows of a job's `scores` detail, which both the terminal and the report show as a table."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.execution.result import Result
from pipeline.units import format_number

MODEL = "model"


class Score(BaseModel):
    model_config = ConfigDict(defer_build=True)

    variable: str
    units: str = ""
    by: str
    """Who is scored: `model`, or a baseline's name."""
    figures: dict[str, float | None]
    by_lead: dict[str, float | None] = Field(default_factory=dict)
    """The first figure at each lead."""
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    points: int | None = None
    squares: float | None = None
    """The sum of the truth's squares at those points."""

    def has_points_of(self, other: Score) -> bool:
        """Whether nothing tells their points apart. Truths that were normalised differently differ by rounding."""
        if self.points is not None and other.points is not None and self.points != other.points:
            return False
        return self.squares is None or other.squares is None or math.isclose(self.squares, other.squares, rel_tol=2e-6)

    def reach(self, name: str) -> str:
        """Half the width of a figure's interval, as it follows the figure."""
        return f" ± {(self.intervals[name][1] - self.intervals[name][0]) / 2:.2g}" if name in self.intervals else ""

    @property
    def title(self) -> str:
        return f"{self.variable} ({self.units})" if self.units else self.variable

    @property
    def shown(self) -> dict[str, str]:
        """Rows that differ only beyond these digits count as one."""
        return {name: format_number(value) for name, value in self.figures.items()}


def scores_of(result: Result) -> list[Score]:
    try:
        return [Score.model_validate(row) for row in result.details.get("scores", [])]
    except (TypeError, ValidationError):  # a user's job may mean something else by the name
        return []


class PointSets:
    """Marks the scores of a variable by the points that they were taken on, where those are not all the same."""

    def __init__(self, rows: Sequence[Score]) -> None:
        self._sets: dict[str, list[Score]] = {}
        for row in rows:
            known = self._sets.setdefault(row.variable, [])
            if not any(map(row.has_points_of, known)):
                known.append(row)

    def mark(self, row: Score) -> str:
        known = self._sets[row.variable]
        number = next(number for number, other in enumerate(known, start=1) if row.has_points_of(other))
        return f" [{number}]" if len(known) > 1 else ""

    @property
    def note(self) -> str:
        if all(len(known) < 2 for known in self._sets.values()):
            return ""
        return "Scores with different marks were taken on different points; a `scorecard` compares on those they share."


class TextTable(BaseModel):
    """One of a job's `tables`, which a run prints at its end."""

    model_config = ConfigDict(defer_build=True)

    title: str = ""
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def tables_of(result: Result) -> list[TextTable]:
    try:
        return [TextTable.model_validate(table) for table in result.details.get("tables", [])]
    except (TypeError, ValidationError):
        return []


def space_warning(result: Result) -> str | None:
    space = result.details.get("space", "physical")
    return None if space == "physical" else f"the units of '{space}', which has no `invert`; they may not be physical."
