"""`pipeline keep`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, STAGE, Request, only_target, planned_targets
from pipeline.errors import ConfigError


@click.command(params=[CATALOG, STAGE, *COMMON])
def keep(**options: Any) -> None:
    """Keep a trained model after an edit that changes only how it predicts.

    The stage's latest model, or STAGE@ID, becomes its current result. The edit is recorded with it.
    """
    from pipeline.execution.api import running
    from pipeline.execution.node import JobNode
    from pipeline.execution.past import find
    from pipeline.training.keeping import keeping

    request = Request(**options)
    with replying(request.as_json, request.debug, {"kept": {}}) as report:
        results = [past for past in request.past() if past.folder]
        named = find(results, request.stages[0]) if request.names_past else None
        stage = request.stages[0].rpartition("@")[0] if named else request.stages[0]
        plan = replace(request, stages=[named.name if named and stage in ("", named.stage) else stage]).plan()
        with running(plan) as runner:
            for node in [only_target(plan)] if named else planned_targets(plan):
                if not isinstance(node, JobNode) or not node.stage.prediction_fields:
                    raise ConfigError(f"'{node.name}' is no train stage", hint="only a trained model can be kept")
                earlier = [named] if named else [past for past in results if past.name == node.name]
                if earlier and not node.manifest:
                    runner.instead[node] = keeping(node, earlier[-1])
            if not runner.instead:
                hint = "it is current already, or was never trained; `pipeline runs` lists what there is"
                raise ConfigError(f"there is no model of '{stage}' to keep", hint=hint)
            runner.run_only(runner.instead)
        report["kept"] = {node.name: runner.results[node.name].details["kept"] for node in runner.instead}
    if not request.as_json:
        for name, kept in report["kept"].items():
            print(f"'{name}' keeps the model {kept['from']}, though {'; '.join(kept['changes'])}.")
