"""Trackers: TensorBoard and Weights & Biases. Each is an extra."""

from __future__ import annotations

import importlib.util
import os
from typing import Any, Literal

from pipeline import ConfigError, Run, Tracker, Url, events


class TensorBoard(Tracker):
    """Writes every figure as a scalar. A resumed run goes on in the same folder."""

    folder: Url | None = None
    """Each run gets a folder below this one; by default below `tracking` in the cache."""

    def check(self) -> None:
        _require("tensorboard")

    def open(self, run: Run) -> events.Listener:
        return _Summaries(f"{self.folder}/{run.stage}-{run.id}" if self.folder else run.folder, run)


class WeightsAndBiases(Tracker):
    """Logs the stage's fields and every figure. The key comes from wandb's own login, never from a catalog."""

    project: str = "chunkline"
    entity: str | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["offline", "online"] = "offline"
    """An offline run is uploaded later, by `wandb sync`."""
    folder: Url | None = None
    """By default below `tracking` in the cache."""

    def check(self) -> None:
        _require("wandb")

    def open(self, run: Run) -> events.Listener:
        if self.mode == "offline":  # or it would still send its makers reports of errors
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        os.makedirs(folder := self.folder or run.folder, exist_ok=True)
        client = wandb.init(
            project=self.project,
            entity=self.entity,
            tags=self.tags,
            mode=self.mode,
            dir=folder,
            id=run.id,
            name=run.stage,
            config=run.config,
            resume="allow" if self.mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own counter refuses to go back, as a resumed run does.
        client.define_metric("*", step_metric="step")
        return _History(client)


class _Summaries:
    def __init__(self, folder: str, run: Run) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        # What an earlier attempt logged beyond the checkpoint is hidden.
        self._writer = SummaryWriter(folder, purge_step=None if run.resumed_from is None else run.resumed_from + 1)

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepsLogged | events.EpochFinished):
            for name, value in event.figures.items():
                self._writer.add_scalar(name, value, event.step)
        elif isinstance(event, events.CheckpointSaved):
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _History:
    def __init__(self, client: Any) -> None:
        self._client = client

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepsLogged | events.EpochFinished):
            self._client.log({"step": event.step, **event.figures})

    def close(self) -> None:
        self._client.finish()


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ConfigError(f"{package} is not installed", hint=f"pip install 'chunkline[{package}]'", field="trackers")
