"""The rows of a job's `scores` detail, which both the terminal and the report show as a table."""

from __future__ import annotations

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


def space_warning(result: Result) -> str | None:
    space = result.details.get("space", "physical")
    return None if space == "physical" else f"the units of '{space}', which has no `invert`; they may not be physical."
