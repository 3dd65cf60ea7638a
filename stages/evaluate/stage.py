"""`evaluate`: scores a trained model on held-out data, or a store of forecasts against one of the truth."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from pipeline import JobContext, Outcome, Trained, events, launch
from stages.evaluate.evaluation import Evaluation

if TYPE_CHECKING:
    from pipeline import World


class Evaluate(Evaluation):
    """Scores in physical units, by variable, lead, level and region, weighted by the areas of the grid's cells.

    Each sample counts once, on any number of ranks. Points where the truth is missing do not count.
    """

    version: ClassVar[int] = 2

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_score, self, context), self.used_resources, emit)


def _score(stage: Evaluate, context: JobContext, world: World) -> Outcome:
    from stages.evaluate.scoring import score, score_store

    return (score if isinstance(stage.input, Trained) else score_store)(stage, context, world)
