"""What is predicted besides a value at each point, so that a metric which lacks it is refused before training.

A metric names what it `needs`, and a task or a model what it `gives`. Of one that is silent, nothing is assumed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pipeline import ConfigError, Metric, Model, Task

Output = Literal["members", "probabilities", "masks"]
Outputs = tuple[Output, ...]
_WORDS: dict[Output, str] = {
    "members": "an ensemble",
    "probabilities": "a classifier's probabilities",
    "masks": "a class at each point",
}


def check_training(metrics: Sequence[Metric], task: Task, model: Model) -> None:
    if (given := _declared(task, "predict")) is None:
        return  # such a task may make an ensemble of any model
    check_needs(metrics, given, f"the task {type(task).__name__}")
    if (given := _declared(model, "build")) is not None:
        # Only an ensemble is the model's doing. Classes are what the task makes of any model's output.
        check_needs(metrics, (*given, "probabilities", "masks"), f"this {type(model).__name__}")


def check_needs(metrics: Sequence[Metric], given: Outputs, giver: str) -> None:
    for metric in metrics:
        for need, words in _WORDS.items():
            if getattr(metric, "needs", None) == need and need not in given:
                message = f"{metric.name} needs {words}, which {giver} does not give"
                raise ConfigError(message, hint="remove it from `metrics`", field="metrics")


def _declared(part: Task | Model, method: str) -> Outputs | None:
    """A subclass with a method of its own is not bound by its parent's word."""
    owner = next(own for own in type(part).__mro__ if method in vars(own))
    return getattr(part, "gives", None) if "gives" in vars(owner) else None
