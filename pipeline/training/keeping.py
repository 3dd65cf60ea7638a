"""Keeping a trained model after an edit that the user knows to change only how it predicts.

Its key has changed with the code, so the earlier result is committed again under the new key, with a record of that.
"""

from __future__ import annotations

from collections.abc import Callable

from pipeline.cache.cache import recipe_name
from pipeline.errors import ConfigError
from pipeline.execution import reasons
from pipeline.execution.node import JobNode
from pipeline.execution.past import Past
from pipeline.graph.job import JobContext, Outcome
from pipeline.models.folder import ModelFolder


def keeping(node: JobNode, earlier: Past) -> Callable[[JobContext], Outcome]:
    """What to run in place of the job. It refuses an earlier result that differs in more than its task and its code."""
    before = node.cache.get(recipe_name(earlier.manifest["key"]))
    jobs = {source.folder for source in node.job_inputs.values() if source.settled}
    changes, may_be_kept = reasons.since(node, before) if before else (["its recipe is no longer known"], False)
    if not may_be_kept or not node.settled or ("lineage" in earlier.manifest and not jobs <= earlier.sources):
        raise ConfigError(
            f"'{node.name}' differs from {earlier.stage}@{earlier.id} in more than its code and its task: "
            + ("; ".join(changes) or "a model before it is new"),
            hint="undo that change, or train it again; the stage load_model takes any model's folder as it is",
        )

    def run(context: JobContext) -> Outcome:
        kept = {"from": earlier.id, "key": earlier.manifest["key"], "changes": changes}
        folder = ModelFolder(context.storage, context.folder)
        folder.copy_training(ModelFolder(context.storage, earlier.result.url))
        folder.add_to_run({"kept": [*folder.run().get("kept", []), kept]})
        return Outcome(earlier.manifest["metrics"], {**earlier.manifest["details"], "kept": kept})

    return run
